"""Runs a model for real on copies of everything, to look at it and leave no mark."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.runtime.handlers import new_scope
from ..backends.runtime.policy import Policy
from ..capture.models import forward_of
from ..capture.recorded.monitor import Monitor
from ..capture.sandbox import Copies, sandbox
from ..capture.state import reachable
from ..capture.symbolic.signature import Call, Signature
from ..compat.torch_private import tree_map_only
from ..effects.calls import map_tensors
from ..errors import InplaceError, UsageError
from ..ir.causes import REFUSED
from ..ir.hazard import Unexamined
from ..ir.site import call_model

_NO_OUTPUT = Unexamined(
    "the backward pass, because no tensor was found in the model's output",
    "Use `fx-inplace-fix run` on the script that trains it, or `diagnose()` around a step.",
)


def examples_of(model: nn.Module, inputs: Any, kwargs: Any) -> Call | None:
    """The user's example arguments as one call."""
    if inputs is None and kwargs is None:
        return None
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"`example_kwargs` is a {type(kwargs).__name__}. Pass a dict of keywords.")
    if isinstance(inputs, Mapping):
        raise UsageError(
            "`example_inputs` is a dict. Pass keyword arguments as `example_kwargs=`, or one dict "
            "argument as `example_inputs=(the_dict,)`."
        )
    args = () if inputs is None else tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    call = Call(args, dict(kwargs or {}))
    signature = Signature(forward_of(model)).declared
    try:
        signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        raise UsageError(
            f"The example inputs do not fit `forward({', '.join(signature.parameters)})`: {error}. "
            "Pass the positional arguments of one real call as a tuple, such as `(x,)`, and its "
            "keywords as `example_kwargs`."
        ) from None
    return call


@contextmanager
def trial(model: nn.Module, examples: Call) -> Iterator[Call]:
    """Gives copies of the examples. Whatever the block does to the model is undone."""
    arguments = [examples.args, dict(examples.kwargs)]  # The sandbox can swap a list's items.
    with sandbox(model, arguments) as copies, warnings.catch_warnings(action="ignore"):
        yield Call(*map_tensors(copies, arguments))


def check_fit(model: nn.Module, examples: Call) -> None:
    with trial(model, examples) as call, torch.no_grad(), misfit_explained():
        model(*call.args, **call.kwargs)


@contextmanager
def misfit_explained() -> Iterator[None]:
    try:
        yield
    except (UsageError, InplaceError):
        raise
    except Exception as error:
        raise UsageError(
            f"The model fails on the example inputs, with {type(error).__name__}: {error}\n"
            "Pass example inputs with the shapes, dtypes and device of a real batch."
        ) from error


def tensors_of(output: Any) -> list[Tensor]:
    """The tensors in an output of any structure."""
    return [value for value in reachable([output], False) if isinstance(value, Tensor)][::-1]


def observe(model: nn.Module, examples: Call) -> Monitor:
    """Watches two calls and their backward pass. The second shows the next call's writes."""
    monitor = Monitor(keep_going=True)
    with trial(model, examples) as first, suppress(InplaceError), misfit_explained():
        copies = Copies()
        # Each of the two knows containers that the other does not.
        arguments = tree_map_only(Tensor, copies, (first.args, first.kwargs))
        second = Call(*map_tensors(copies, arguments))
        try:
            with new_scope(Policy(monitors=(monitor,)), is_separate=True).block():
                _call_twice_and_differentiate(model, first, second, monitor)
        except RuntimeError:  # An error from TorchScript gets its hazard as it leaves the scope.
            if not any(hazard.cause in REFUSED for hazard in monitor.log.hazards):
                raise
    return monitor


def _call_twice_and_differentiate(
    model: nn.Module, first: Call, second: Call, monitor: Monitor
) -> None:
    outputs = tensors_of(call_model(model, *first.args, **first.kwargs))
    with suppress(Exception):  # Some models cannot be called twice on one cache.
        call_model(model, *second.args, **second.kwargs)
    # The caller may also go on with an argument that forward has written.
    outputs += [tensor for tensor in tensors_of((first.args, first.kwargs)) if not tensor.is_leaf]
    if not outputs:
        monitor.log.skip(_NO_OUTPUT)
    outputs = [output for output in outputs if output.requires_grad]
    try:
        call_model(torch.autograd.backward, outputs, [torch.ones_like(o) for o in outputs])
    except RuntimeError:
        if not monitor.log.hazards:  # Otherwise they are the likely reason.
            raise
