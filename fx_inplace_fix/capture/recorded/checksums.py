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
from ...ir.site import Owner, is_ours, owner_of


def other_threads_may_write() -> bool:
    """Whether a thread that is running now could write to a tensor.

    That of a progress bar or a notebook's kernel cannot, and is no reason to read every weight.
    """
    others = sys._current_frames()
    del others[threading.get_ident()]
    return not all(_is_harmless([frame for frame, _ in walk_stack(top)]) for top in others.values())


def _is_harmless(frames: list[FrameType]) -> bool:
    """A thread that is all in Python's own code, as an idle pool's is, may yet run anything."""
    is_known = False
    for frame in frames:
        file, names = frame.f_code.co_filename, frame.f_globals
        owner = owner_of(file)
        if owner is Owner.USER or (owner is Owner.PACKAGE and "torch" in names):
            return False
        is_queue = names.get("__name__") == "multiprocessing.queues"  # A `DataLoader` has these.
        is_known |= owner is not Owner.PLUMBING or is_ours(file) or is_queue
    return is_known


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
