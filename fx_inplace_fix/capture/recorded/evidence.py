"""Takes down the evidence of a save or a write, while the frames that made it are running."""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.optim import Optimizer

from ...compat import torch_private as private
from ...effects.calls import Op, tensors_in
from ...effects.tensors import is_parameter, root_of, shares_memory, storages_of
from ...ir.hazard import Cause
from ...ir.site import spot
from .checksums import checksum_of
from .events import Save, Write, running, stack_now
from .saved import SavedTensor, track_now


def note_save(saved: SavedTensor, tensor: Tensor, has_other_threads: bool) -> None:
    """Files `saved`, the record of `tensor`, with where it was saved."""
    root, within = root_of(tensor), running.within
    save = saved.evidence = Save(
        saved.tensor,
        saved.version,
        running.function,
        spot(),
        stack_now() if within is None else within.stack,
        within,
        is_weight=root.requires_grad and is_parameter(root),
        is_activation=not root.is_leaf,
        is_result=not root.is_leaf and _is_result(tensor, root),
    )
    for memory in track_now(saved):
        save.earlier_write = memory.last_write
    if _may_change_unseen(tensor, root, has_other_threads):
        save.checksum = checksum_of(tensor)


def _is_result(tensor: Tensor, root: Tensor) -> bool:
    """Asks the operands, because torch 2.14 cannot free a long chain of `grad_fn` objects."""
    operands = [operand for operand in running.operands if isinstance(operand, Tensor)]
    if not any(root is root_of(operand) for operand in operands):
        return running.function is not None
    return (
        running.written_version is not None
        and tensor is operands[0]
        and (private.version_of(tensor) != running.written_version)
    )


def _may_change_unseen(tensor: Tensor, root: Tensor, has_other_threads: bool) -> bool:
    """Whether NumPy, another process or an unwatched thread can write to `tensor`."""
    if not tensor.is_cpu or (is_parameter(root) and not root.requires_grad):
        return False
    is_foreign = any(s.is_shared() or not s.resizable() for s in storages_of(tensor))
    if not (is_foreign or (root.is_leaf and has_other_threads)):
        return False
    # A kernel also saves scratch space of its own, which it fills later.
    operands = tensors_in(running.operands)
    return running.function is None or any(shares_memory(tensor, other) for other in operands)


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
