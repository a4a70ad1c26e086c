"""Checks a patched copy of a model, before any file is edited."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from torch import nn

from ...api import analyze
from ...backends.source.patch import Change
from ...compat.patches import Intercepted, Interception
from ...errors import UsageError, VerificationError
from ...examine.verification import verify
from ...ir.site import Owner, owner_of
from .target import Target

_GET_CODE = Interception(SourceFileLoader, "get_code")


def fault_of_patched(target: Target, original: nn.Module, changes: Sequence[Change]) -> str | None:
    """What is wrong with the patched model, or None if it passes every check."""
    inputs, kwargs = target.examples()
    try:
        with _imports_patched(changes):
            patched, _ = target.load()
            hazards = analyze(patched, inputs, kwargs).hazards
            if hazards:
                return f"it still has a hazard at {hazards[0].written_at or hazards[0].tensor}"
            if target.inputs:
                patched.load_state_dict(original.state_dict())
                _verify_each_mode(original, patched, inputs, kwargs)
    except (UsageError, VerificationError) as error:
        return str(error)
    return None


def _verify_each_mode(original: nn.Module, patched: nn.Module, inputs: Any, kwargs: Any) -> None:
    verify(original, patched, inputs, kwargs)
    other = not original.training
    try:
        verify(original.train(other), patched.train(other), inputs, kwargs)
    except UsageError:
        return  # The examples need only fit the mode that they were given for.


@contextmanager
def _imports_patched(changes: Sequence[Change]) -> Iterator[None]:
    """The user's modules are imported afresh in this block, from the patched text."""
    patched = {change.path.resolve(): change.after for change in changes}

    def get_code(proceed: Any, loader: SourceFileLoader, name: str) -> Any:
        text = patched.get(Path(loader.path).resolve())
        return proceed(loader, name) if text is None else loader.source_to_code(text, loader.path)

    own = {name: module for name, module in sys.modules.items() if _is_users(name, module)}
    for name in own:
        del sys.modules[name]
    try:
        with Intercepted({_GET_CODE: get_code}):
            yield
    finally:
        sys.modules.update(own)


def _is_users(name: str, module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    is_source = file.endswith(".py") and Path(file).is_absolute()
    return name != "__main__" and is_source and owner_of(file) is Owner.USER
