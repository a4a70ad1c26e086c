"""Checks a repaired model against the original, and its gradients against an independent oracle."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.models import as_module
from ..capture.sandbox import device_generator_states
from ..capture.symbolic.signature import CONSTANTS, Call
from ..compat import torch_private as private
from ..compat.messages import is_refusal
from ..effects.calls import map_tensors
from ..effects.tensors import same_values, strided_copy
from ..errors import UsageError, VerificationError
from ..wrappers.module import Converted, original_of
from .oracle import clone_on_save, isolate_functions, refusals_avoided
from .trial import examples_of, misfit_explained, tensors_of, trial

_TOLERANCE = {
    torch.float64: 1e-8,
    torch.complex128: 1e-8,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}


@dataclass
class _Run:
    forward: dict[str, Any]
    """All that a caller can see after the call."""
    gradients: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)
    """The parameters after backward."""


@dataclass(frozen=True)
class Expected:
    """What a model gives on some examples, with its true gradients. It can be pickled."""

    forward: dict[str, Any]
    gradients: dict[str, Any]
    weights: dict[str, Any]
    no_oracle: str | None = None
    """Why the true gradients are not known, if they are not."""


def verify(
    model: Any,
    fixed: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Raises `VerificationError` unless `fixed` has the forward of `model`, and its true gradient.

    Both run in their present mode, on copies: state, gradients and the random stream stay.
    """
    model, fixed = as_module(original_of(model)), as_module(fixed)
    examples = examples_of(model, example_inputs, example_kwargs)
    if examples is None:
        raise UsageError("`verify` runs both models. Pass example inputs, such as `(x,)`.")
    check_against(expected_of(model, examples), fixed, examples)


def expected_of(model: nn.Module, examples: Call) -> Expected:
    """The first half of `verify`: runs the original."""
    with misfit_explained():
        try:
            oracle = _run(model, examples, clone_on_save)
            return Expected(oracle.forward, oracle.gradients, oracle.weights)
        except RuntimeError as error:
            if not is_refusal(error):
                raise
            forward = _run(model, examples, torch.no_grad).forward
    try:
        oracle = _run(model, examples, refusals_avoided, lambda leaf: leaf.clone())
        _compare(oracle.forward, forward, "differs")
    except (RuntimeError, VerificationError) as error:
        return Expected(forward, {}, {}, no_oracle=str(error))
    return Expected(forward, oracle.gradients, oracle.weights)


def check_against(expected: Expected, fixed: nn.Module, examples: Call) -> None:
    """The second half of `verify`: runs `fixed`, which may be in another process."""
    for _ in range(2 if isinstance(fixed, Converted) else 1):  # Its first call runs guarded.
        _check_once(expected, fixed, examples)


def _check_once(expected: Expected, fixed: nn.Module, examples: Call) -> None:
    try:
        actual = _run(fixed, examples, nullcontext)
    except Exception as error:
        raise VerificationError(
            f"The fixed model raises {type(error).__name__}: {error}"
        ) from error
    _compare(actual.forward, expected.forward, "differs from the original's")
    if expected.no_oracle is not None:
        raise VerificationError(
            "The forward pass is right, but there is no oracle for the gradient: the original "
            f"cannot be differentiated by plain copies ({expected.no_oracle})"
        )
    _compare(actual.weights, expected.weights, "differs from the original's")
    _compare(actual.gradients, expected.gradients, "is not the true one", share_scale=True)


def _run(
    model: nn.Module,
    examples: Call,
    context: Callable[[], AbstractContextManager[Any]],
    pass_leaf: Callable[[Tensor], Tensor] = lambda leaf: leaf,
) -> _Run:
    with trial(model, examples) as call:
        arguments = dict(enumerate(tensors_of((call.args, call.kwargs))))
        leaves = {f"argument {i}": t for i, t in arguments.items() if t.requires_grad and t.is_leaf}
        passed = {id(leaf): pass_leaf(leaf) for leaf in leaves.values()}
        args, kwargs = map_tensors(lambda t: passed.get(id(t), t), (call.args, call.kwargs))
        with context():
            output = model(*args, **kwargs)
        outputs = tensors_of(output)
        seen = {
            "the output's type": type(output).__name__,
            "the output's plain values": [
                v for v in private.tree_leaves(output) if type(v) in CONSTANTS
            ],
            **{f"output {position}": tensor for position, tensor in enumerate(outputs)},
            **{f"argument {i}": t for i, t in arguments.items() if id(t) not in passed},
            **{f"`{name}`": buffer for name, buffer in model.named_buffers()},
            "the random stream": torch.cat([torch.get_rng_state(), *device_generator_states()]),
        }
        parameters = {f"`{name}`": parameter for name, parameter in model.named_parameters()}
        run = _Run(map_tensors(strided_copy, seen))
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(o.shape, generator=generator, device="cpu") for o in outputs]
        pairs = [(o, w.to(o)) for o, w in zip(outputs, weights) if o.requires_grad]
        if context is not nullcontext:
            isolate_functions([output for output, _ in pairs])
        if pairs:
            torch.autograd.backward([o for o, _ in pairs], [weight for _, weight in pairs])
        for name, leaf in (leaves | parameters).items():
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
            run.gradients[f"the gradient of {name}"] = gradient
        # A fused backward may step a weight, or keep its gradient in an attribute.
        for name, parameter in parameters.items():
            kept = {key: v for key, v in vars(parameter).items() if isinstance(v, Tensor)}
            run.gradients |= {f"`{key}` of {name}": value for key, value in kept.items()}
            run.weights[name] = parameter.detach()
        return run


def _compare(
    actual: dict[str, Any], expected: dict[str, Any], fault: str, share_scale: bool = False
) -> None:
    # A gradient that is zero but for rounding has no scale of its own.
    floor = max(map(_scale, expected.values()), default=0) / 100 if share_scale else 0
    for name in expected | actual:
        got, want = actual.get(name), expected.get(name)
        try:
            if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
                if isinstance(got, Tensor) or isinstance(want, Tensor) or repr(got) != repr(want):
                    raise AssertionError(f"it is {_brief(got)}, and not {_brief(want)}")
                continue
            if name.startswith("output") and _layout(got) != _layout(want):
                raise AssertionError(f"its strides are {got.stride()}, and not {want.stride()}")
            if same_values(got, want):
                continue
            is_exact = not (want.is_floating_point() or want.is_complex())
            tolerance = 0 if is_exact else _TOLERANCE.get(want.dtype, 1e-4)
            atol = tolerance * max(_scale(want), floor)
            torch.testing.assert_close(got, want, rtol=tolerance, atol=atol, equal_nan=True)
        except AssertionError as error:
            message = f"{name} {fault}: {' '.join(str(error).split())}"
            raise VerificationError(message[0].upper() + message[1:]) from None


def _scale(tensor: Tensor) -> float:
    if not (tensor.numel() and (tensor.is_floating_point() or tensor.is_complex())):
        return 0
    largest = float(torch.linalg.vector_norm(tensor.to_dense(), torch.inf))
    return largest if math.isfinite(largest) else 1


def _layout(tensor: Tensor) -> list[int]:
    if tensor.layout is not torch.strided or not tensor.numel():
        return []
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, Tensor) else "missing" if value is None else repr(value)
