"""Plans the repairs again, with only those that source edits can make, and collects the edits."""

from __future__ import annotations

import ast
import difflib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from ...analysis.planner import Finding, plan_repairs
from ...ir.hazard import Hazard
from ...ir.plan import Repair
from ...ir.site import Owner, Place, owner_of, shown_path
from ...pipeline import Analysis
from .edits import edits_for
from .lines import Lines
from .source import CannotPatch, Edit, Source, lines_of


@dataclass(frozen=True)
class Change:
    path: Path
    encoding: str
    before: bytes
    after: bytes

    @property
    def is_installed(self) -> bool:
        return owner_of(str(self.path.resolve())) is not Owner.USER

    def diff(self) -> str:
        name = shown_path(str(self.path)).removeprefix("/")
        end = "\t" if " " in name else ""  # `patch` ends a name at a space, unless a tab follows.
        before, after = (lines_of(data.decode(self.encoding)) for data in (self.before, self.after))
        lines = difflib.unified_diff(before, after, f"a/{name}{end}", f"b/{name}{end}")
        unended = "\n\\ No newline at end of file\n"
        return "".join(line if line.endswith(("\n", "\r")) else line + unended for line in lines)


@dataclass(frozen=True)
class Patch:
    changes: list[Change] = field(default_factory=list)
    left: dict[Place | None, str] = field(default_factory=dict)
    """The writes that no edit mends, each with the reason."""

    def notes(self) -> str:
        """`git apply` and `patch` skip these lines."""
        notes = [f"Not patched: {place or 'the model'}: {why}." for place, why in self.left.items()]
        notes += [
            f"{change.path} belongs to an installed package. Use make_autograd_safe(model) instead."
            for change in self.changes
            if change.is_installed
        ]
        return "".join(f"# {' '.join(note.splitlines())}\n" for note in notes)

    def __str__(self) -> str:
        return self.notes() + "".join(change.diff() for change in self.changes)

    def __bytes__(self) -> bytes:
        """Each file's diff in that file's own encoding, so that it applies."""
        diffs = (change.diff().encode(change.encoding, "replace") for change in self.changes)
        return self.notes().encode() + b"".join(diffs)


def make_patch(
    analyses: Sequence[Analysis], hazards: Sequence[Hazard], built_in: str | None
) -> Patch:
    patch = Patch()
    edits: dict[Source, list[Edit]] = defaultdict(list)
    understood: set[object] = set()
    lines = Lines(analyses, built_in)
    for analysis in analyses:
        found, left = _replan(analysis, lines)
        for edit in found:
            edits[edit.source].append(edit)
        patch.left.update({finding.writer.write_place: reason for finding, reason in left.items()})
        understood.update(_line(finding.writer.write_place) for finding in analysis.hazards)
    for hazard in hazards:
        if _line(hazard.written_at) not in understood:
            patch.left[hazard.written_at] = _why_unknown(hazard, analyses)
    for source, found in edits.items():
        try:
            after = source.edited(found).encode(source.encoding)
            ast.parse(after)
        except (CannotPatch, SyntaxError) as error:
            patch.left[Place(str(source.path), 1)] = (
                f"the edits of this file do not combine ({error})"
            )
        else:
            patch.changes.append(Change(source.path, source.encoding, source.data, after))
    return patch


def _replan(analysis: Analysis, lines: Lines) -> tuple[list[Edit], dict[Finding, str]]:
    reasons: dict[Repair, str] = {}
    edits_of = cache(partial(edits_for, lines))

    def is_editable(repair: Repair) -> bool:
        try:
            edits_of(repair)
        except CannotPatch as reason:
            reasons[repair] = str(reason)
        return repair not in reasons

    plan = plan_repairs(analysis.flow, analysis.findings, is_editable)
    first_choice = {f: repair for repair, found in analysis.plan.repairs.items() for f in found}
    left = {
        finding: reasons.get(first_choice.get(finding), "no edit is provably right")  # type: ignore[arg-type]
        for finding in plan.unrepaired
    }
    return [edit for repair in plan.repairs for edit in edits_of(repair)], left


def _line(place: Place | None) -> object:
    return place and (place.file, place.line)


def _why_unknown(hazard: Hazard, analyses: Sequence[Analysis]) -> str:
    if hazard.written_at and not Path(hazard.written_at.file).is_file():
        return "there is no source file to patch"
    stopped = next((a.trace.obstacle for a in analyses if not a.trace.complete), None)
    if stopped is not None:
        return f"the forward could not be followed this far, because {stopped}"
    return f"the fix is a choice for you to make. {hazard.advice.removesuffix('.')}"
