"""Turns findings into hazards: the names, causes and lines that users see."""

from __future__ import annotations

from dataclasses import replace

from ..ir.causes import REFUSED, Cause, Kind
from ..ir.hazard import Hazard, Layer
from ..ir.plan import Conflict, Finding, Findings, Refusal, Save
from ..ir.trace import Alias, OpRecord, Origin, Value


def describe(findings: Findings) -> dict[Finding, Hazard]:
    """The findings as users see them, in the order of their writes."""
    hazards: dict[Finding, Hazard] = {
        refusal: _describe_refusal(refusal) for refusal in _first_refusals(findings.refusals)
    }
    # A write to a parameter has no single meaning, so neither has its conflict with a saver.
    undecided = {r.writer for r in findings.refusals if r.cause is Cause.PARAMETER}
    for conflict in findings.conflicts:
        if conflict.writer not in undecided:
            hazards[conflict] = _describe_conflict(conflict)
    return {
        finding: replace(
            hazards[finding], possible=finding in findings.possible, layer=_layer_of(finding.writer)
        )
        for finding in sorted(hazards, key=lambda finding: finding.writer.index)
    }


def name_of_saved(save: Save) -> str:
    """The name of the tensor that owns the saved memory, such as `output of features.3`."""
    owner = _owner(save.value)
    if save.is_result and owner.origin is Origin.LOCAL and save.op.is_layer:
        return f"output of {save.op.site.module}"
    return owner.name


def _first_refusals(refusals: list[Refusal]) -> list[Refusal]:
    """One for each tensor that cannot be written, and no more than one for a write and a cause."""
    by_tensor: dict[tuple[OpRecord | Value, Cause], Refusal] = {}
    for refusal in refusals:
        is_own = refusal.writer.hooked or refusal.cause is Cause.OUT_ARGUMENT
        culprit = refusal.writer if is_own else refusal.blocker
        by_tensor.setdefault((culprit, refusal.cause), refusal)
    by_write: dict[tuple[OpRecord, Cause], Refusal] = {}
    for refusal in by_tensor.values():
        by_write.setdefault((refusal.writer, refusal.cause), refusal)
    return list(by_write.values())


def _describe_refusal(refusal: Refusal) -> Hazard:
    writer, cause = refusal.writer, refusal.cause
    return Hazard(REFUSED[cause], cause, refusal.blocker.name, writer.name, writer.write_place)


def _describe_conflict(conflict: Conflict) -> Hazard:
    saver, writer, target = conflict.save.op, conflict.writer, conflict.target
    if target in writer.statistics:
        kind, cause = Kind.UNSEEN_WRITE, Cause.RUNNING_STATISTICS
    elif target.hidden:
        kind, cause = Kind.UNSEEN_WRITE, Cause.DATA_WRITE
    elif conflict.next_call:
        kind, cause = Kind.NEXT_CALL, Cause.STATE_UPDATE
    elif _owner(target).identity.origin is Origin.STATE:
        kind, cause = Kind.OVERWRITTEN, Cause.STATE_UPDATE
    else:
        kind, cause = Kind.OVERWRITTEN, Cause.INPLACE_OP
    name = name_of_saved(conflict.save)
    return Hazard(kind, cause, name, writer.name, writer.write_place, saver.name, saver.place)


def _owner(value: Value) -> Value:
    """The value that `value` is a view of, as far back as the last write."""
    while value.sources and value.op is not None and value.alias is not Alias.SAME:
        value = value.sources[0]
    return value


def _layer_of(writer: OpRecord) -> Layer | None:
    """The writer as a layer, if its line is only the call of a container."""
    has_no_line = writer.passage is not None or writer.place is None
    return Layer(writer.site.module) if writer.is_layer and has_no_line else None
