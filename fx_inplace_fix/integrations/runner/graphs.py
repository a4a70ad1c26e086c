"""Looks at the autograd graph of a backward pass: its leaves, and whether it keeps growing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from torch import Tensor
from torch.autograd.graph import Node

from ...compat.processes import BackwardPass
from ...compat.torch_private import node_number
from ...ir.site import Place


def nodes_of(backward: BackwardPass) -> Iterator[Node]:
    """Each node that the outputs depend on, once."""
    pending = [out.grad_fn if isinstance(out, Tensor) else out.node for out in backward.outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def leaves_of(backward: BackwardPass) -> list[Tensor]:
    """The tensors whose `.grad` the pass has added to."""
    if backward.inputs:
        return [leaf for leaf in backward.inputs if isinstance(leaf, Tensor)]
    return [node.variable for node in nodes_of(backward) if hasattr(node, "variable")]


@dataclass
class _Series:
    """The graphs that one line has gone through, as long as they all began with the same node."""

    calls: int = 0
    oldest: int | None = None
    sizes: list[int] = field(default_factory=list)


class Growth:
    """Notices a line whose backward pass goes through all the earlier steps again.

    PyTorch stops such a loop with its in-place error. Once that is repaired, the loop runs, but
    each step is slower than the last, until memory is full.
    """

    def __init__(self) -> None:
        self.lines: dict[Place | None, _Series] = defaultdict(_Series)

    def warning(self, backward: BackwardPass, place: Place | None) -> str | None:
        """The warning for `place`, at the pass that makes the growth certain."""
        series = self.lines[place]
        series.calls += 1
        if series.calls.bit_count() > 1:  # Measuring at each power of two keeps the cost linear.
            return None
        ages = [node_number(node) for node in nodes_of(backward)]
        oldest = min(ages, default=None)
        if oldest != series.oldest:
            series.oldest, series.sizes = oldest, []
        series.sizes.append(len(ages))
        if len(series.sizes) != 3 or any(old >= new for old, new in pairwise(series.sizes)):
            return None
        return (
            f"The graph of the backward pass at {place or 'an unknown line'} keeps growing: from "
            f"{series.sizes[0]} to {series.sizes[-1]} nodes so far. A tensor carries it from step "
            "to step, so each step takes more time and memory than the last. Detach that tensor "
            "after each step, and drop `retain_graph=True`."
        )
