"""Reads the autograd graph of one backward pass: its leaves, and where it enters older graphs."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from ...compat.torch_private import node_number
from ...effects.tensors import storage_of
from ...ir.loop import Tensors

# Torch 2.14 frees the nodes that Python has seen by recursion. A chain of about 40,000 of them
# overflows a stack of 8 MB.
MAX_DEPTH = 15_000


class GraphTooDeep(Exception):
    """The graph has a longer chain of nodes than is safe to look at."""


class Output(NamedTuple):
    """One output of one autograd node, named without keeping that node alive."""

    node: int
    position: int


def output_of(tensor: Tensor) -> Output | None:
    """The output that `tensor` is at present. None for a leaf."""
    node = _node_of(tensor)
    return None if node is None else Output(node_number(node), tensor.output_nr)


def number_of(tensor: Tensor) -> int:
    """The number that stands for a tensor's memory, which its views and its `.data` share."""
    storage = None if nn.parameter.is_lazy(tensor) else storage_of(tensor)
    return id(tensor if storage is None else storage)


class AutogradGraph:
    """All that a backward pass from `roots` runs through.

    Autograd numbers its nodes as it makes them. So "older than" a moment is a comparison with the
    number that the next node would have had then.

    Raises:
        GraphTooDeep: It cannot be read without harm.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        starts = [_node_of(root) for root in roots if isinstance(root, Tensor)]
        starts += [root.node for root in roots if isinstance(root, GradientEdge)]
        self.roots = [node for node in starts if node is not None]
        self.nodes = _by_depth(self.roots)
        self.leaves = list(_leaves(self.nodes))

    def has_reentrant_checkpoint(self) -> bool:
        """Whether a part of the pass is a backward pass of its own, which refuses `inputs=`."""
        return any("CheckpointFunction" in node.name() for node in self.nodes)

    def computed_from(self, tensors: Tensors) -> set[int]:
        """The numbers of the nodes that depend on one of the leaves `tensors`."""
        found = {node for node in self.nodes if numbers_of(_leaves([node])) & tensors}
        for node in reversed(self.nodes):
            if any(source in found for source, _ in node.next_functions):
                found.add(node)
        return set(map(node_number, found))

    def entries_before(self, moment: int) -> dict[Output, Node]:
        """The outputs from before `moment` that nodes from after it use."""
        return {
            Output(node_number(source), position): source
            for node in self._newer_than(moment)
            for source, position in node.next_functions
            if source is not None and _is_older(source, moment)
        }

    def leaves_since(self, moment: int) -> Tensors:
        """The leaves that the pass reaches without entering anything older than `moment`."""
        return numbers_of(_leaves(self._newer_than(moment)))

    def _newer_than(self, moment: int) -> set[Node]:
        return _reached(self.roots, lambda node: not _is_older(node, moment))


def leaves_behind(node: Node) -> Tensors:
    """The leaves that `node` was computed from."""
    return numbers_of(_leaves(_reached([node])))


def nodes_since(moment: int, tensors: Iterable[Tensor]) -> set[Node]:
    """The nodes that `tensors` lead to, as far back as the one with the number `moment`."""
    roots = [node for node in map(_node_of, tensors) if node is not None]
    return _reached(roots, lambda node: not _is_older(node, moment))


def numbers_of(tensors: Iterable[Tensor]) -> Tensors:
    """The numbers that stand for `tensors`."""
    return frozenset(map(number_of, tensors))


def _node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A piece of a split tensor has none, once the whole has been written.
        return None


def _is_older(node: Node, moment: int) -> bool:
    return not hasattr(node, "variable") and node_number(node) < moment


def _leaves(nodes: Iterable[Node]) -> Iterator[Tensor]:
    for node in nodes:
        leaf = getattr(node, "variable", None)  # Only `AccumulateGrad` has one.
        if isinstance(leaf, Tensor):
            yield leaf


def _by_depth(roots: list[Node]) -> list[Node]:
    """All nodes that `roots` lead to, each before those that it was computed from."""
    depths = dict.fromkeys(roots, 1)
    pending = [(-node_number(node), id(node), node) for node in depths]
    heapq.heapify(pending)
    while pending:
        node = heapq.heappop(pending)[-1]
        if depths[node] > MAX_DEPTH:
            raise GraphTooDeep
        for source in (source for source, _ in node.next_functions if source is not None):
            if source not in depths:
                heapq.heappush(pending, (-node_number(source), id(source), source))
            depths[source] = max(depths.get(source, 0), depths[node] + 1)
    return sorted(depths, key=depths.__getitem__)


def _reached(
    roots: Iterable[Node], is_entered: Callable[[Node], bool] = lambda node: True
) -> set[Node]:
    found: set[Node] = set()
    pending: list[Node | None] = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in found and is_entered(node):
            found.add(node)
            pending += [source for source, _ in node.next_functions]
    return found
