"""Reads the signature of a user's function without evaluating its annotations."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated on demand here, and may name what only a type checker imports.
    _OPTIONS = {"annotation_format": Format.STRING}
else:
    _OPTIONS: dict[str, bool] = {}


def signature_of(function: Callable[..., object], follow_wrapped: bool = True) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_OPTIONS)  # type: ignore[arg-type]
