"""The arguments of a forward: their names, their kinds, and calls to trace without examples."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from ...compat.signatures import signature_of
from ...effects.calls import Args
from .preconditions import layout_of

CONSTANTS = frozenset(
    {type(None), bool, int, float, complex, str, type(...)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a forward."""

    args: Args
    kwargs: Mapping[str, Any]


class Signature:
    """Maps the arguments of a call to the graph's placeholders."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        # A decorator may treat positional and keyword arguments differently, so it is not skipped.
        self.signature = _signature_of(forward, follow_wrapped=False)
        self.declared = _signature_of(forward, follow_wrapped=True)
        parameters = self.signature.parameters.values()
        self.names = tuple(self.signature.parameters)
        self.defaults = tuple(p.default for p in parameters)
        simple = all(p.kind <= Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        required = self.defaults.count(Parameter.empty)
        self.positional_counts = range(required, len(self.names) + 1) if simple else range(0)

    def bind(self, args: Args, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """One value for each placeholder of the graph. Raises TypeError as the call would."""
        if not kwargs and len(args) in self.positional_counts:
            return dict(zip(self.names, args + self.defaults[len(args) :]))
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = self.signature.parameters[name].kind
            if kind is Parameter.VAR_POSITIONAL:
                values.update((f"{name}_{i}", item) for i, item in enumerate(value))
            elif kind is Parameter.VAR_KEYWORD:
                values.update(value)
            else:
                values[name] = value
        return values

    def likely_calls(self) -> list[Call]:
        """A tensor for each required argument; then also for each that defaults to None."""
        parameters = self.declared.parameters.values()
        required = [p for p in parameters if p.default is p.empty]
        count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in required)
        count = count or sum(p.kind is p.VAR_POSITIONAL for p in required)
        args = tuple(torch.empty(0) for _ in range(count))
        kwargs = {p.name: torch.empty(0) for p in required if p.kind is p.KEYWORD_ONLY}
        optional = {
            p.name: torch.empty(0)
            for p in parameters
            if p.default is None and p.kind is not p.POSITIONAL_ONLY and _may_be_tensor(p)
        }
        return [Call(args, kwargs), *([Call(args, kwargs | optional)] if optional else [])]


def _may_be_tensor(parameter: Parameter) -> bool:
    return parameter.annotation is parameter.empty or "Tensor" in str(parameter.annotation)


def _signature_of(forward: Callable[..., Any], follow_wrapped: bool) -> inspect.Signature:
    try:
        return signature_of(forward, follow_wrapped)
    except ValueError:  # Builtins such as `torch.relu` have none.
        return inspect.signature(lambda *args, **kwargs: None)


def is_plain_sequence(value: Any) -> bool:
    """Whether it is a list or a tuple that holds nothing but its items."""
    return type(value) in (list, tuple) or (
        isinstance(value, (list, tuple)) and not getattr(value, "__dict__", None)
    )


def input_signature(value: Any, shape_specialized: bool, tensors: list[Tensor]) -> Any:
    """All that a trace may depend on in `value`. Appends each distinct tensor to `tensors`."""
    kind = type(value)
    if isinstance(value, Tensor):
        for position, earlier in enumerate(tensors):
            if earlier is value:
                return "same as", position
        tensors.append(value)
        if value.layout is not torch.strided or value.is_nested:
            return "unusual tensor"
        if torch.compiler.is_compiling():  # Inputs are fake tensors there.
            kind = Tensor
        return (kind, value.is_leaf, *layout_of(value)) if shape_specialized else kind
    if kind in CONSTANTS:
        return kind, value
    if is_plain_sequence(value):
        return kind, [input_signature(item, shape_specialized, tensors) for item in value]
    if kind is dict:
        return kind, [
            (key, input_signature(item, shape_specialized, tensors)) for key, item in value.items()
        ]
    return "object", id(value)
