"""A report for programs: JSON, and GitHub Actions annotations."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ..ir.hazard import Hazard
from ..ir.site import Place, shown_path
from .contents import Contents
from .text import character_column
from .wording import ShownFix, fix_of, headline, marks_of

SCHEMA_VERSION = 1


def as_json(report: Contents) -> str:
    """The report as one document. New fields may be added within a schema version."""
    obstacle = report.obstacle
    document = {
        "schema_version": SCHEMA_VERSION,
        "hazards": [_hazard(hazard, fix_of(hazard, report)) for hazard in report.hazards],
        "tier": report.tier,
        "obstacle": obstacle and {"reason": obstacle.reason, "place": _place(obstacle.place)},
        "complete": report.complete,
        "unexamined": [
            {"what": part.what, "instead": part.instead, "place": _place(part.place)}
            for part in report.unexamined
        ],
    }
    return json.dumps(document, indent=2)


def _hazard(hazard: Hazard, fix: ShownFix | None) -> dict[str, Any]:
    layer, carried = hazard.layer, hazard.carried
    return {
        "kind": hazard.kind,
        "cause": hazard.cause,
        "message": headline(hazard),
        "tensor": hazard.tensor,
        "count": hazard.count,
        "saver": hazard.saver,
        "saved_at": _place(hazard.saved_at),
        "writer": hazard.writer,
        "written_at": _place(hazard.written_at),
        "possible": hazard.possible,
        "layer": layer and {"path": layer.path, "made_at": _place(layer.made_at)},
        "forward_at": _place(hazard.forward_at),
        "backward_at": _place(hazard.backward_at),
        "carried": carried and {"name": carried.name, "detach_at": _place(carried.detach_at)},
        "advice": hazard.advice,
        "fix": fix and _fix(fix),
    }


def _fix(fix: ShownFix) -> dict[str, Any]:
    lines = [
        {"file": line.file, "line": line.number, "sign": line.sign, "text": line.text}
        for line in fix.lines
    ]
    return {"description": fix.description, "safe": fix.is_safe, "lines": lines}


def _place(place: Place | None) -> dict[str, Any] | None:
    if place is None:
        return None
    return {
        "file": place.file,
        "line": place.line,
        "column": _column(place),
        "function": place.function,
        "caller": _place(place.caller),
        "inside": _place(place.inside),
    }


def _column(place: Place) -> int:
    return character_column(place, place.line, place.column or 0) + 1


def as_github(report: Contents) -> str:
    """One annotation for each hazard, and a warning for each part that was not examined."""
    annotations = [_annotation(hazard) for hazard in report.hazards]
    for part in report.unexamined:
        annotations.append(_command("warning", part.place, "not examined", str(part)))
    return "\n".join(annotations)


def _annotation(hazard: Hazard) -> str:
    lines = [headline(hazard), f"tensor: {hazard.tensor}"]
    lines += [f"{mark.label.replace(' here', '')} at {mark.place}" for mark in marks_of(hazard)]
    made_at = hazard.layer.made_at if hazard.layer else None
    place = hazard.written_at or made_at or hazard.saved_at or hazard.backward_at
    level = "warning" if hazard.possible else "error"
    return _command(level, place, hazard.kind, "\n".join([*lines, hazard.advice]))


def _command(level: str, place: Place | None, title: str, message: str) -> str:
    properties: dict[str, object] = {}
    if place is not None:
        place = place.caller or place  # Only the repository's own files can be annotated.
        properties = {"file": _from_root(place.file), "line": place.line, "col": _column(place)}
    properties["title"] = f"fx-inplace-fix ({title})"
    listed = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in properties.items())
    return f"::{level} {listed}::{_escaped(message)}"


def _from_root(file: str) -> str:
    """GitHub reads a path from the repository's root, whichever folder the job runs in."""
    path = Path(file).resolve()
    roots = [folder for folder in path.parents if (folder / ".git").exists()]
    if workspace := os.environ.get("GITHUB_WORKSPACE"):
        # The workspace decides for a submodule, and where the checkout has no `.git`.
        roots.insert(0, Path(workspace).resolve())
    for root in roots:
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    return shown_path(file)


def _escaped(text: str, also: str = "") -> str:
    return text.translate({ord(c): f"%{ord(c):02X}" for c in f"%\r\n{also}"})
