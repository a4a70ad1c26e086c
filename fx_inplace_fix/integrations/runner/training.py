"""Notes the losses and gradients of a run in a few numbers each, and compares two runs."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from ...compat.processes import BackwardPass, modes_off
from ...ir.site import here
from .graphs import leaves_of

_BLOCK = 1024
_PROJECTIONS = 4


@dataclass(frozen=True)
class Sketch:
    """A tensor's norm and a few random projections of it.

    The projections of two tensors differ by about the norm of their difference, so sketches can be
    compared with a tolerance. A hash cannot, and whole gradients would fill the memory.
    """

    shape: tuple[int, ...]
    is_of_parameter: bool
    numbers: tuple[float, ...]
    """The norm comes first."""
    precision: float
    """The relative error that rounding alone may cause in one step."""

    def matches(self, other: Sketch, steps: int, smallest_norm: float = 0) -> bool:
        """Whether the tensors are equal but for the rounding of so many `steps`."""
        allowed = self.precision * steps * max(self.numbers[0], smallest_norm)
        return self.shape == other.shape and all(
            abs(a - b) <= allowed if math.isfinite(a) else repr(a) == repr(b)
            for a, b in zip(self.numbers, other.numbers)
        )


@dataclass(frozen=True)
class Event:
    """One backward pass, or one step of an optimizer."""

    name: str
    losses: Sequence[Sketch]
    gradients: Sequence[Sketch]
    is_restricted: bool = False
    """Whether the pass was given `inputs=`, and so leaves other gradients out on purpose."""


History = dict[str, list[Event]]
"""The events of each thread and each optimizer, in order. A patch may move a step past a pass."""


class Recorder:
    """Writes the history of one process."""

    def __init__(self) -> None:
        self.history: History = defaultdict(list)
        self.nested_leaves: list[Tensor] = []

    def note_backward(self, backward: BackwardPass) -> None:
        with modes_off(), torch.no_grad():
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
        with modes_off(), torch.no_grad():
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


def first_difference(expected: History, actual: History, is_cut_short: bool) -> str | None:
    """Says where `actual` first departs from `expected`, or gives None.

    Where the runs were stopped, a step that was moved may fall behind the stop in one of them.
    """
    for series in sorted(expected.keys() | actual.keys()):
        wanted, got = expected.get(series, []), actual.get(series, [])
        for steps, (want, event) in enumerate(zip(wanted, got), start=1):
            if fault := _difference(want, event, steps):
                return f"{fault} in {event.name}"
        is_excused = is_cut_short and (got or not any(want.losses for want in wanted))
        if len(wanted) != len(got) and not is_excused:
            return f"there are {len(got)} {series}, and not {len(wanted)}"
    return None


def _difference(expected: Event, actual: Event, steps: int) -> str | None:
    if len(expected.losses) != len(actual.losses) or not all(
        want.matches(got, steps) for want, got in zip(expected.losses, actual.losses)
    ):
        return "the loss differs"
    # A gradient that is zero but for rounding has no scale of its own.
    norms = [want.numbers[0] for want in expected.gradients]
    smallest_norm = max(filter(math.isfinite, norms), default=0) / 100
    # Tensors have no identity across processes, so each gradient looks for one like it.
    unmatched: dict[tuple[int, ...], list[Sketch]] = defaultdict(list)
    for want in expected.gradients:
        unmatched[want.shape].append(want)
    strays = []
    for got in actual.gradients:
        candidates = unmatched[got.shape]
        twin = next((want for want in candidates if want.matches(got, steps, smallest_norm)), None)
        if twin is None:
            strays.append(got)
        else:
            candidates.remove(twin)
    # An edit may add or remove a leaf that is no parameter, such as `zeros(1, requires_grad=True)`.
    for got in strays:
        if got.is_of_parameter or unmatched[got.shape]:
            return f"the gradient of a tensor of shape {list(got.shape)} differs"
    missing = [want for group in unmatched.values() for want in group if want.is_of_parameter]
    if missing and not actual.is_restricted:
        return f"a parameter of shape {list(missing[0].shape)} gets no gradient"
    return None
