"""What rewritten graphs call at run time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from ...compat.torch_private import open_backward_hooks


def like(result: Tensor, original: Tensor) -> Tensor:
    """`result`, with the dtype and strides that an in-place op would have kept."""
    if (
        result.dtype == original.dtype
        and result.stride() == original.stride()
        and result.shape == original.shape
    ):
        return result
    return original.new_empty_strided(original.shape, original.stride()).copy_(result)


def copy_to_write(tensor: Tensor) -> Tensor:
    return like(tensor.clone(), tensor)


def copy_to_save(tensor: Tensor) -> Tensor:
    """An expanded tensor is copied before it is expanded, and a slice without its gaps."""
    if 0 not in tensor.stride():
        return tensor.clone()
    first = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
    return tensor[first].clone().expand(tensor.shape)


def separate_views(pieces: Sequence[Tensor], source: Tensor, dim: int) -> tuple[Tensor, ...]:
    if pieces and pieces[0].dim() < source.dim():
        return tuple(source.select(dim, position) for position in range(len(pieces)))
    sizes = [piece.size(dim) for piece in pieces]
    return tuple(
        source.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes))
    )


def write_out(out: Tensor, result: Tensor) -> Tensor:
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


def swapped(items: Sequence[Any], old: Tensor, new: Tensor) -> tuple[Any, ...]:
    return tuple(new if item is old else item for item in items)


class OutOfPlaceLayer(nn.Module):
    """One call site of an in-place layer. Its other call sites and its flag stay as they are."""

    def __init__(self, layer: nn.Module, hooked: bool) -> None:
        super().__init__()
        self.settings = _Settings(layer)
        self.hooked = hooked

    def forward(self, input: Tensor) -> Tensor:
        layer = self.settings.layer
        if not self.hooked:
            return type(layer).forward(self.settings, input)
        hooks = open_backward_hooks(layer)
        (input,) = hooks.setup_input_hook((input,))
        return hooks.setup_output_hook(type(layer).forward(self.settings, input))


class _Settings:
    """Stands for a layer in its own `forward`, with the same attributes but `inplace` off."""

    inplace = False

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "layer"), name)
