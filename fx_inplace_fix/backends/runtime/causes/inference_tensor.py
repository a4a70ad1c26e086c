"""A tensor that was made under `inference_mode`, and is later saved or written by training.

That is typically a cache which a validation pass has built. Autograd can neither save such a
tensor nor count its versions, so a saver gets a clone, and a write is made legal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ....compat import messages
from ....compat import torch_private as private
from ....effects.calls import Op, map_tensors, tensors_in
from ....effects.tensors import storage_of
from ....ir.causes import Cause
from ....ir.hazard import Hazard
from ....ir.rules import Rule
from ....ir.site import spot
from ..policy import ScopeState
from .failed_op import FailedOp

T = TypeVar("T")
RULE = Rule(
    Cause.INFERENCE_TENSOR,
    headline="a tensor that was made under `inference_mode` is used in training",
    by_hand=(
        "A tensor that was made under `torch.inference_mode()` cannot be saved for backward or "
        "written outside it. Make it under `torch.inference_mode(False)`, validate under "
        "`torch.no_grad()` instead, or use a `.clone()` of it."
    ),
    is_repaired=True,
    labels=("used here", "made here"),
)


def on_error(failed: FailedOp) -> bool:
    """An op that only reads the tensor runs again, on a clone."""
    if not messages.is_inference_error(failed.error):
        return False
    tensor = next(filter(Tensor.is_inference, failed.operands), None)
    if tensor is not None:
        failed.hazard = found(failed.state, tensor, failed.function)
        if failed.may_repair and not any(map(Tensor.is_inference, failed.written)):
            failed.retry = made_savable((failed.args, failed.kwargs))
    return True


def note_made(state: ScopeState, function: Op, result: Any) -> None:
    """Notes the line of an op that ran under `inference_mode`, for a hazard to name."""
    for tensor in tensors_in(result):
        storage = storage_of(tensor) if tensor.is_inference() else None
        for monitor in state.policy.monitors if storage is not None else ():
            if storage not in monitor.made_in_inference:
                monitor.made_in_inference[storage] = function, spot()


def found(state: ScopeState, tensor: Tensor, user: Any) -> Hazard | None:
    """Reports `tensor` at the line that made it, or else at the op `user` that trips over it."""
    storage = storage_of(tensor)
    monitors = state.policy.monitors if storage is not None else ()
    known = (m.made_in_inference[storage] for m in monitors if storage in m.made_in_inference)
    function, at = next(known, (user, None))
    return state.found(RULE, tensor, function, at)


def made_savable(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor, value)


def write(op: Callable[[], T], targets: list[Tensor], is_recorded: bool) -> T:
    """Runs `op`, which writes to the inference tensors `targets`.

    1. A write that autograd does not record can run under `inference_mode` itself.
    2. For one that it does, the tensor becomes an ordinary one. That is only right if it has no
       alias, which would miss the history. Otherwise PyTorch's error stays.
    """
    if not is_recorded:
        with torch.inference_mode():
            return op()
    for target in targets:
        storage = storage_of(target)
        if storage is not None and private.tensors_using(storage) == 1:
            torch.utils.swap_tensors(target, target.clone())
    return op()
