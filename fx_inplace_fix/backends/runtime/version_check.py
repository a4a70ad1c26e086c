"""Gives a call that runs without the guard the guard's error for a step before backward."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...compat import slots
from ...compat import torch_private as private
from ...effects.calls import tensors_in
from ...effects.tensors import root_of
from ...errors import InplaceError
from ...ir.rules import OUTSIDE_WRITE_CHOICES, VERSION_ERROR

# Torch 2.14 frees a node that Python has seen by recursion, and a long chain of them overflows the
# stack. So only this many calls, and outputs of each, are watched. Others get PyTorch's own error.
MOST_WATCHED = 48
_watching: weakref.WeakSet[VersionSnapshot] = weakref.WeakSet()


def has_room_for_snapshot(most: int = MOST_WATCHED) -> bool:
    return len(_watching) < most


def differentiable_outputs(output: object) -> list[Tensor]:
    """The tensors with a graph in what a call has returned, which may be an object with fields."""
    tensors = tensors_in(getattr(output, "__dict__", None) or output)
    return [tensor for tensor in tensors if not tensor.is_leaf]


class VersionSnapshot:
    """The versions of the weights that one call has saved.

    Autograd would notice a step by itself. This only turns its error into one with the choices,
    when backward arrives at the call's outputs.
    """

    def __init__(self, weights: Sequence[Tensor], first_node: int) -> None:
        self.weights = weights
        self.versions: list[int] = []
        self.first_node = first_node
        self.backward_id: int | None = None
        self.has_moved = False
        self.checked: set[int] = set()
        self.outputs_left = 0
        """How many of the watched nodes no backward pass has freed yet."""

    def watch(self, outputs: Sequence[Tensor]) -> None:
        """Takes the versions as the call ends, after any write of its own."""
        if not has_room_for_snapshot():
            return
        _watching.add(self)
        self.versions = list(map(private.version_of, self.weights))
        for node in {root_of(output).grad_fn for output in outputs[-MOST_WATCHED:]}:
            if node is not None and private.node_number(node) >= self.first_node:
                private.add_prehook(node, self._check)
                self.outputs_left += 1

    def _check(self, gradients: Any) -> None:
        if self.backward_id != private.backward_id():  # Once a pass, however many outputs it has.
            self.backward_id, self.checked = private.backward_id(), set()
            self.has_moved = list(map(private.version_of, self.weights)) != self.versions
        if self.has_moved:
            self._run_version_checks(private.running_node())
        if not private.backward_keeps_graph():
            self.outputs_left -= 1
            _watching.discard(self)

    def _run_version_checks(self, start: Any) -> None:
        """A step is harmless unless this pass reads the weight."""
        pending = [start]
        while pending:
            node = pending.pop()
            if node is None or not node.next_functions:
                continue
            number = private.node_number(node)
            if number < self.first_node or number in self.checked:
                continue
            if node is not start and not private.backward_will_run(node):
                continue
            self.checked.add(number)
            pending += [parent for parent, _ in node.next_functions]
            try:
                slots.read_saved_tensors(node)
            except InplaceError:  # It is from our own hooks, and has the choices.
                raise
            except RuntimeError as error:
                if VERSION_ERROR in str(error):
                    found = str(error).partition(" Hint:")[0]
                    raise InplaceError(f"{found} {OUTSIDE_WRITE_CHOICES}") from None
