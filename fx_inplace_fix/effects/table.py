"""The shipped effects of PyTorch's ops and layers. `scripts/measure_effects.py` writes them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from .calls import Op, form_of, key_of, name_of
from .devices import on_any_device
from .facts import RESULT, Effects

TABLE = Path(__file__).with_name("table.json")
_POWERS = "torch.pow", "Tensor.pow", "Tensor.__pow__", "Tensor.pow_", "Tensor.__ipow__"
_COUNT_VARIES = frozenset(
    f"torch.{name}"
    for name in ("gradient", "histogramdd", "split_copy", "split_with_sizes_copy", "unbind_copy")
)


@cache
def _rows() -> dict[str, dict[str, Any]]:
    return json.loads(TABLE.read_text(encoding="utf-8"))


def keys_with(fact: str) -> list[str]:
    return [key for key, facts in _rows().items() if fact in facts]


@cache
def row(key: str) -> Effects | None:
    facts = _rows().get(key)
    if facts is None:
        return None
    return Effects(**{name: frozenset(_tuples(items)) for name, items in facts.items()})


@cache
def _corrected(key: str) -> Effects | None:
    """The measured row, with what no sample on the CPU can show."""
    effects = row(key)
    if effects and key == "torch.where (1 tensors)":  # It gives indices for each dimension.
        return replace(effects, returns=frozenset("*"))
    return effects and on_any_device(key.partition(" ")[0], effects)


def count_varies(callee: Op) -> bool:
    """Whether a call gives as many new tensors as a size or an option says, whatever its row."""
    return not isinstance(callee, nn.Module) and name_of(callee) in _COUNT_VARIES


def look_up(callee: Op, slots: Mapping[str, Any], operands: frozenset[str]) -> Effects | None:
    """The effects of a call with tensors in the slots `operands`, or None if it is unknown."""
    key = key_of(callee, slots)
    effects = _corrected(key) or _corrected(key + form_of(slots))
    if effects and "0" in effects.writes and "0" not in slots:  # It writes a keyword argument.
        return None
    if effects and key in _POWERS and operands <= {"0", "self", "input"}:
        # Only a tensor as the exponent makes a power save its result.
        return replace(effects, saves=frozenset(s for s in effects.saves if s[0] != RESULT))
    return effects and _widened(effects, operands - effects.operands)


@cache
def _widened(effects: Effects, unsampled: frozenset[str]) -> Effects | None:
    """Assumes the worst of operands that no sample had."""
    if not unsampled:
        return effects
    if effects.writes and not effects.writes <= {"0", "self", "input"}:
        return None
    operands = effects.operands | unsampled
    saved = {slot for slot, _ in effects.saves}
    # An op that saves nothing, such as `add` or `cat`, is linear in any operand.
    saves = {(slot, need) for slot in unsampled for need in operands} if saved else set()
    views = {(result, kind) for result, _, kind in effects.aliases if not effects.writes}
    return replace(
        effects,
        gradients=effects.gradients | {(RESULT, slot) for slot in unsampled},
        saves=effects.saves | saves | {(slot, need) for slot in saved for need in unsampled},
        aliases=effects.aliases | {(r, slot, kind) for r, kind in views for slot in unsampled},
    )


def dumps(table: Mapping[str, Effects]) -> str:
    """`table` as JSON, one row a line so that changes read well in a diff."""
    lines = []
    for key, effects in sorted(table.items()):
        facts = {name: sorted(items, key=str) for name, items in asdict(effects).items() if items}
        lines.append(f"{json.dumps(key)}:{json.dumps(facts, separators=(',', ':'))}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
