"""Applies the effects of a call to its step, and makes the handles that the call returns."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ..effects.calls import rebuild_sequence
from ..effects.facts import RESULT, Alias, Effects, covers
from ..effects.writes import changes_shape
from .handles import Example, Handles, Traced
from .records import Origin, Step, Untraceable, Value
from .symbols import Pieces

Operands = list[tuple[str, Traced]]
TENSOR = object()  # A result whose value is unknown.
# Where samples disagree, the alias that allows the least comes first.
_STRICTEST = Alias.SAME, Alias.PIECE, Alias.VIEW, Alias.ITSELF, Alias.DATA, Alias.DETACHED


class Outcome:
    def __init__(
        self, handles: Handles, step: Step, effects: Effects, operands: Operands, dynamic: bool
    ) -> None:
        self.handles, self.step, self.effects = handles, step, effects
        self.operands, self.dynamic = operands, dynamic
        needs = {s for s, t in operands if t.value.requires_grad} if step.grad_enabled else set()
        self.saved = {slot for slot, need in effects.saves if need in needs}
        self.recorded = {result for result, slot in effects.gradients if slot in needs}
        step.differentiable = self._values(needs & {slot for _, slot in effects.gradients})
        step.saves = self._values(self.saved)
        step.writes = self._values(effects.writes)
        step.statistics = self._values(effects.unseen)
        for slot, traced in operands:
            if slot in effects.writes and traced.real is not None and changes_shape(step.name):
                traced.example.dynamic = True  # The model's own tensor keeps its old shape.
        if needs and any(map(_was_taken_without_grad, step.writes)):
            raise Untraceable("it writes to a view that was taken under `no_grad`")

    def returned(self, result: Any, arguments: list[Tensor]) -> Any:
        self.arguments = arguments
        if result is None and self.step.writes:  # Item assignment.
            for target in self.step.writes if self.recorded else ():
                target.identity.tracked = target.base.tracked = True
            return None
        if "*" in self.effects.returns and (result == "*" or self.dynamic):
            return Pieces(self.step.node, lambda i: self._piece(result, i))
        return self._build(result, self.step.node, RESULT, None)

    def into(self, out: Tensor, result: Any) -> Tensor:
        target = self.handles[out]
        self.step.out = target.value
        self.step.operands.append(target.value)
        self.step.writes.append(target.value)
        self.step.has_twin = False
        before = self.handles.example_of(target)
        self.step.resizes_out = getattr(before, "shape", None) != getattr(result, "shape", ())
        target.example.dynamic |= self.dynamic or (
            self.step.resizes_out and target.real is not None
        )
        target.example.tensor = result.detach() if isinstance(result, Tensor) else None
        self.saved = {slot for slot in self.saved if not slot.startswith(RESULT)}
        return self._same(out, self.step.node, RESULT)

    def _values(self, slots: Any) -> list[Value]:
        return list(dict.fromkeys(t.value for slot, t in self.operands if slot in slots))

    def _piece(self, result: Any, index: int) -> Tensor:
        node = self.handles.graph.call_function(operator.getitem, (self.step.node, index))
        return self._build(TENSOR if result == "*" else result[index], node, RESULT, index)

    def _build(self, item: Any, node: fx.Node, slot: str, position: int | None) -> Any:
        if item is TENSOR or isinstance(item, Tensor):
            return self._tensor(item, node, slot, position)
        if isinstance(item, list | tuple):
            items = [
                self._build(
                    part,
                    self.handles.graph.call_function(operator.getitem, (node, i)),
                    f"{RESULT}{i}" if slot == RESULT else slot,
                    i,
                )
                for i, part in enumerate(item)
            ]
            return rebuild_sequence(type(item), items, {})
        if item is None or self.handles.lenient:
            return item
        raise Untraceable(f"`{self.step.name}` gives a Python value that may depend on data")

    def _tensor(self, item: Any, node: fx.Node, slot: str, position: int | None) -> Tensor:
        aliases = [(s, kind) for result, s, kind in self.effects.aliases if covers(result, slot)]
        shared = [(t, kind) for s, kind in aliases for name, t in self.operands if name == s]
        alias = min((Alias(kind) for _, kind in shared), key=_STRICTEST.index, default=None)
        handles = self.handles
        if alias is Alias.SAME:
            target = next(traced for traced, kind in shared if kind == Alias.SAME)
            return self._same(next(a for a in self.arguments if handles[a] is target), node, slot)
        if alias and not self.step.grad_enabled and alias is not Alias.DATA:
            alias = Alias.ITSELF if alias is Alias.ITSELF else Alias.VIEW
        example = item.detach() if isinstance(item, Tensor) else None
        value = Value(
            result_name(self.step),
            node,
            step=self.step,
            alias=alias,
            sources=tuple(dict.fromkeys(traced.value for traced, _ in shared)),
            piece=position if alias is Alias.PIECE else None,
            nbytes=_size_of(example) if self.handles.exact else None,
        )
        self._register(value, slot)
        return handles.new(value, Example(example, self.dynamic))

    def _same(self, argument: Tensor, node: fx.Node, slot: str) -> Tensor:
        handle, value = written_in_place(self.handles, argument, self.step, node)
        self._register(value, slot)
        if value.tracked:
            value.identity.tracked = value.base.tracked = True
        return handle

    def _register(self, value: Value, slot: str) -> None:
        assert value.node is not None
        value.node.meta["value"] = value
        value.tracked = any(covers(result, slot) for result in self.recorded)
        self.step.results.append(value)
        if any(covers(saved, slot) for saved in self.saved):
            self.step.saves.append(value)


def written_in_place(
    handles: Handles, argument: Tensor, step: Step, node: fx.Node
) -> tuple[Tensor, Value]:
    """What an in-place op returns. A new handle shows whether code goes on with the old name."""
    target = handles[argument]
    old = target.value
    value = Value(old.name, node, step=step, alias=Alias.SAME, sources=(old,), nbytes=old.nbytes)
    if old.identity.origin is not Origin.LOCAL:
        return argument, value  # So that `self.steps += 1` stores what was there.
    return handles.new(value, target.example), value


def result_name(step: Step) -> str:
    if step.node.op == "call_module":
        return f"output of {step.node.target}"
    return f"result of {step.name}"


def _was_taken_without_grad(value: Value) -> bool:
    first = value.identity
    return first.alias is Alias.VIEW and first.step is not None and not first.step.grad_enabled


def _size_of(example: Tensor | None) -> int | None:
    return example.nbytes if example is not None and example.layout is torch.strided else None
