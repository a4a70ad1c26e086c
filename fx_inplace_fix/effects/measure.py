"""Runs one call in isolation and watches what autograd does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compat import torch_private as private
from ..ir.trace import Alias
from .calls import tensors_in
from .facts import RESULT, Effects


@dataclass(frozen=True, eq=False)
class Sample:
    """A real tensor for one operand of the call that is measured."""

    slot: str
    tensor: Tensor
    requires_grad: bool


class _Attach(torch.autograd.Function):
    """Gives a tensor a history without a copy. A leaf or a view would refuse writes."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


_attach = _Attach.apply  # Bound now, so that a running trace does not intercept it.


def isolate(tensor: Tensor, requires_grad: bool) -> Tensor:
    """The same memory, with a version counter and a history of its own."""
    alone = tensor.data
    if not (requires_grad and (alone.is_floating_point() or alone.is_complex())):
        return alone
    with torch.enable_grad():
        return _attach(alone, torch.zeros((), requires_grad=True))


def measure(
    run: Callable[[Callable[[Tensor], Tensor]], Any], samples: Sequence[Sample]
) -> tuple[Any, Effects]:
    """Calls `run(swap)`, where `swap` gives the tensor to use in place of each sample's."""
    isolated = {id(s.tensor): isolate(s.tensor, s.requires_grad) for s in samples}
    operands = [(s.slot, isolated[id(s.tensor)]) for s in samples]
    versions = [private.version_of(tensor) for _, tensor in operands]
    needs = {slot for slot, tensor in operands if tensor.requires_grad}
    saved: list[tuple[Tensor, int]] = []

    private.push_hooks(lambda t: saved.append((t, private.version_of(t))), lambda _: None)
    try:
        result = run(lambda tensor: isolated[id(tensor)])
    finally:
        private.pop_hooks()

    written = [o for o, was in zip(operands, versions) if private.version_of(o[1]) != was]
    pieces = _are_pieces(result, operands)
    results = list(_results(result, pieces)) or [(RESULT, tensor) for _, tensor in written]
    saved_slots: set[str] = set()
    for tensor, version in saved:
        sources = _sharing(tensor, operands)
        kept = [(slot, t) for slot, t in sources if not any(t is other for _, other in written)]
        is_result = not sources or (
            len(kept) < len(sources) and version == private.version_of(tensor)
        )
        holders = [*kept, *_sharing(tensor, results)] if is_result else sources
        saved_slots.update(slot for slot, _ in holders)
    saved.clear()  # The pack hook closes a cycle through the graph, which gc cannot see.

    return result, Effects(
        operands=frozenset(slot for slot, _ in operands),
        returns=frozenset({"*" if pieces else _structure(result)}),
        gradients=frozenset((slot, n) for slot, t in results if t.requires_grad for n in needs),
        saves=frozenset((slot, need) for slot in saved_slots for need in needs),
        writes=frozenset(slot for slot, _ in written),
        aliases=frozenset(
            (slot, source_slot, _alias(tensor, source, bool(written)))
            for slot, tensor in results
            for source_slot, source in _sharing(tensor, operands)
        ),
    )


def result_slots(result: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        yield RESULT, result
    elif isinstance(result, list | tuple):
        for position, item in enumerate(result):
            yield from ((f"{RESULT}{position}", tensor) for tensor in tensors_in(item))


def _results(result: Any, pieces: bool) -> Iterator[tuple[str, Tensor]]:
    return ((RESULT if pieces else slot, tensor) for slot, tensor in result_slots(result))


def _are_pieces(result: Any, operands: list[tuple[str, Tensor]]) -> bool:
    return type(result) in (list, tuple) and all(
        isinstance(item, Tensor) and _sharing(item, operands[:1]) for item in result
    )


def _structure(result: Any) -> Any:
    if isinstance(result, list | tuple) and next(tensors_in(result), None) is not None:
        return type(result).__name__, *map(_structure, result)
    return "T" if isinstance(result, Tensor) else "N" if result is None else "V"


def _sharing(tensor: Tensor, others: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Those of `others` that `tensor` is a view of, or else shares memory with."""
    base = private.base_of(tensor)
    viewed = [(slot, other) for slot, other in others if other is tensor or other is base]
    if viewed or tensor.layout is not torch.strided:
        return viewed
    storage = tensor.untyped_storage()
    strided = ((slot, other) for slot, other in others if other.layout is torch.strided)
    return [(slot, other) for slot, other in strided if other.untyped_storage() is storage]


def _alias(result: Tensor, source: Tensor, wrote: bool) -> Alias:
    if result is source:
        return Alias.SAME if wrote else Alias.ITSELF
    if private.base_of(result) is not None:
        several = private.view_origin(result) == private.ViewOrigin.MULTI_OUTPUT_NODE
        return Alias.PIECE if several else Alias.VIEW
    if result.requires_grad:
        return Alias.VIEW
    before = private.version_of(source)
    torch.autograd.graph.increment_version(result)
    return Alias.DATA if private.version_of(source) == before else Alias.DETACHED
