"""The stored form of a converted model: the original and the options, and no graph."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.symbolic.signature import CONSTANTS, Call
from ..effects.calls import leaves_in, map_tensors
from ..effects.tensors import is_ordinary
from ..errors import UsageError

FORMAT = 1


def pack(model: nn.Module, examples: Call | None, outside_writes: bool) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "model": model,
        "examples": examples and (examples.args, dict(examples.kwargs)),
        "outside_writes": outside_writes,
    }


def unpack(state: dict[str, Any]) -> tuple[nn.Module, Call | None, bool]:
    if state["format"] > FORMAT:
        raise UsageError(
            f"This model was stored in format {state['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade fx-inplace-fix to load it."
        )
    examples = state["examples"]
    return state["model"], examples and Call(*examples), state["outside_writes"]


def with_zeros(examples: Call | None, model: nn.Module) -> Call | None:
    """Examples to trace with. A graph depends on no data, so zeros will do."""
    if examples is None:
        return None
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    made: dict[int, Tensor] = {}

    def zeros(meta: Tensor) -> Tensor:
        size = meta.untyped_storage().nbytes() // meta.element_size()
        tensor = torch.zeros(size, dtype=meta.dtype, device=device)
        tensor = tensor.as_strided(meta.shape, meta.stride()).detach()
        return made.setdefault(id(meta), tensor.requires_grad_(meta.requires_grad))

    return Call(*map_tensors(zeros, (examples.args, dict(examples.kwargs))))


def without_data(examples: Call) -> Call | None:
    """The examples as meta tensors, which are safe to keep and to store."""
    leaves = leaves_in((examples.args, dict(examples.kwargs)))
    if not all(is_ordinary(v) if isinstance(v, Tensor) else type(v) in CONSTANTS for v in leaves):
        return None  # No graph takes these.
    empties: dict[int, Tensor] = {}

    def empty(tensor: Tensor) -> Tensor:
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return empties.setdefault(id(tensor), made.requires_grad_(tensor.requires_grad))

    return Call(*map_tensors(empty, (examples.args, dict(examples.kwargs))))
