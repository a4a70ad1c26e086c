"""Applies the effects of a call to its op, and makes the proxies that the call returns."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ...effects.calls import rebuild_sequence
from ...effects.facts import RESULT, Effects, covers
from ...effects.writes import changes_shape
from ...ir.trace import Alias, OpRecord, Origin, Value
from .proxies import Example, Proxies, Traced
from .result import Untraceable
from .symbols import Pieces
from .watch import for_model

Operands = list[tuple[str, Traced]]
TENSOR = object()  # A result whose value is unknown.
# Where samples disagree, the alias that allows the least comes first.
_STRICTEST = Alias.SAME, Alias.PIECE, Alias.VIEW, Alias.ITSELF, Alias.DATA, Alias.DETACHED


class Outcome:
    """Turns the slots in `effects` into the values that one op saves, writes and returns."""

    def __init__(
        self, proxies: Proxies, op: OpRecord, effects: Effects, operands: Operands, dynamic: bool
    ) -> None:
        self.proxies, self.op, self.effects = proxies, op, effects
        self.operands, self.dynamic = operands, dynamic
        self.node = proxies.nodes[op]
        needs = {s for s, t in operands if t.value.requires_grad} if op.grad_enabled else set()
        self.saved = {slot for slot, need in effects.saves if need in needs}
        self.recorded = {result for result, slot in effects.gradients if slot in needs}
        op.differentiable = self._values(needs & {slot for _, slot in effects.gradients})
        op.saves = self._values(self.saved)
        op.writes = self._values(effects.writes)
        op.statistics = self._values(effects.unseen)
        for slot, traced in operands:
            if slot in effects.writes and traced.real is not None and changes_shape(op.name):
                traced.example.dynamic = True  # The model's own tensor keeps its old shape.
        if needs and any(map(_was_taken_without_grad, op.writes)):
            raise Untraceable("forward writes to a view that was taken under `no_grad`")

    def returned(self, result: Any, arguments: list[Tensor]) -> Any:
        self.arguments = arguments
        if result is None and self.op.writes:  # Item assignment.
            for target in self.op.writes if self.recorded else ():
                target.identity.tracked = target.base.tracked = True
            return None
        if "*" in self.effects.returns and (result == "*" or self.dynamic):
            return Pieces(self.node, lambda i: self._piece(result, i))
        return self._build(result, self.node, RESULT, ())

    def into(self, out: Tensor, result: Any) -> Tensor:
        target = self.proxies[out]
        self.op.out = target.value
        self.op.operands.append(target.value)
        self.op.writes.append(target.value)
        self.op.has_twin = False
        before = self.proxies.example_of(target)
        self.op.resizes_out = getattr(before, "shape", None) != getattr(result, "shape", ())
        target.example.dynamic |= self.dynamic or (self.op.resizes_out and target.real is not None)
        target.example.tensor = result.detach() if isinstance(result, Tensor) else None
        self.saved = {slot for slot in self.saved if not slot.startswith(RESULT)}
        return self._same(out, self.node, RESULT)

    def _values(self, slots: Any) -> list[Value]:
        return list(dict.fromkeys(t.value for slot, t in self.operands if slot in slots))

    def _piece(self, result: Any, index: int) -> Tensor:
        node = self.proxies.graph.call_function(operator.getitem, (self.node, index))
        item = TENSOR if result == "*" else for_model(operator.getitem, result, index)
        return self._build(item, node, RESULT, (index,))

    def _build(self, item: Any, node: fx.Node, slot: str, position: tuple[int, ...]) -> Any:
        if item is TENSOR or isinstance(item, Tensor):
            return self._tensor(item, node, slot, position)
        if isinstance(item, list | tuple):
            items = [
                self._build(
                    part,
                    self.proxies.graph.call_function(operator.getitem, (node, i)),
                    f"{RESULT}{i}" if slot == RESULT else slot,
                    (*position, i),
                )
                for i, part in enumerate(item)
            ]
            return rebuild_sequence(type(item), items, {})
        if item is None:
            return item
        raise Untraceable(f"`{self.op.name}` gives a Python value that may depend on data")

    def _tensor(self, item: Any, node: fx.Node, slot: str, position: tuple[int, ...]) -> Tensor:
        aliases = [(s, kind) for result, s, kind in self.effects.aliases if covers(result, slot)]
        shared = [(t, kind) for s, kind in aliases for name, t in self.operands if name == s]
        alias = min((Alias(kind) for _, kind in shared), key=_STRICTEST.index, default=None)
        proxies = self.proxies
        if alias is Alias.SAME:
            target = next(traced for traced, kind in shared if kind == Alias.SAME)
            return self._same(next(a for a in self.arguments if proxies[a] is target), node, slot)
        if alias and not self.op.grad_enabled and alias is not Alias.DATA:
            alias = Alias.ITSELF if alias is Alias.ITSELF else Alias.VIEW
        example = item.detach() if isinstance(item, Tensor) else None
        value = Value(
            result_name(self.op),
            op=self.op,
            alias=alias,
            sources=tuple(dict.fromkeys(traced.value for traced, _ in shared)),
            position=position,
            piece=position[-1] if position and alias is Alias.PIECE else None,
            nbytes=_size_of(example) if self.proxies.shape_specialized else None,
            dtype=None if example is None else example.dtype,
        )
        proxies.bind(value, node)
        self._register(value, slot)
        return proxies.new(value, Example(example, self.dynamic))

    def _same(self, argument: Tensor, node: fx.Node, slot: str) -> Tensor:
        proxy, value = written_in_place(self.proxies, argument, self.op, node)
        self._register(value, slot)
        if value.tracked:
            value.identity.tracked = value.base.tracked = True
        return proxy

    def _register(self, value: Value, slot: str) -> None:
        value.tracked = any(covers(result, slot) for result in self.recorded)
        self.op.results.append(value)
        if any(covers(saved, slot) for saved in self.saved):
            self.op.saves.append(value)


def written_in_place(
    proxies: Proxies, argument: Tensor, op: OpRecord, node: fx.Node
) -> tuple[Tensor, Value]:
    """What an in-place op returns. A new proxy shows whether code goes on with the old name."""
    target = proxies[argument]
    old = target.value
    value = Value(
        old.name, op=op, alias=Alias.SAME, sources=(old,), nbytes=old.nbytes, dtype=old.dtype
    )
    proxies.bind(value, node)
    if old.identity.origin is not Origin.LOCAL:
        return argument, value  # So that `self.steps += 1` stores what was there.
    return proxies.new(value, target.example), value


def result_name(op: OpRecord) -> str:
    if op.is_layer:
        return f"output of {op.site.module}"
    return f"result of {op.name}"


def _was_taken_without_grad(value: Value) -> bool:
    first = value.identity
    return first.alias is Alias.VIEW and first.op is not None and not first.op.grad_enabled


def _size_of(example: Tensor | None) -> int | None:
    return example.nbytes if example is not None and example.layout is torch.strided else None
