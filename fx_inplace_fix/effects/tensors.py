"""Small questions about tensors and their memory."""

from __future__ import annotations

import sys

import torch
from torch import Tensor, nn

from ..compat import torch_private as private
from ..ir.causes import Cause

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    base = private.base_of(tensor)
    return tensor if base is None else base


def type_and_shape(tensor: Tensor) -> str:
    """As in PyTorch's errors. `type()` itself raises for a compressed sparse tensor."""
    kind = tensor.type() if tensor.layout is torch.strided else tensor.layout
    return f"[{kind} {list(tensor.shape)}]"


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The one Python object for this memory. Sparse and wrapper tensors have none."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def storages_of(tensor: Tensor) -> list[torch.UntypedStorage]:
    """The memory that holds the values of any tensor, also a sparse or wrapped one."""
    parts = private.inner_tensors(tensor) if not _is_dense(tensor) else None
    if parts is not None:
        return [storage for part in parts for storage in storages_of(part)]
    storage = storage_of(tensor)
    return [] if storage is None else [storage]


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES and not private.is_transformed(tensor)
    return is_plain and tensor.layout is torch.strided


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return not set(storages_of(a)).isdisjoint(storages_of(b))


def extent_of(tensor: Tensor) -> range:
    """The bytes of its storage between a tensor's first element and its last."""
    if not _is_dense(tensor) or tensor.is_nested:
        return range(sys.maxsize)
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return range(start * size, (start + span_of(tensor)) * size) if tensor.numel() else range(0)


def overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)  # isinstance is slow.


def same_values(a: Tensor, b: Tensor) -> bool:
    if a.is_nested and b.is_nested:
        return a.size(0) == b.size(0) and all(map(same_values, a.unbind(), b.unbind()))
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    if a.layout is not torch.strided or b.layout is not torch.strided:
        a, b = (t.to_dense() if t.is_mkldnn else t for t in (a, b))
        a, b = (t.to_sparse(layout=torch.sparse_coo).coalesce() for t in (a, b))
        return torch.equal(a.indices(), b.indices()) and same_values(a.values(), b.values())
    return a.is_meta or torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def span_of(tensor: Tensor) -> int:
    """How many elements of its storage a tensor covers, from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def strided_copy(tensor: Tensor) -> Tensor:
    """A detached copy with the same strides, even where they overlap or leave gaps."""
    tensor = tensor.detach()
    if not is_ordinary(tensor) or tensor.numel() == 0 or tensor.is_quantized:
        return tensor.clone()
    copy = tensor.as_strided((span_of(tensor),), (1,)).clone()
    return copy.as_strided(tensor.shape, tensor.stride()).detach()


def special_view(tensor: Tensor) -> Cause | None:
    """Why autograd cannot rebuild this view's history after a write, if it cannot."""
    if private.base_of(tensor) is None:
        return None
    return _SPECIAL_VIEWS.get(private.view_origin(tensor))


_SPECIAL_VIEWS = {
    private.ViewOrigin.MULTI_OUTPUT_NODE: Cause.SPLIT_OUTPUT,
    private.ViewOrigin.NO_GRAD_MODE: Cause.NO_GRAD_VIEW,
    private.ViewOrigin.IN_CUSTOM_FUNCTION: Cause.PASSED_THROUGH,
}


def leaf_refusal(tensor: Tensor) -> Cause | None:
    root = root_of(tensor)
    if not (tensor.requires_grad and root.requires_grad and root.is_leaf):
        return None
    return Cause.PARAMETER if is_parameter(root) else Cause.LEAF


def refusal(tensor: Tensor) -> Cause | None:
    """Why PyTorch would refuse a recorded write to `tensor`, if it would."""
    return leaf_refusal(tensor) or special_view(tensor)
