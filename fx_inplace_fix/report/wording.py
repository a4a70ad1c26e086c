"""What a report says about a hazard, in words that every format shares."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from ..backends.source.changes import ChangedLine
from ..ir.causes import SILENT, Cause, Kind
from ..ir.hazard import Hazard, Obstacle
from ..ir.site import Place, path_in_torch
from .contents import Contents

_WHEN = {Kind.NEXT_CALL: " in the next call", Kind.UNSEEN_WRITE: " unnoticed"}


class Role(Enum):
    """What a marked line has to do with its hazard."""

    SAVE = auto()
    WRITE = auto()
    CONTEXT = auto()


class Mark(NamedTuple):
    """A line that a diagnostic shows, and the words that go with it."""

    place: Place
    label: str
    role: Role


class ShownFix(NamedTuple):
    """A hazard's own fix, in the user's variables."""

    description: str
    is_safe: bool
    lines: list[ChangedLine]

    @property
    def label(self) -> str:
        """The word that introduces it."""
        return "fix" if self.is_safe else "unsafe fix"


def headline(hazard: Hazard) -> str:
    """One sentence that says what goes wrong."""
    writer = (hazard.writer or "an unseen writer").replace("__setitem__", "item assignment")
    return hazard.rule.headline.format(
        writer=_quoted(writer),
        saver=_quoted(hazard.saver or "another op"),
        when=_WHEN.get(hazard.kind, ""),
    )


def marks_of(hazard: Hazard) -> list[Mark]:
    """The lines of a hazard, in the order in which they ran."""
    saved, written = hazard.rule.labels
    save = _with_caller(hazard.saved_at, saved, Role.SAVE)
    write = _with_caller(hazard.written_at, written, Role.WRITE)
    if hazard.cause is Cause.INFERENCE_TENSOR:
        return write + save
    marks = []
    if hazard.forward_at and all(mark.place != hazard.forward_at for mark in save):
        marks.append(Mark(hazard.forward_at, "forward pass called here", Role.CONTEXT))
    marks += save + write
    if hazard.layer and hazard.layer.made_at:
        marks.append(Mark(hazard.layer.made_at, f"layer {hazard.layer.path} made here", Role.WRITE))
    labels: dict[Place, list[str]] = {}
    for mark in _with_caller(hazard.backward_at, "needed by backward here", Role.CONTEXT):
        labels[mark.place] = [mark.label]
    if (carried := hazard.carried) and carried.detach_at:
        advice = f"detach `{carried.expression or carried.name}` after this line"
        labels.setdefault(carried.detach_at, []).append(advice)
    return marks + [Mark(place, "; ".join(said), Role.CONTEXT) for place, said in labels.items()]


def notes_of(hazard: Hazard) -> list[tuple[str, str]]:
    """The labelled sentences that follow the lines of a hazard."""
    more = f", and {hazard.count - 1} more" if hazard.count > 1 else ""
    notes = [("tensor", hazard.tensor + more)]
    if hazard.layer:
        notes.append(("layer", f"{hazard.layer.path} writes in place"))
    if hazard.carried:
        notes.append(("note", f"`{hazard.carried.name}` carries the old graph"))
    inside = hazard.written_at.inside if hazard.written_at else None
    if inside and hazard.saver and hazard.kind not in (Kind.OVERWRITTEN, Kind.NEXT_CALL):
        where = f"torch/{path_in_torch(inside.file)}:{inside.line}"
        notes.append(("note", f"the write itself is in {where}"))
    if hazard.kind in SILENT:
        notes.append(("note", "PyTorch raises no error here, and the gradient is wrong"))
    if hazard.possible:
        notes.append(("note", "this depends on the inputs, so give examples to confirm it"))
    return [*notes, ("help", hazard.advice)]


def fix_of(hazard: Hazard, report: Contents) -> ShownFix | None:
    """The edit that mends `hazard`, if one is known to be right."""
    patch = report.source_patch
    fix = patch.fix_for(hazard)
    if fix is None:
        return None
    return ShownFix(fix.description, fix.is_safe, patch.changed_lines(fix))


def summary(report: Contents) -> list[str]:
    """The sentences that close a report: the verdict, what was left out, and the tier."""
    sentences = [_verdict(report), *map(str, report.unexamined), *_tiers(report)]
    if report.hazards and report.complete and not report.has_examples:
        sentences.append(
            "Without example inputs, any input may require grad and any reshape may be a view."
        )
    return sentences


def _verdict(report: Contents) -> str:
    possible = sum(hazard.possible for hazard in report.hazards)
    counts = {"hazard": len(report.hazards) - possible, "possible hazard": possible}
    found = [_counted(number, noun) for noun, number in counts.items() if number]
    if found and report.repaired:
        return f"Repaired {' and '.join(found)} for this run."
    if found:
        return f"Found {' and '.join(found)}."
    if report.complete:
        return "No hazards found."
    return "No verdict: no hazard was seen, but not everything was examined."


def _tiers(report: Contents) -> list[str]:
    modes: dict[Obstacle | None, str] = {}
    for mode, obstacle in report.obstacles.items():
        modes.setdefault(obstacle, mode)
    sentences = []
    for obstacle, mode in modes.items():
        title = f"Tier in {mode} mode" if len(modes) > 1 else "Tier"
        if obstacle is not None:
            sentences.append(f"{title}: guard, because {obstacle}.")
        elif report.kept:
            kept = _counted(report.kept, "harmless in-place op")
            sentences.append(f"{title}: graph, which keeps {kept}.")
        else:
            sentences.append(f"{title}: graph.")
    return sentences


def _with_caller(place: Place | None, label: str, role: Role) -> list[Mark]:
    if place is None:
        return []
    marks = [Mark(place, label, role)]
    if place.caller is not None:
        marks.append(Mark(place.caller, "called from here", role))
    return marks


def _quoted(name: str) -> str:
    """An op's name is quoted as code, and a description such as "a checkpoint" is not."""
    return name if " " in name else f"`{name}`"


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
