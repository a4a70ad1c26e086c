"""Finds torch's private names. One that has gone fails where it is used, and not at import."""

from __future__ import annotations

import pkgutil
from typing import Any, NoReturn

import torch

looked_up: list[str] = []
"""Every name that has been asked for, so that a test can take each away in turn."""


class Missing:
    """Stands for a private name that this release of torch does not have."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(
            f"This part of fx_inplace_fix needs `{self.path}`, which torch {torch.__version__} "
            "does not have. Upgrade fx_inplace_fix, or install a torch that docs/limits.md lists."
        )

    def __getattr__(self, name: str) -> Missing:
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(self.path)


def find(name: str) -> Any:
    """`torch.<name>`, or else a `Missing`."""
    looked_up.append(path := f"torch.{name}")
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        return Missing(path)


def exists(*found: object) -> bool:
    return not any(isinstance(each, Missing) for each in found)
