"""What one kind of call does to its operands."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

# Operands go by slot (see `calls.slots_of`). "->" is any result, and "->1" a tuple's second.
RESULT = "->"


@dataclass(frozen=True)
class Effects:
    """What a call may do. Facts from several samples add up, so each is "may", not "must"."""

    operands: frozenset[str] = frozenset()
    returns: frozenset[Any] = frozenset()
    """"T" for a tensor, "*" for several pieces, "N" for None, "V" for any other value, or
    (type name, *items) for a sequence."""
    gradients: frozenset[tuple[str, str]] = frozenset()
    """(result, operand that it is differentiable in)."""
    saves: frozenset[tuple[str, str]] = frozenset()
    """(saved operand or result, operand whose gradient needs it)."""
    writes: frozenset[str] = frozenset()
    unseen: frozenset[str] = frozenset()
    """The writes that leave the version counter alone."""
    aliases: frozenset[tuple[str, str, str]] = frozenset()
    """(result, operand, Alias)."""
    traits: frozenset[str] = frozenset()
    """"random", "dynamic shape", and "no twin" if `calls.out_of_place` is no exact stand-in."""

    def __or__(self, other: Effects) -> Effects:
        names = (field.name for field in fields(self))
        return Effects(*(getattr(self, name) | getattr(other, name) for name in names))


def covers(slot: str, result: str) -> bool:
    """Whether a fact about `slot` applies to the result `result`."""
    return slot in (RESULT, result)
