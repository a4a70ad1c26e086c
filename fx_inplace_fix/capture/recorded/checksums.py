"""Finds the writes that no mode sees, by whether a tensor's values have changed."""

from __future__ import annotations

import ctypes
import sys
import threading
import zlib
from traceback import walk_stack
from types import FrameType

import torch
from torch import Tensor

from ...compat import torch_private as private
from ...effects.tensors import PLAIN_TYPES, span_of, storage_of
from ...ir.site import Owner, owner_of

_POOLS = "concurrent.futures.thread", "multiprocessing.pool"


def other_threads_may_write() -> bool:
    """Whether a thread that is running now could write to a tensor.

    That of a progress bar or a notebook's kernel cannot, and is no reason to read every weight.
    """
    others = sys._current_frames()
    del others[threading.get_ident()]
    return any(_may_use_torch(frame) for top in others.values() for frame, _ in walk_stack(top))


def _may_use_torch(frame: FrameType) -> bool:
    owner, names = owner_of(frame.f_code.co_filename), frame.f_globals
    if owner is Owner.PACKAGE:
        return "torch" in names
    return owner is Owner.USER or names.get("__name__") in _POOLS


def checksum_of(tensor: Tensor) -> int:
    """Call this with torch function modes off."""
    parts = private.inner_tensors(tensor)
    if parts is not None:
        return hash(tuple(map(checksum_of, parts)))
    storage = storage_of(tensor)
    if storage is None or storage.device.type == "meta" or not storage.nbytes():
        return 0
    if tensor.is_nested or not tensor.numel():
        return 0
    with private.transforms_off(), private.dispatch_modes_off():
        values = tensor if type(tensor) in PLAIN_TYPES else tensor.as_subclass(Tensor)
        if not values.is_cpu or span_of(values) > values.numel():
            values = values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    # `values.numpy()` would make the storage unresizable for good.
    size = span_of(values) * values.element_size()
    return zlib.crc32((ctypes.c_char * size).from_address(values.data_ptr()))
