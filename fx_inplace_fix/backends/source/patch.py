"""The fixes for a report's hazards, and the changes to files that they add up to."""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ...ir.hazard import Hazard
from ...ir.site import Place
from .changes import Change, ChangedLine, base_of
from .fixes import CannotPatch, Edit, Fix, Outcome, edited
from .source import Sources

if TYPE_CHECKING:
    from ...pipeline import PlannedTrace

__all__ = ["Change", "Fix", "Patch", "make_patch"]


@dataclass(frozen=True)
class Patch:
    """What is to be done about each hazard. It is plain data, and can be pickled.

    `changes` holds the safe fixes. `with_unsafe().changes` holds the unsafe ones too.
    """

    outcomes: tuple[Outcome, ...] = ()
    originals: dict[str, Change] = field(default_factory=dict)
    """Each file that a fix edits, as a change that changes nothing yet."""
    applies_unsafe: bool = False

    @classmethod
    def merged(cls, patches: Iterable[Patch]) -> Patch:
        """One patch for several, such as those of the processes of one run."""
        patches = list(patches)
        outcomes = dict.fromkeys(outcome for patch in patches for outcome in patch.outcomes)
        originals = {file: old for patch in patches for file, old in patch.originals.items()}
        return cls(tuple(outcomes), originals)

    def with_unsafe(self) -> Patch:
        """The same patch, with its unsafe fixes among the changes."""
        return replace(self, applies_unsafe=True)

    @property
    def unsafe(self) -> list[Fix]:
        """The unsafe fixes, whether or not they are among the changes."""
        fixes = dict.fromkeys(outcome.fix for outcome in self.outcomes)
        return [fix for fix in fixes if fix and not fix.is_safe]

    @property
    def changes(self) -> list[Change]:
        """The files to write."""
        return self._combined[0]

    @property
    def left(self) -> dict[Place | None, str]:
        """The writes that `changes` does not mend, each with the reason."""
        return self._combined[1]

    def fix_for(self, hazard: Hazard) -> Fix | None:
        """The edits for this one hazard, safe or not. None if there are none."""
        at_write = [outcome for outcome in self.outcomes if outcome.is_at_write_of(hazard)]
        own = [outcome for outcome in at_write if outcome.is_at_save_of(hazard)] or at_write
        fixes = list(dict.fromkeys(outcome.fix for outcome in own if outcome.fix))
        if not fixes:
            return None
        return Fix(
            " ".join(dict.fromkeys(fix.description for fix in fixes)),
            tuple(dict.fromkeys(edit for fix in fixes for edit in fix.edits)),
            all(fix.is_safe for fix in fixes),
        )

    def changed_lines(self, fix: Fix) -> list[ChangedLine]:
        """The lines that `fix` alone removes and adds. There are none if its edits overlap."""
        try:
            changes = self._changes(fix.edits)
        except CannotPatch:
            return []
        return [line for change in changes for line in change.changed_lines()]

    def notes(self) -> str:
        """Comments on what is left out. `git apply` and `patch` skip these lines."""
        notes = [f"Not patched: {place or 'the model'}: {why}." for place, why in self.left.items()]
        notes += [
            f"No edit: {outcome.written_at or 'the model'}: {outcome.reason}."
            for outcome in self.outcomes
            if not outcome.is_needed
        ]
        notes += [
            f"{change.path} belongs to an installed package. Use make_autograd_safe(model) instead."
            for change in self.changes
            if change.is_installed
        ]
        if (base := base_of(self.changes)) != Path.cwd():
            notes.append(f"Apply this patch in {base}")
        for fix in self.unsafe:
            notes.append(f"Unsafe fix: {fix.description}")
            if not self.applies_unsafe:
                notes += [
                    f"  {Place(line.file, line.number)}: {line.sign}{line.text}"
                    for line in self.changed_lines(fix)
                ]
        return "".join(f"# {' '.join(note.splitlines())}\n" for note in notes)

    def __str__(self) -> str:
        base = base_of(self.changes)
        return self.notes() + "".join(change.diff(base) for change in self.changes)

    def __bytes__(self) -> bytes:
        """Each file's diff in that file's own encoding, so that it applies."""
        base = base_of(self.changes)
        diffs = (change.diff(base).encode(change.encoding, "replace") for change in self.changes)
        return self.notes().encode() + b"".join(diffs)

    @cached_property
    def _combined(self) -> tuple[list[Change], dict[Place | None, str]]:
        left: dict[Place | None, str] = {}
        chosen: dict[Fix, Place | None] = {}
        for outcome in self.outcomes:
            if not outcome.is_needed:
                continue
            if outcome.fix is None:
                left.setdefault(outcome.written_at, outcome.reason)
            elif outcome.fix.is_safe or self.applies_unsafe:
                chosen.setdefault(outcome.fix, outcome.written_at)
            else:
                left.setdefault(outcome.written_at, "its fix is unsafe, and needs --unsafe-fixes")
        try:
            return _parsed(self._changes(edit for fix in chosen for edit in fix.edits)), left
        except CannotPatch:
            pass
        # Some fixes clash. Each is kept if it agrees with those before it.
        edits: list[Edit] = []
        for fix, place in chosen.items():
            try:
                _parsed(self._changes([*edits, *fix.edits]))
            except CannotPatch as reason:
                left[place] = str(reason)
            else:
                edits += fix.edits
        return self._changes(edits), left

    def _changes(self, edits: Iterable[Edit]) -> list[Change]:
        by_file: dict[str, list[Edit]] = defaultdict(list)
        for edit in edits:
            by_file[edit.file].append(edit)
        changes = []
        for file, own in by_file.items():
            old = self.originals[file]
            after = edited(old.before.decode(old.encoding), own).encode(old.encoding)
            changes.append(replace(old, after=after))
        return changes


def _parsed(changes: list[Change]) -> list[Change]:
    """`changes`, once each is known to leave valid Python."""
    for change in changes:
        try:
            with warnings.catch_warnings(action="ignore"):
                ast.parse(change.after)
        except SyntaxError as error:
            raise CannotPatch(f"the edited file would not be Python ({error})") from None
    return changes


def make_patch(
    traces: Sequence[PlannedTrace], hazards: Sequence[Hazard], built_in: str | None
) -> Patch:
    """The fixes for `hazards`. `built_in` is the file that builds the model, if that is known."""
    # A process that only shows or writes a finished patch should not have to import torch.
    from .outcomes import outcomes_for

    sources = Sources()
    outcomes = outcomes_for(hazards, traces, sources, built_in)
    files = {edit.file for outcome in outcomes if outcome.fix for edit in outcome.fix.edits}
    originals = {
        file: Change(Path(file), sources[file].encoding, sources[file].data, sources[file].data)
        for file in files
    }
    return Patch(tuple(outcomes), originals)
