"""The ways to make one repair in source, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...ir.plan import Cost
from ...ir.site import Owner, owner_of
from .fixes import CannotPatch, Edit, Fix


class Proposal(NamedTuple):
    """A fix, and what it costs."""

    fix: Fix
    cost: Cost


def propose(
    description: str, edits: Iterable[Edit], doubt: str | None = None, copies: int = 0
) -> Proposal:
    """`doubt` says how the edits may change a result that no trace has shown. It makes them unsafe.

    An edit in an installed package is worse still, since it is never written.
    """
    if doubt:
        description = f"{description} This may change a result: {doubt}."
    fix = Fix(description, tuple(edits), is_safe=doubt is None)
    is_installed = any(owner_of(edit.file) is not Owner.USER for edit in fix.edits)
    return Proposal(fix, Cost(2 * is_installed + (not fix.is_safe), copies))


def first_of(*ways: Callable[[], Proposal]) -> Proposal:
    """The first way with the least drawback. If none works, it raises the first one's reason."""
    found: list[Proposal] = []
    reasons: list[CannotPatch] = []
    for way in ways:
        try:
            found.append(way())
        except CannotPatch as reason:
            reasons.append(reason)
            continue
        if not found[-1].cost.drawback:
            break
    if not found:
        raise reasons[0] if reasons else CannotPatch("no edit is provably right")
    return min(found, key=lambda proposal: proposal.cost.drawback)
