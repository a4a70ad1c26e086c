"""Differential tests. FUZZ_PROGRAMS sets how many programs run, and FUZZ_SEED which."""

import contextlib
import os
import re
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, assume, given, seed, settings
from programs import load, loss_of, program_of, programs, two_calls

from fx_inplace_fix import InplaceError, analyze, copy_on_write, make_autograd_safe, pipeline
from fx_inplace_fix.backends.runtime.savers import SaverPlan
from fx_inplace_fix.backends.source.files import write_changes
from fx_inplace_fix.compat.messages import is_refusal
from fx_inplace_fix.examine.diagnosis import diagnosis
from fx_inplace_fix.ir.site import call_model
from fx_inplace_fix.wrappers.dispatch import Dispatcher

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Full backward hook")]
# Finite differences see through these, and autograd by design does not.
STOPS_GRADIENT = "detach", "no_grad", ".data", ".float()"
# A forward with one of these has no graph. One with none has, unless a reason below is given.
UNTRACEABLE = re.compile(r"self\.in_thread|self\.watched|numpy|sparse\.mm")
NO_GRAPH = re.compile(r"no graph repair is provably right|not known without example inputs")
COUNTS = Counter()


def example_inputs():
    generator = torch.Generator().manual_seed(2)
    return [
        torch.randn(4, 4, dtype=torch.float64, generator=generator).requires_grad_() for _ in "ab"
    ]


def forward_of(source):
    return source.rpartition("def forward")[2]


def outcome(model, context=contextlib.nullcontext, on_other_thread=False):
    inputs = example_inputs()
    with context():
        seen = two_calls(model, inputs)
        forward = snapshot(model, seen)
        if on_other_thread:  # As on a GPU.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(loss_of(seen).backward).result()
        else:
            loss_of(seen).backward()
    leaves = [*inputs, *model.parameters()]
    return forward, [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves]


def snapshot(model, seen):
    tensors = [tensor.detach().clone() for tensor in (*seen, *model.buffers())]
    return [*tensors, torch.tensor([tensor.stride() for tensor in seen]), torch.rand(())]


def clone_on_save():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy)


def slope_by_finite_differences(path, directions, step=1e-6):
    def loss_at(distance):
        model, inputs = load(path), example_inputs()
        for tensor, direction in zip([*inputs, *model.parameters()], directions):
            tensor += distance * direction
        return loss_of(two_calls(model, inputs))

    with torch.no_grad():
        return (loss_at(step) - loss_at(-step)) / (2 * step)


def gradient_check(path, source):
    """A function that checks gradients, or None if the program has no oracle."""
    try:
        oracle = load(path)
        oracle.is_oracle = True
        _, expected = outcome(oracle, clone_on_save)
        return lambda gradients: torch.testing.assert_close(
            gradients, expected, atol=1e-6, rtol=1e-6
        )
    except RuntimeError as error:
        # A refused write is repaired so that it spares what a hook was shown, unlike `no_grad`.
        assume(is_refusal(error) and "self.watched" not in forward_of(source))
    if any(word in forward_of(source) for word in STOPS_GRADIENT):
        return None
    leaves = [*example_inputs(), *load(path).parameters()]
    directions = [torch.randn_like(leaf) for leaf in leaves]
    slope = slope_by_finite_differences(path, directions)
    # A tie in `sort` is a kink, at which two step sizes disagree.
    assume(torch.isclose(slope, slope_by_finite_differences(path, directions, 3e-6), 1e-5, 1e-6))
    return lambda gradients: torch.testing.assert_close(
        sum((g * d).sum() for g, d in zip(gradients, directions)), slope, atol=1e-4, rtol=1e-4
    )


def outcome_in_tier(fixed, tier, **options):
    spy = mock.patch.object(
        Dispatcher, "call_guarded", autospec=True, side_effect=Dispatcher.call_guarded
    )
    with spy as guarded:
        result = outcome(fixed, **options)
    assert guarded.call_count == (2 if tier == "guard" else 0), fixed._fx._obstacle
    COUNTS[f"ran in the {tier} tier"] += 1
    return result


def converted(path, source, *examples):
    """Without examples, both calls run as the graph. With them, the first call tests it."""
    model = load(path)
    # The programs run in train mode, so a trace of eval mode would only cost time.
    with mock.patch.object(pipeline, "each_mode", lambda _: [[True for _ in model.modules()]]):
        fixed = make_autograd_safe(model, examples or None)
    specialization = fixed._fx.current()
    if UNTRACEABLE.search(forward_of(source)):
        assert specialization is None
    elif specialization is None:
        assert NO_GRAPH.search(fixed._fx._obstacle), fixed._fx._obstacle
    elif not (examples or specialization.needs_guard):
        fixed(example_inputs()[0].clone())
        fresh = load(path)
        model.load_state_dict(fresh.state_dict())
        for name in {"table", "sparse"} & vars(model).keys():
            getattr(model, name).copy_(getattr(fresh, name))
    else:
        result = outcome(fixed)
        assert [each.is_trusted for each in fixed._fx.specializations].count(True) == 1
        return result
    return outcome_in_tier(fixed, "guard" if specialization is None else "graph")


def guarded(path):
    """A `forward` on the instance takes any model to the guard tier."""
    model = load(path)
    model.forward = model.forward
    return outcome_in_tier(make_autograd_safe(model), "guard", on_other_thread=True)


def unforeseen(path):
    """Both calls follow a plan that names no saver, so that each write comes late."""
    with mock.patch.object(SaverPlan, "_watched", SaverPlan._planned):
        return guarded(path)


def patched(path, source, patch):
    """The outcome in plain PyTorch, if `patch` mends the whole program."""
    if patch.left or not patch.changes:
        return None
    write_changes(patch.changes)
    try:
        return outcome(load(path))
    except BaseException as error:
        error.add_note(forward_of(path.read_text()))
        raise
    finally:
        path.write_text(source)


def patch_from_examples(path):
    return analyze(load(path), (example_inputs()[0].clone(),)).source_patch


def patch_from_a_run(path):
    model = load(path)
    with diagnosis(keep_going=True) as report:
        # The frames of this test would make the whole repository a project to search for callers.
        call_model(model.train_step, example_inputs())
    return report.source_patch


def check_program(path, source):
    with torch.no_grad():
        model = load(path)
        try:
            expected = snapshot(model, two_calls(model, example_inputs()))
        except RuntimeError:  # Such as a write to an expanded tensor: it is no program at all.
            assume(False)
    assume(all(tensor.double().abs().max() < 1e4 for tensor in expected))
    check_gradients = gradient_check(path, source)
    ways = {
        "graph": lambda: converted(path, source),
        "exact graph": lambda: converted(path, source, example_inputs()[0].clone()),
        "guard": lambda: guarded(path),
        "late writes": lambda: unforeseen(path),
        "copy_on_write": lambda: outcome(load(path), copy_on_write),
        "patch": lambda: patched(path, source, patch_from_examples(path)),
        "recorded patch": lambda: patched(path, source, patch_from_a_run(path)),
    }
    if "self.watched" in forward_of(source):
        del ways["patch"]  # No example shows that the loss uses what a hook has kept.
    COUNTS["programs"] += 1
    for way, run in ways.items():
        try:
            result = run()
            if result is not None:
                torch.testing.assert_close(result[0], expected, atol=1e-6, rtol=1e-6)
                COUNTS[way] += 1
                if check_gradients is not None:
                    check_gradients(result[1])
        except Exception as error:
            # A passed-through output that is used after a write to its base has no one meaning,
            # and a stored alias of `apply` cannot be given the stand-in for a written piece.
            if (
                isinstance(error, InplaceError)
                and re.search(r"Pass\.apply| square\(", forward_of(source))
                and "is open" in str(error)
            ):
                COUNTS["refused as ambiguous"] += 1
                return
            error.add_note(f"The way was: {way}")
            raise


@seed(int(os.environ.get("FUZZ_SEED", 0)))
@settings(
    max_examples=int(os.environ.get("FUZZ_PROGRAMS", 150)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs())
def test_forward_and_gradients_in_each_tier_and_after_a_patch(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_text(source)
        check_program(path, source)


RARE = {
    "a view that another thread takes": [
        "v1 = self.hooked(v0.double())",
        "v2 = self.in_thread(lambda: v1.t())",
        "v3 = v2 * v1",
        "v2[1:3].add_(v3[:2].cos())",
    ],
    "a bound Function on a written view": [
        "v1 = self.hooked(v0.double())",
        "v1.fill_diagonal_(0.3)",
        "v3 = square(v1)",
    ],
}


@pytest.mark.parametrize("lines", RARE.values(), ids=RARE)
def test_a_program_that_is_seldom_drawn(lines, tmp_path):
    path, source = tmp_path / "program.py", program_of(lines, ["v3 * v0"])
    path.write_text(source)
    check_program(path, source)


def teardown_module():
    print(f"\nChecked: {dict(COUNTS)}")
