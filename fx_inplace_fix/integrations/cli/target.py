"""Loads the model that a command names, and makes its example inputs."""

from __future__ import annotations

import ast
import difflib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.models import as_module
from ...errors import UsageError
from ...ir.site import Owner, owner_of, shown_path


@dataclass(frozen=True)
class Target:
    target: str
    arguments: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    evaluate: bool = False

    def load(self) -> tuple[nn.Module, str | None]:
        """The model, and the file that builds it."""
        where, _, name = self.target.rpartition(":")
        if not (where and name):
            raise UsageError(
                f"`{self.target}` names no model. Write `file.py:Name` or `package.module:name`."
            )
        torch.manual_seed(0)
        module = _import(where)
        found = _attribute(module, name, where)
        args, kwargs = _by_name(self.arguments, _literal)
        if inspect.isclass(found) or (
            inspect.isfunction(found) and _is_factory(found, args, kwargs)
        ):
            with _explained(f"Calling `{name}`", " Pass its arguments with `--arg NAME=VALUE`."):
                found = found(*args, **kwargs)
        elif self.arguments:
            raise UsageError(f"`{name}` does not take these `--arg` values. Check or drop them.")
        model = as_module(found)
        return model.eval() if self.evaluate else model, getattr(module, "__file__", None)

    def examples(self) -> tuple[Any, Any]:
        torch.manual_seed(0)
        return _by_name(self.inputs, _tensor) if self.inputs else (None, None)


def _import(where: str) -> ModuleType:
    if not (where.endswith(".py") or os.sep in where):
        sys.path.insert(0, os.getcwd())
        with _explained(f"Importing `{where}`"):
            return importlib.import_module(where)
    path = Path(where).absolute()
    if not path.is_file():
        raise UsageError(f"There is no file `{where}`. Check the path.")
    # A file inside a package is imported as a part of it, so that relative imports work.
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    sys.path[:0] = [str(root), os.getcwd()]
    with _explained(f"Importing `{where}`"):
        if root != path.parent:
            return importlib.import_module(name.removesuffix(".__init__"))
        name = f"{name}_target" if name in sys.modules else name  # A `types.py` is the user's own.
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        module = importlib.util.module_from_spec(importlib.util.spec_from_loader(name, loader))  # type: ignore[arg-type]
        sys.modules[name] = module
        loader.exec_module(module)
        return module


def _attribute(owner: Any, dotted: str, where: str) -> Any:
    for name in dotted.split("."):
        if not hasattr(owner, name):
            close = difflib.get_close_matches(name, dir(owner), n=1)
            hint = f"Did you mean `{close[0]}`?" if close else "Check the name after the colon."
            raise UsageError(f"`{where}` has no `{dotted}`. {hint}")
        owner = getattr(owner, name)
    return owner


def _is_factory(function: Any, args: Any, kwargs: Any) -> bool:
    """A function that still lacks arguments is the model itself, as a loss is."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


@contextmanager
def _explained(doing: str, hint_for_type_error: str = "") -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if owner_of(frame.filename) is Owner.USER]
        at = f" at {shown_path(own[-1].filename)}:{own[-1].lineno}" if own else ""
        hint = hint_for_type_error if isinstance(error, TypeError) else ""
        if isinstance(error, SystemExit):
            hint = ' Keep code that runs a script under `if __name__ == "__main__":`.'
        raise UsageError(f"{doing} failed{at}: {type(error).__name__}: {error}.{hint}") from None


def _by_name(options: tuple[str, ...], parse: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parts = [(option, *option.partition("=")) for option in options]
    named = {
        name: parse(value) for _, name, equals, value in parts if equals and name.isidentifier()
    }
    return tuple(parse(option) for option, name, *_ in parts if name not in named), named


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _tensor(text: str) -> Tensor:
    sizes, *traits = text.split(":")
    names = [trait for trait in traits if trait != "grad"] or ["float32"]
    dtype = getattr(torch, names[0].removeprefix("torch."), None)
    sizes = sizes.strip("()[] ")
    if (
        not re.fullmatch(r"(\d+( *[x,] *\d+)*,?)?", sizes)
        or len(names) > 1
        or not isinstance(dtype, torch.dtype)
    ):
        raise UsageError(
            f"`--input {text}` is not understood. Write a shape, and if need be a dtype and "
            "`grad`: `2x3x224x224`, `2x16:int64` or `4x8:float64:grad`."
        )
    shape = [int(size) for size in re.findall(r"\d+", sizes)]
    is_real = dtype.is_floating_point or dtype.is_complex
    try:
        # Zeros and ones are valid as indices, labels and masks.
        tensor = torch.randn(shape, dtype=dtype) if is_real else torch.randint(2, shape).to(dtype)
        return tensor.requires_grad_("grad" in traits)
    except RuntimeError as error:
        raise UsageError(f"`--input {text}` cannot be made: {error}") from None
