"""A report for programs: JSON, and GitHub Actions annotations."""

from __future__ import annotations

import json
from typing import Any

from ..ir.hazard import Hazard
from ..ir.site import Place, shown_path
from .contents import Contents
from .text import character_column, headline

SCHEMA_VERSION = 1


def as_json(report: Contents) -> str:
    obstacle = report.obstacle
    document = {
        "schema_version": SCHEMA_VERSION,
        "hazards": [_hazard(hazard) for hazard in report.hazards],
        "tier": report.tier,
        "obstacle": obstacle and {"reason": obstacle.reason, "place": _place(obstacle.place)},
        "complete": report.complete,
    }
    return json.dumps(document, indent=2)


def _hazard(hazard: Hazard) -> dict[str, Any]:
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
        "advice": hazard.advice,
    }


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
    return "\n".join(map(_annotation, report.hazards))


def _annotation(hazard: Hazard) -> str:
    place = hazard.written_at or hazard.saved_at
    place = place and (place.caller or place)  # Only the repository's own files can be annotated.
    properties: dict[str, object] = {}
    if place is not None:
        properties = {"file": shown_path(place.file), "line": place.line, "col": _column(place)}
    properties["title"] = f"fx-inplace-fix ({hazard.kind})"
    lines = [headline(hazard), f"tensor: {hazard.tensor}"]
    lines += [f"saved at {hazard.saved_at}"] if hazard.saved_at else []
    lines += [f"written at {hazard.written_at}"] if hazard.written_at else []
    listed = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in properties.items())
    return f"::error {listed}::{_escaped(chr(10).join([*lines, hazard.advice]))}"


def _escaped(text: str, also: str = "") -> str:
    return text.translate({ord(c): f"%{ord(c):02X}" for c in f"%\r\n{also}"})
