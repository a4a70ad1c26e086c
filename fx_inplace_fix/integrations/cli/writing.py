"""The last stage of `--write`, for `fix` and `run` alike: every check, and then every file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from ...backends.source.files import check_writable, write_changes
from ...backends.source.patch import Patch
from ...errors import UsageError
from ...ir.site import shown_path
from .output import Status, tell


def write_if_sound(patch: Patch, fault_of: Callable[[Mapping[str, bytes]], str | None]) -> Status:
    """Writes `patch` if it mends every hazard, and `fault_of` finds nothing wrong with it.

    `fault_of` gets the new text of each file, by its real path.
    """
    if patch.left or not patch.changes or any(change.is_installed for change in patch.changes):
        if patch.unsafe and not patch.with_unsafe().left:
            tell(
                "Nothing was written, because a fix is unsafe: it may change what is learned. "
                "Read it above, and add `--unsafe-fixes` to write it."
            )
        else:
            tell("Nothing was written: see the notes at the top of the patch.")
        return Status.HAZARDS
    try:
        for change in patch.changes:
            check_writable(change)
        patched = {os.path.realpath(change.path): change.after for change in patch.changes}
        if fault := fault_of(patched):
            tell(f"Nothing was written, because a patched copy fails: {fault}")
            return Status.HAZARDS
        write_changes(patch.changes)
    except OSError as error:
        raise UsageError(f"Nothing was written: {error}") from None
    tell(f"Patched {', '.join(shown_path(str(change.path)) for change in patch.changes)}.")
    return Status.CLEAR
