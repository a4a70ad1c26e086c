"""PyTorch's own samples as an outside test. OPINFO_SAMPLES sets how many of each op run."""

import contextlib
import itertools
import os
import sys
import warnings
from collections import Counter

import pytest
import torch
from helpers import VERSION_ERROR
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db

from fx_inplace_fix import analyze, copy_on_write, diagnose, make_autograd_safe
from fx_inplace_fix.effects.calls import map_tensors, tensors_in

pytestmark = pytest.mark.slow
SAMPLES = int(os.environ.get("OPINFO_SAMPLES", 1))
OPS = [
    op
    for op in op_db
    if op.supports_autograd
    and torch.float32 in op.supported_backward_dtypes("cpu")
    and "jiterator" not in op.name
]
COUNTS = Counter()


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        before = map_tensors(torch.clone, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if next(tensors_in(result), None) is not None:
            self.made.append((function, *before))
        return result


class Slot:
    def __init__(self, position):
        self.position = position


def fill(value, tensors):
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return (
            [fill(item, tensors) for item in value]
            if isinstance(value, list)
            else tuple([fill(item, tensors) for item in value])
        )
    return tensors[value.position] if isinstance(value, Slot) else value


def program_for(scenario, variant, sample):
    """A function of one list of tensors, around the torch call that the sample leads to."""
    given = map_tensors(lambda t: t.detach().clone(), (sample.input, sample.args, sample.kwargs))
    with Calls() as calls:
        variant(given[0], *given[1], **given[2])
    function, args, kwargs = calls.made[-1]
    tensors = list(tensors_in((args, kwargs)))
    slots = itertools.count()
    args, kwargs = map_tensors(lambda _: Slot(next(slots)), (args, kwargs))
    names, values = list(kwargs), list(kwargs.values())

    def program(*tensors):
        tensors = [tensor.clone() for tensor in tensors]
        earlier = tensors[0].sin() if scenario == "after a saver" else None
        result = function(*fill(args, tensors), **dict(zip(names, fill(values, tensors))))
        result = result if isinstance(result, torch.Tensor) else result[0]
        if scenario == "write to the input":
            tensors[0].mul_(2)
        if scenario == "write to the result":
            result.mul_(2)
        return result, tensors[0], earlier

    return program, tensors


def gradients(program, tensors, needs, context=contextlib.nullcontext):
    torch.manual_seed(0)
    leaves = [tensor.clone().requires_grad_(need) for tensor, need in zip(tensors, needs)]
    with context():
        outputs = [o for o in program(*leaves) if o is not None and o.requires_grad]
    weights = [torch.linspace(1, 2, o.numel()).view(o.shape).to(o.dtype) for o in outputs]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = torch.autograd.grad(outputs, wanted, weights, allow_unused=True)
    return outputs, found


def clone_on_save():
    def pack(tensor):
        # rrelu saves its noise before it draws it.
        is_noise = "rrelu" in sys._getframe(1).f_code.co_name and not tensor.requires_grad
        return tensor if is_noise else tensor.clone()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda copy: copy)


def check(scenario, variant, sample):
    trained = {
        id(t) for t in tensors_in((sample.input, sample.args, sample.kwargs)) if t.requires_grad
    }
    try:
        program, tensors = program_for(scenario, variant, sample)
        needs = [
            tensor.is_floating_point() and i < len(trained) for i, tensor in enumerate(tensors)
        ]
        expected = gradients(program, tensors, needs, clone_on_save)
    except Exception:  # The oracle cannot run it, as with a write to an expanded or a split result.
        COUNTS["without an oracle"] += 1
        return
    try:
        torch.testing.assert_close(gradients(program, tensors, needs), expected, equal_nan=True)
        raises = False
    except AssertionError:  # PyTorch is silently wrong, as for the unsafe views inside `kron`.
        raises = True
    except RuntimeError as error:
        assert VERSION_ERROR in str(error)
        raises = True
    examples = tuple(t.clone().requires_grad_(need) for t, need in zip(tensors, needs))
    COUNTS["broken" if raises else "healthy"] += 1
    actual = gradients(program, tensors, needs, copy_on_write)
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m: f"guarded: {m}")
    with contextlib.suppress(RuntimeError), diagnose() as observed:
        gradients(program, tensors, needs)
    assert bool(observed.hazards) == raises, (scenario, observed)
    for way, given in (("with inputs", examples), ("without inputs", None)):
        # Without examples, a function's own signature says how many tensors it takes.
        names = ", ".join(f"t{position}" for position in range(len(tensors)))
        model = eval(f"lambda {names}: program({names})", {"program": program})
        report = analyze(model, given)
        if raises:
            assert report.hazards or not report.complete, (scenario, way)
            COUNTS[f"not traced {way}"] += not report.hazards
        else:
            COUNTS[f"needless {way}"] += bool(report.hazards)
        actual = gradients(make_autograd_safe(model, given), tensors, needs)
        torch.testing.assert_close(
            actual, expected, equal_nan=True, msg=lambda m, w=way: f"{scenario}, {w}: {m}"
        )


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_a_hazard_is_reported_whenever_pytorch_raises_and_the_gradient_is_right(op):
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=True)
    usable = (s for s in samples if all(t.numel() for t in tensors_in(s.input)))
    with warnings.catch_warnings(action="ignore"):
        for sample in itertools.islice(usable, SAMPLES):
            check("write to the input", op.op, sample)
            check("write to the result", op.op, sample)
            if op.inplace_variant is not None and op.supports_inplace_autograd:
                check("after a saver", op.inplace_variant, sample)


def teardown_module():
    print(f"\nChecked: {dict(COUNTS)}")
