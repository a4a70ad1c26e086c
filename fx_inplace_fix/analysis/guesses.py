"""Tells the findings that are certain from those that rest on a guess about the inputs.

A trace without examples assumes the worst, so that its graph is right for any call. A finding is
only possible if it needs one of these guesses:

1. An argument requires grad: `y = x.exp(); y += 1` is harmless if `x` is plain data.
2. An op that may copy gives a view: `reshape`, `contiguous`, `to`, or indexing with a tensor.
3. An argument is a tensor: `levels[0] = y` writes nothing if `levels` is a list.
"""

from __future__ import annotations

from networkx.utils import UnionFind

from ..effects import calls, table
from ..effects.facts import RESULT
from ..ir.causes import Cause
from ..ir.plan import Conflict, Finding, Save
from ..ir.trace import Alias, OpRecord, Origin, Trace, Value

_MAY_COPY = frozenset({"reshape", "reshape_as", "flatten", "Flatten", "ravel"})


class Guesses:
    """What holds in a trace for every input."""

    def __init__(self, trace: Trace) -> None:
        self.tracked: set[Value] = set()  # The tensor objects that require grad for any input.
        self.memory = UnionFind()
        self.may_be_lists = set(trace.inputs)
        for op in trace.ops:
            self._follow(op)

    def is_guess(self, finding: Finding) -> bool:
        writer, target = finding.writer, finding.target
        if self._takes_item(writer):
            return True
        if isinstance(finding, Conflict):
            is_alias = self.memory[finding.save.value] is self.memory[target]
            return not (is_alias and self._is_needed(finding.save))
        if self.memory[finding.blocker] is not self.memory[target]:
            return True
        suspects = writer.differentiable if finding.cause is Cause.OUT_ARGUMENT else writer.operands
        return not any(map(self._requires_grad, (*suspects, finding.blocker)))

    def _follow(self, op: OpRecord) -> None:
        if any(map(self._requires_grad, op.differentiable)):
            outputs = [value for value in op.results if value.tracked] + op.writes
            self.tracked.update(each for value in outputs for each in (value.identity, value.base))
        for value in op.results:
            if value.leaf:
                self.tracked.add(value.identity)
            if self._takes_item(op):
                self.may_be_lists.add(value)
            elif not _may_be_copy(op, value):
                self.memory.union(value, *value.sources)

    def _requires_grad(self, value: Value) -> bool:
        first = value.identity
        is_models = first.origin in (Origin.PARAMETER, Origin.STATE) and first.tracked
        return is_models or first in self.tracked or value.base in self.tracked

    def _takes_item(self, op: OpRecord) -> bool:
        """Whether `op` indexes an argument in a way that a list or a dict would take too."""
        if op.name not in ("__getitem__", "__setitem__") or op.args[0] not in self.may_be_lists:
            return False
        return isinstance(op.args[1], int | str | slice)

    def _is_needed(self, save: Save) -> bool:
        """Whether the gradient that reads the saved tensor is computed for any input."""
        op = save.op
        slots = calls.slots_of(op.callee, op.args, op.kwargs)
        given = {slot: value for slot, value in slots.items() if isinstance(value, Value)}
        effects = table.row(calls.key_of(op.callee, slots))
        needs = [
            need
            for slot, need in (effects.saves if effects else ())
            if (slot.startswith(RESULT) if save.is_result else given.get(slot) is save.value)
        ]
        # A layer's own tensors have slots that begin with a dot.
        operands = [given[need] for need in needs if need in given]
        operands += op.fixed if any(need.startswith(".") for need in needs) else []
        return any(map(self._requires_grad, operands or op.differentiable))


def _may_be_copy(op: OpRecord, value: Value) -> bool:
    if op.name == "__getitem__":
        return len(op.operands) > 1
    is_cast = value.alias is Alias.ITSELF and not op.is_layer and "dropout" not in op.name
    return is_cast or op.name in _MAY_COPY
