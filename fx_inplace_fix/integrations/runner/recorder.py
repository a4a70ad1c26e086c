"""Notes the losses and gradients of a process, in a few numbers each."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor, nn

from ...compat.processes import BackwardPass
from ...compat.torch_private import torch_function_off
from ...ir.site import here
from .graphs import leaves_of
from .history import Event, History, Sketch

_BLOCK = 1024
_PROJECTIONS = 4


class Recorder:
    """Writes the history of one process."""

    def __init__(self) -> None:
        self.history: History = defaultdict(list)
        self.nested_leaves: list[Tensor] = []

    def note_backward(self, backward: BackwardPass) -> None:
        with torch_function_off(), torch.no_grad():
            if backward.is_nested:  # A reentrant checkpoint hides its weights from the outer graph.
                self.nested_leaves += leaves_of(backward) if backward.returned is None else []
                return
            if backward.returned is None:
                gradients = _gradients_of(dict.fromkeys(leaves_of(backward) + self.nested_leaves))
            else:
                gradients = [sketch(grad) for grad in backward.returned if grad is not None]
            losses = [sketch(out) for out in backward.outputs if isinstance(out, Tensor)]
        self.nested_leaves = []
        events = self.history[f"backward passes on {threading.current_thread().name}"]
        name = f"backward pass {len(events) + 1} ({here() or 'an unknown line'})"
        events.append(Event(name, losses, gradients, is_restricted=bool(backward.inputs)))

    def note_step(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        with torch_function_off(), torch.no_grad():
            gradients = _gradients_of(p for g in optimizer.param_groups for p in g["params"])
        events = self.history[f"steps of optimizer {number}"]
        name = f"step {len(events) + 1} of {type(optimizer).__name__} ({here()})"
        events.append(Event(name, [], gradients))


def _gradients_of(leaves: Iterable[Tensor]) -> list[Sketch]:
    filled = (leaf for leaf in leaves if leaf.is_leaf or leaf.retains_grad)
    return [sketch(t.grad, isinstance(t, nn.Parameter)) for t in filled if t.grad is not None]


def sketch(tensor: Tensor, is_of_parameter: bool = False) -> Sketch:
    """Draws no number from the script's random streams."""
    # Kernels on accelerators add in an order that changes from run to run.
    is_rough = tensor.element_size() < 4 or tensor.device.type != "cpu"
    values = tensor.detach()
    if hasattr(values, "to_local"):  # Each rank compares its own shard.
        values = values.to_local()
    if values.is_nested:
        values = torch.cat([part.flatten() for part in values.unbind()])
    elif values.layout is not torch.strided:
        values = values.to_sparse().coalesce().values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    values = values.flatten().cpu().float()
    blocks = nn.functional.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
    with torch.autocast("cpu", enabled=False):
        within_blocks = blocks @ _noise(_BLOCK, seed=0)
    projections = (within_blocks * _noise(len(blocks), seed=1).sign()).sum(0)
    numbers = (float(values.norm()), *projections.tolist())
    return Sketch(tuple(tensor.shape), is_of_parameter, numbers, 1e-2 if is_rough else 1e-4)


@cache
def _noise(rows: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, _PROJECTIONS, generator=generator, dtype=torch.float32, device="cpu")
