"""Replaces source files, all or none."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...errors import UsageError
from .patch import Change


def write_changes(changes: Sequence[Change]) -> None:
    for change in changes:
        if change.is_installed:
            raise UsageError(
                f"{change.path} belongs to an installed package, and is never edited. "
                "Use `make_autograd_safe(model)` instead."
            )
        if change.path.read_bytes() != change.before:
            raise UsageError(f"{change.path} has changed since it was read. Run the command again.")
    done: list[Change] = []
    try:
        for change in changes:
            _replace(change.path, change.after)
            done.append(change)
    except BaseException:
        for change in done:
            _replace(change.path, change.before)
        raise


def _replace(path: Path, data: bytes) -> None:
    path = path.resolve()  # A link stays a link.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        staged = Path(folder, path.name)
        staged.write_bytes(data)
        shutil.copymode(path, staged)
        os.replace(staged, path)
