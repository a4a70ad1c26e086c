"""Small questions about tensors and their memory."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import torch_private as private
from ..ir.hazard import Cause
from ..ir.site import is_ours

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    base = private.base_of(tensor)
    return tensor if base is None else base


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The one Python object for this memory. Sparse and wrapper tensors have none."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def is_filled_later(tensor: Tensor) -> bool:
    """Call this in a pack hook. `rrelu` saves its noise first, and only then draws it."""
    if tensor.requires_grad or not tensor.is_floating_point():
        return False
    frame: Any = sys._getframe(1)
    while frame is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and not _RRELU.isdisjoint(frame.f_code.co_names)


_RRELU = frozenset({"rrelu", "rrelu_", "rrelu_with_noise", "rrelu_with_noise_"})


def is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)  # isinstance is slow.


def same_values(a: Tensor, b: Tensor) -> bool:
    if a.is_nested and b.is_nested:
        return a.size(0) == b.size(0) and all(map(same_values, a.unbind(), b.unbind()))
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    if a.layout is not torch.strided:
        a, b = a.to_dense(), b.to_dense()
    return a.is_meta or torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def span_of(tensor: Tensor) -> int:
    """How many elements of its storage a tensor covers, from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def exact_copy(tensor: Tensor) -> Tensor:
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
