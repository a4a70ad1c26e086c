"""What PyTorch's errors say. It raises one class for all of them, so only the words tell."""

from __future__ import annotations


def _says(error: BaseException, *phrases: str) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def is_refusal(error: BaseException) -> bool:
    """Whether this is the error for a write that autograd cannot record."""
    return _says(error, "in an in-place operation", "modified inplace", "out=... arguments")


def is_about_stale_view(error: BaseException) -> bool:
    return is_refusal(error) and _says(error, "its base")


def is_about_backward_hook(error: BaseException) -> bool:
    return _says(error, "BackwardHook")


def is_inference_error(error: BaseException) -> bool:
    return _says(error, "Inference tensors cannot be saved", "Inplace update to inference tensor")


def is_overlap_error(error: BaseException) -> bool:
    return _says(error, "some elements of the input tensor and the written-to tensor")


def is_expanded_error(error: BaseException) -> bool:
    return _says(error, "more than one element of the written-to tensor")


def is_transform_refusal(error: BaseException) -> bool:
    """Whether `torch.func` has refused a write."""
    return _says(error, "vmap: inplace arithmetic", "would mutate a captured Tensor") or (
        _says(error, "vmap: ") and _says(error, "(self, *extra_args) is not possible")
    )


def is_torchscript_refusal(error: BaseException) -> bool:
    return is_refusal(error) and _says(error, "TorchScript")


def is_dirty_view_error(error: BaseException) -> bool:
    return _says(error, "your Function cannot return more than one Tensor")


def is_second_backward(error: BaseException) -> bool:
    return _says(error, "backward through the graph a second time")
