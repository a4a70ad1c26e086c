"""Replaces source files, all or none."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...errors import UsageError
from .changes import Change


def write_changes(changes: Sequence[Change]) -> None:
    """Writes every file. If one cannot be written, those before it get their old bytes back."""
    for change in changes:
        check_writable(change)
    done: list[Change] = []
    try:
        for change in changes:
            _replace(change.path, change.after)
            done.append(change)
    except BaseException:
        for change in done:
            _replace(change.path, change.before)
        raise


def check_writable(change: Change) -> None:
    """Raises `UsageError` if the file of `change` is not ours to write."""
    path = change.path
    if change.is_installed:
        raise UsageError(
            f"{path} belongs to an installed package, and is never edited. "
            "Use `make_autograd_safe(model)` instead."
        )
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Make the edits that the patch shows by hand.")
    # Root may write any file, so the mode is asked too: it says what the owner wants.
    if not (os.access(path, os.W_OK) and path.stat().st_mode & stat.S_IWUSR):
        raise UsageError(f"{path} is read-only. Make it writable, and run the command again.")
    if path.read_bytes() != change.before:
        raise UsageError(f"{path} has changed since it was read. Run the command again.")


def _replace(path: Path, data: bytes) -> None:
    """Swaps in a complete new file, so that a full disk cannot leave half of one."""
    old = path.stat()
    if os.access(path.parent, os.W_OK) and old.st_nlink == 1:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            staged = Path(folder, path.name)
            staged.write_bytes(data)
            new = staged.stat()
            if (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid):
                shutil.copymode(path, staged)
                os.replace(staged, path)
                return
    # A new file would have another owner, or lose its hard links.
    path.write_bytes(data)
