"""Takes down the evidence of a save or a write, while the frames that made it are running."""

from __future__ import annotations

import sys
import weakref

from torch import Tensor
from torch.optim import Optimizer

from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs, Op, tensors_in
from ...effects.tensors import is_parameter, root_of, shares_memory, storages_of
from ...effects.writes import written_by
from ...ir.causes import Cause
from ...ir.site import spot
from .checksums import checksum_of
from .events import Save, Write, running, stack_now
from .saved import SavedTensor, memory_at


def note_save(saved: SavedTensor, tensor: Tensor, has_other_threads: bool) -> Save:
    """Gives `saved`, the record of `tensor`, the evidence of where it was saved."""
    root, within = root_of(tensor), running.within
    function, args, kwargs = running.op
    is_activation = not root.is_leaf
    is_weight = not is_activation and is_parameter(root)
    is_trained = is_weight and root.requires_grad
    save = saved.evidence = Save(
        saved.tensor,
        saved.version,
        function,
        spot(sys._getframe(2)),
        stack_now() if within is None else within.stack,
        within,
        is_trained,
        is_activation,
        is_activation and function is not None and _is_result(tensor, root, function, args, kwargs),
    )
    if is_weight and not is_trained:
        return save
    # NumPy, another process or an unwatched thread could write without raising the version.
    may_change_unseen = has_other_threads and not is_activation
    for storage in storages_of(tensor):
        may_change_unseen = may_change_unseen or not storage.resizable() or storage.is_shared()
        if is_trained:
            save.earlier_write = memory_at(storage).last_write
    if may_change_unseen and tensor.is_cpu and (function is None or _is_operand(tensor, args)):
        save.checksum = checksum_of(tensor)
    return save


def _is_result(tensor: Tensor, root: Tensor, function: Op, args: Args, kwargs: Kwargs) -> bool:
    """Asks the operands, because torch 2.14 cannot free a long chain of `grad_fn` objects."""
    for operand in args:
        if isinstance(operand, Tensor) and (operand is root or private.base_of(operand) is root):
            # A write saves a clone of its target's old values, unless it reads them as `x.mul_(x)`.
            written = written_by(function, args, kwargs) if tensor is args[0] else []
            return (
                any(target is tensor for target in written) and sum(a is tensor for a in args) == 1
            )
    return True


def _is_operand(tensor: Tensor, args: Args) -> bool:
    """A kernel also saves scratch space of its own, which it fills later."""
    return any(shares_memory(tensor, operand) for operand in tensors_in(args))


def note_write(
    function: Op | str,
    cause: Cause | None,
    optimizer: Optimizer | None,
    is_recorded: bool,
    hits: bool,
) -> Write:
    """The evidence of the running op's write. `hits` says whether it reaches a saved tensor."""
    return Write(
        function,
        spot(),
        stack_now() if hits else (),
        running.within,
        cause or running.cause,
        None if optimizer is None else weakref.ref(optimizer),
        is_recorded,
    )


def note_exposure(saved: SavedTensor) -> None:
    """Keeps what will show later whether the values of `saved` have changed from now on."""
    save = saved.evidence
    if save is None or save.checksum is not None:
        return
    if save.tensor is None:
        save.tensor, save.version = saved.alias(), saved.version
    save.checksum = checksum_of(save.tensor)
