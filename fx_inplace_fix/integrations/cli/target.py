"""Builds the model that a command names, and its example inputs."""

from __future__ import annotations

import ast
import difflib
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import nn

from ...capture.models import as_module, forward_of
from ...capture.symbolic.signature import Call
from ...compat.signatures import signature_of
from ...errors import UsageError
from ...examine.trial import examples_of
from ...wrappers.module import original_of
from .importing import explained, import_target
from .inputs import parse_input

_ARGUMENT_HINT = " Pass its arguments with `--arg NAME=VALUE`."


@dataclass(frozen=True)
class Loaded:
    """A target that is ready to be examined."""

    model: nn.Module
    examples: Call | None
    file: str | None
    """The file that builds the model."""


@dataclass(frozen=True)
class Target:
    """A model as the command line gives it. Each process that loads it gets the same weights."""

    target: str
    arguments: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    evaluate: bool = False
    device: str | None = None

    def load(self) -> Loaded:
        where, _, name = self.target.rpartition(":")
        if not (where and name):
            raise UsageError(
                f"`{self.target}` names no model. Write `file.py:Name` or `package.module:name`."
            )
        device = _usable_device(self.device or "cpu")
        _seed()
        with _own_argv(where):
            module = import_target(where)
            model = as_module(original_of(self._build(module, name, where)))
        if self.device:
            with explained(f"Moving the model to `{device}`"):
                model.to(device)
        if self.evaluate:
            model.eval()
        return Loaded(model, self._examples(model, device), getattr(module, "__file__", None))

    def _build(self, module: object, name: str, where: str) -> object:
        found = _attribute(module, name, where)
        args, named = _by_name(self.arguments, "--arg")
        call = Call(tuple(map(_literal, args)), {k: _literal(v) for k, v in named.items()})
        owner_name, _, method = name.rpartition(".")
        owner = _attribute(module, owner_name, where) if owner_name else None
        if inspect.isclass(owner) and inspect.isfunction(
            inspect.getattr_static(owner, method, None)
        ):
            return getattr(_called(owner, owner_name, call), method)  # Such as `Net.encode`.
        if callable(found) and not isinstance(found, nn.Module):
            if inspect.isclass(found) or _takes(found, call):
                return _called(found, name, call)
            if _builds_a_model(found, call):
                raise UsageError(f"`{name}` builds a model, and lacks arguments.{_ARGUMENT_HINT}")
        if self.arguments:
            raise UsageError(f"`{name}` does not take these `--arg` values. Check or drop them.")
        return found

    def _examples(self, model: nn.Module, device: torch.device) -> Call | None:
        if not self.inputs:
            return None
        args, named = _by_name(self.inputs, "--input")
        numbers = _number_parameters(forward_of(model))
        _seed()
        return examples_of(
            model,
            tuple(parse_input(text, device, at in numbers) for at, text in enumerate(args)),
            {name: parse_input(text, device, name in numbers) for name, text in named.items()},
        )


def _seed() -> None:
    torch.manual_seed(0)
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)


def _usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # Each missing backend fails with an error of its own kind.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(
            f"`--device {name}` cannot be used: {reason}. Name a device of this machine, such as "
            "`cpu` or `cuda:0`."
        ) from None


@contextmanager
def _own_argv(script: str) -> Iterator[None]:
    """A file that parses its arguments at import gets its defaults, and not our options."""
    ours, sys.argv = sys.argv, [script]
    try:
        yield
    finally:
        sys.argv = ours


def _attribute(owner: object, dotted: str, where: str) -> object:
    for name in dotted.split("."):
        if not hasattr(owner, name):
            close = difflib.get_close_matches(name, dir(owner), n=1)
            hint = f"Did you mean `{close[0]}`?" if close else "Check the name after the colon."
            raise UsageError(f"`{where}` has no `{dotted}`. {hint}")
        owner = getattr(owner, name)
    return owner


def _called(factory: Callable[..., object], name: str, call: Call) -> object:
    with explained(f"Calling `{name}`", _ARGUMENT_HINT):
        return factory(*call.args, **call.kwargs)


def _takes(function: Callable[..., object], call: Call) -> bool:
    """A function that still lacks arguments is the model itself, as a loss is."""
    try:
        signature_of(function).bind(*call.args, **call.kwargs)
    except (TypeError, ValueError):
        return False
    return not isinstance(getattr(function, "__self__", None), nn.Module)


def _builds_a_model(function: Callable[..., object], call: Call) -> bool:
    """Tells a factory that lacks an argument from a model, by a call with small numbers.

    Taken for a model, a factory would show no hazard. One that this call breaks is not taken for
    healthy either, because it breaks on tensors too.
    """
    if isinstance(getattr(function, "__self__", None), nn.Module):
        return False
    with suppress(Exception, SystemExit):
        bound = signature_of(function).bind_partial(*call.args, **call.kwargs)
        bound.apply_defaults()
        for name in bound.signature.parameters:
            bound.arguments.setdefault(name, 2)
        result = function(*bound.args, **bound.kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        return any(callable(part) for part in parts)
    return False


def _number_parameters(forward: Callable[..., object]) -> set[int | str]:
    """The names and positions of the parameters whose annotation or default is a Python number."""
    numbers: set[int | str] = set()
    with suppress(TypeError, ValueError, NameError):
        for position, parameter in enumerate(signature_of(forward).parameters.values()):
            annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
            declared = annotation.removesuffix(" | None") in ("int", "float", "bool")
            if declared or isinstance(parameter.default, int | float):
                numbers |= {position, parameter.name}
    return numbers


def _by_name(options: tuple[str, ...], flag: str) -> tuple[list[str], dict[str, str]]:
    """Parts the `VALUE` options from the `NAME=VALUE` ones."""
    positional, named = [], {}
    for option in options:
        name, equals, value = option.partition("=")
        if not (equals and name.isidentifier()):
            positional.append(option)
        elif name in named:
            raise UsageError(f"`{flag} {name}=...` is given twice. Drop one.")
        else:
            named[name] = value
    return positional, named


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
