"""Gives a graph the guard's rule for writes from outside: an error that lists the choices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import torch_private as private
from ...effects.tensors import root_of
from ...errors import InplaceError
from ...ir.advice import OUTSIDE_WRITE_CHOICES, VERSION_ERROR
from .snapshots import Seal


def set_tripwire(saved: Sequence[Tensor], outputs: Sequence[Tensor], first_node: int) -> None:
    """Checks `saved` when backward arrives at `outputs`. The call's nodes start at `first_node`."""
    nodes = {root_of(output).grad_fn for output in outputs} - {None}
    nodes = {node for node in nodes if private.node_number(node) >= first_node}
    seal = Seal(saved, copy_if_needed=False) if nodes else None
    for node in nodes:
        node.register_prehook(_Wire(seal, first_node))  # type: ignore[union-attr]


class _Wire:
    def __init__(self, seal: Seal | None, first_node: int) -> None:
        self.seal, self.first_node = seal, first_node

    def __call__(self, gradients: Any) -> None:
        changed = self.seal.broken() if self.seal else []
        if not private.backward_keeps_graph():
            self.seal = None  # Or the optimizer's step would copy every weight.
        if changed:
            # Now autograd knows of fused and `.data` writes too, and can tell if they matter.
            torch.autograd.graph.increment_version(changed)
            self._run_version_checks()

    def _run_version_checks(self) -> None:
        seen: set[Any] = set()
        pending = [private.running_node()]
        while pending:
            node = pending.pop()
            if node in seen or node is None or not node.next_functions:
                continue
            if private.node_number(node) < self.first_node:
                continue
            if seen and not private.backward_will_run(node):
                continue
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            try:
                private.read_saved_tensors(node)
            except RuntimeError as error:
                if VERSION_ERROR in str(error):
                    found = str(error).partition(" Hint:")[0]
                    raise InplaceError(f"{found} {OUTSIDE_WRITE_CHOICES}") from None
