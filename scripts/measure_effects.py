"""Measures what PyTorch's ops and layers save, write and alias, and writes the shipped table.

Run it on the newest supported torch, then with --merge on the oldest.
"""

import argparse
import contextlib
import copy
import itertools
import warnings
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from operator import or_

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fx_inplace_fix.effects import calls, table
from fx_inplace_fix.effects.facts import Effects
from fx_inplace_fix.effects.layers import stand_in
from fx_inplace_fix.effects.measure import Sample, measure


class Traits(TorchDispatchMode):
    """Reads the tags of the ATen ops that a call runs."""

    TAGS = {
        torch.Tag.nondeterministic_seeded: "random",
        torch.Tag.dynamic_output_shape: "dynamic shape",
        torch.Tag.data_dependent_output: "reads values",
    }

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.found.update(trait for tag, trait in self.TAGS.items() if tag in op.tags)
        return op(*args, **(kwargs or {}))


def probe(callee, args, kwargs, needs, mode=None):
    """One call on fresh copies. Returns its result, its effects and the slots that it changed."""
    args, kwargs = calls.map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
    slots = calls.slots_of(callee, args, kwargs)
    if isinstance(callee, nn.Module):
        callee = stand_in(callee, lambda tensor: tensor.detach().clone())
        slots |= calls.state_of(callee)
    samples = [
        Sample(slot, tensor, needs(slot))
        for slot, value in slots.items()
        for tensor in calls.tensors_in(value)
    ]
    before = [sample.tensor.clone() for sample in samples]

    def run(swap):
        function = stand_in(callee, swap).forward if isinstance(callee, nn.Module) else callee
        with mode or contextlib.nullcontext():
            return function(*calls.map_tensors(swap, args), **calls.map_tensors(swap, kwargs))

    # `torch.manual_seed` takes a lock, and a finalizer can bring us here while that lock is held.
    torch.default_generator.manual_seed(0)
    result, effects = measure(run, samples)
    changed = {s.slot for s, was in zip(samples, before) if not same(s.tensor, was)}
    return result, replace(
        effects, writes=effects.writes | changed, unseen=changed - effects.writes
    )


def same(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, equal_nan=True)


def effects_of(callee, args, kwargs):
    """What a call does, for each operand that may be the one to require grad."""
    result, effects = probe(callee, args, kwargs, lambda slot: False)
    probe(callee, args, kwargs, lambda slot: False, traits := Traits())
    shapes = {tensor.shape for tensor in calls.tensors_in(args)} | {()}
    has_new_shape = {tensor.shape for tensor in calls.tensors_in(result)} - shapes
    takes_size = any(
        t.ndim == 0 for t in calls.tensors_in(args[1:])
    )  # The tracer sees that itself.
    if "reads values" in traits.found and has_new_shape and not takes_size:
        traits.found.add("dynamic shape")  # As `one_hot` finds the number of classes.
    traits.found.discard("reads values")
    for slot in effects.operands:
        with contextlib.suppress(RuntimeError, ValueError):  # Not differentiable in this operand.
            effects |= probe(callee, args, kwargs, slot.__eq__)[1]
    differentiable = {slot for _, slot in effects.gradients}
    with contextlib.suppress(RuntimeError):
        together = probe(callee, args, kwargs, differentiable.__contains__)[1].saves
        explained = {slot for slot, _ in effects.saves}
        effects |= Effects(saves=frozenset(s for s in together if s[0] not in explained))
    if effects.writes and not has_twin(callee, args, kwargs, result, effects):
        traits.found.add("no twin")
    return replace(effects, unseen=frozenset(effects.unseen), traits=frozenset(traits.found))


def has_twin(callee, args, kwargs, result, effects):
    """Whether the out-of-place form gives the same tensor, and saves nothing more to protect."""
    if isinstance(callee, nn.Module):
        twin = getattr(callee, "inplace", False) and (
            stand_in(callee, lambda tensor: tensor, inplace=False),
            kwargs,
        )
    else:
        twin = calls.out_of_place(callee, kwargs)
    if not twin or not isinstance(result, torch.Tensor) or is_autocast_only_out_of_place(twin[0]):
        return False
    try:
        expected = probe(twin[0], args, twin[1], lambda slot: False)[0]
        theirs = effects_of(twin[0], args, twin[1])
    except (RuntimeError, TypeError):
        return False
    extra = {slot for slot, _ in theirs.saves} - {slot for slot, _ in effects.saves}
    is_comparison = expected.dtype is torch.bool and result.dtype is not torch.bool
    equal = same(result.detach(), expected.detach().to(result.dtype)) and not is_comparison
    return equal and not theirs.aliases and not theirs.writes and extra <= effects.writes


def is_autocast_only_out_of_place(twin):
    """Autocast runs `addmm` in half precision, but not `addmm_`."""
    name = f"aten::{getattr(twin, '__name__', '')}"
    with contextlib.suppress(RuntimeError):
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCPU")
    return False


def switched(callee, kwargs):
    """The call as sampled, and with each setting of its `inplace` and `training` switches."""
    if isinstance(callee, nn.Module):
        for value in (False, True) if hasattr(callee, "inplace") else ():
            other = copy.copy(callee)
            other.inplace = value
            yield other, kwargs
    else:
        names = [name for name in ("inplace", "training") if name in kwargs]
        for values in itertools.product((False, True), repeat=len(names)) if names else ():
            yield callee, kwargs | dict(zip(names, values))
    yield callee, kwargs


class Recorder(TorchFunctionMode):
    """Measures each torch call that reaches it, as the tracer will later see that call."""

    def __init__(self):
        super().__init__()
        self.found = defaultdict(lambda: defaultdict(Effects))
        self.done = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "out" not in kwargs or kwargs["out"] is None:
            self.record(function, args, kwargs)
        copies = calls.map_tensors(torch.clone, (args, kwargs))
        return function(*copies[0], **copies[1])

    def record(self, sampled, args, sampled_kwargs):
        for callee, kwargs in switched(sampled, sampled_kwargs):
            slots = calls.slots_of(callee, args, kwargs)
            key = calls.key_of(callee, slots)
            outline = calls.map_tensors(lambda t: (t.shape, t.stride(), t.dtype), slots)
            call = key, repr(callee), repr(outline)
            if call in self.done or key.startswith("ops."):
                continue
            self.done.add(call)
            with contextlib.suppress(Exception):  # Not every variant takes every sample.
                self.found[key][calls.form_of(slots)] |= effects_of(callee, args, kwargs)

    def rows(self):
        for key, forms in self.found.items():
            whole = reduce(or_, forms.values(), Effects())
            if whole.returns == {"V"} or not whole.returns:
                continue
            # Only with one operand can `einsum` give a view.
            if key != "torch.einsum" and (len(whole.returns) == 1 or "*" in whole.returns):
                yield key, whole
            else:
                yield from ((key + form, facts) for form, facts in forms.items() if facts.returns)


def measure_all():
    from effect_samples import layer_calls, opinfo_calls, other_calls

    recorder = Recorder()
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        for call in itertools.chain(opinfo_calls(), other_calls()):
            with contextlib.suppress(Exception), recorder:
                call()
        for layer, args, kwargs in layer_calls():
            recorder.record(layer, args, kwargs)
    return dict(recorder.rows())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--merge", action="store_true", help="add to the table, not replace it")
    merge = parser.parse_args().merge
    rows = measure_all()
    for key in table.keys_with("returns") if merge else ():
        rows[key] = table.row(key) | rows.get(key, Effects())
    table.TABLE.write_text(table.dumps(rows), encoding="utf-8")
    print(f"{len(rows)} rows, measured on torch {torch.__version__}")


if __name__ == "__main__":
    main()
