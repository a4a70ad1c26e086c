"""Tells whether a tensor's values have changed, without keeping a copy of them."""

from __future__ import annotations

import ctypes
import zlib

import torch
from torch import Tensor

from ...compat import torch_private as private
from ...effects.tensors import PLAIN_TYPES, span_of, storage_of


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
