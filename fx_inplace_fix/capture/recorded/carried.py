"""Finds the variable that carries an old graph into a backward pass, such as `self.memory`.

By the time that a pass fails, `h = cell(x, h)` has bound the name to a newer tensor, and no
variable holds the old one. So the first few passes note which variable holds which autograd output.
When a later pass enters an old graph, it looks up the output through which it enters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType

from torch import Tensor, nn

from ...compat.variables import is_in_loop, is_read_later, stores_of
from ...effects.calls import tensors_in
from ...ir.site import Place, is_model_code, place_at
from .autograd_graph import Output, output_of
from .variables import named_values, nesting_of


@dataclass(frozen=True)
class Holder:
    """An expression that held tensors with a graph when a backward pass began."""

    depth: int
    """The position of its frame among the user's, outermost first."""
    expression: str
    nesting: tuple[str, ...]
    owner: type | None = field(compare=False)
    """The class of the object that has it as an attribute or an item."""


Holders = dict[Output, list[Holder]]


def holders_in(frames: Sequence[FrameType]) -> Holders:
    """For each autograd output, the expressions that hold it now."""
    holders: Holders = {}
    for depth, frame in enumerate(frames):
        for expression, value, owner in named_values(frame):
            kind = type(value)
            if kind is nn.Parameter or not issubclass(kind, Tensor | list | tuple):
                continue
            nesting = nesting_of(value)
            if nesting is None or type(owner) is tuple:  # A tuple's items cannot be assigned.
                continue
            holder = Holder(depth, expression, nesting, None if owner is None else type(owner))
            for output in filter(None, map(output_of, tensors_in(value))):
                holders.setdefault(output, []).append(holder)
    return holders


def carrying(
    entries: Sequence[Output], then: Holders, now: Holders, frames: Sequence[FrameType]
) -> dict[Output, list[Holder]]:
    """The holders through which each of `entries` has come from the last pass into this one.

    They are all in one frame, the innermost that has one for every entry. The result is empty if
    there is no such frame.
    """
    for depth, frame in reversed(list(enumerate(frames))):
        found = {
            entry: [
                holder
                for holder in then.get(entry, [])
                if holder.depth == depth and _outlives_pass(holder, frame, now.get(entry, []))
            ]
            for entry in entries
        }
        if all(found.values()):
            return found
    return {}


def _outlives_pass(holder: Holder, frame: FrameType, holders_now: list[Holder]) -> bool:
    code, offset, name = frame.f_code, frame.f_lasti, holder.expression
    if holder in holders_now and not is_in_loop(code, offset):
        return False  # It is a constant of the loop, which is in an outer frame.
    if holder.owner is not None:
        return True
    is_own = name in (*code.co_varnames, *code.co_cellvars) or bool(stores_of(code, name, False))
    return is_own and is_read_later(code, offset, name)


def origin_of(holder: Holder, frame: FrameType) -> tuple[str, Place | None]:
    """The holder's name in the code that assigns it, such as `self.memory`, and that line."""
    attribute = holder.expression.rpartition(".")[2]
    for kind in holder.owner.__mro__ if holder.owner else ():
        methods = [m for m in vars(kind).values() if isinstance(m, FunctionType)]
        # `__init__` and a `reset` only give the state its first value.
        for method in sorted(methods, key=lambda method: method.__name__ != "forward"):
            code = getattr(method, "__wrapped__", method).__code__
            is_update = not any(word in code.co_name for word in ("init", "reset"))
            if is_update and is_model_code(code.co_filename):
                for offset in reversed(stores_of(code, attribute, True)):
                    return f"self.{attribute}", place_at(code, offset)
    offsets = stores_of(frame.f_code, attribute, holder.owner is not None)
    earlier = [offset for offset in offsets if offset < frame.f_lasti] or offsets
    return holder.expression, place_at(frame.f_code, earlier[-1]) if earlier else None
