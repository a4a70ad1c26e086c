"""What torch's own ops and layers may return, as far as their names and arguments tell."""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from enum import Enum, auto
from functools import cache

from torch import nn

from ....compat.signatures import signature_of
from ....effects import table
from .trees import called_name

_FIRST_SLOTS = frozenset({"0", "self", "input"})
_CONTAINERS = frozenset({"Sequential", "ModuleList", "ModuleDict"})


class Returns(Enum):
    """Which arguments a result may share memory with."""

    FRESH = auto()
    FIRST = auto()
    ANY = auto()


def returned_by_op(call: ast.Call) -> Returns | None:
    """For a tensor method or a function of torch. None if no op has this name."""
    name = called_name(call)
    return Returns.FIRST if writes_in_place(call) else _ops().get(name)


def writes_in_place(call: ast.Call) -> bool:
    """Whether this call of a tensor method or a function of torch may write its first operand."""
    name = called_name(call)
    if name.endswith("_"):
        return not name.endswith("__")
    return inplace_flag(call, getattr(nn.functional, name, None)) is not None


def may_pass_on(constructor: ast.Call) -> bool | None:
    """Whether the stock layer that this call makes may return its input. None for other calls."""
    name = called_name(constructor)
    kind = getattr(nn, name, None)
    if name in _CONTAINERS or not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        return None
    effects = table.row(f"nn.{name}")
    return bool(inplace_flag(constructor, kind) or (effects and effects.aliases))


def inplace_flag(call: ast.Call, callee: object) -> ast.expr | None:
    """The expression that `call` gives for `inplace`, unless it is plainly false."""
    is_layer = inspect.isclass(callee) and issubclass(callee, nn.Module)
    is_known = is_layer or inspect.isfunction(callee)  # Built-in ones have no signature.
    names = signature_of(callee).parameters if is_known else {}  # type: ignore[arg-type]
    given = dict(zip(names, call.args)) | {k.arg: k.value for k in call.keywords if k.arg}
    flag = given.get("inplace")
    return None if isinstance(flag, ast.Constant) and not flag.value else flag


@cache
def _ops() -> dict[str, Returns]:
    """Each op of the table by its bare name. Rows that share a name add up."""
    slots: dict[str, set[str]] = defaultdict(set)
    for key in table.keys_with("returns"):
        effects = table.row(key)
        if effects and not key.startswith("nn.") and "inplace" not in key.split():
            name = key.split()[0].partition(".")[2]
            slots[name].update(slot for _, slot, _ in effects.aliases)
    kinds = {name: Returns.ANY if found else Returns.FRESH for name, found in slots.items()}
    kinds |= {name: Returns.FIRST for name, s in slots.items() if s and s <= _FIRST_SLOTS}
    # With several operands, `einsum` always computes. The others lend a tensor's memory.
    return (
        kinds
        | dict.fromkeys(["numpy", "from_numpy", "asarray", "Variable"], Returns.FIRST)
        | {"einsum": Returns.FRESH}
    )
