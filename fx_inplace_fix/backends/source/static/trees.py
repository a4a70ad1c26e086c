"""Small questions about syntax trees."""

from __future__ import annotations

import ast

from ..source import Source
from .project import Function

Scope = Function | ast.Lambda | ast.Module


def called_name(node: ast.AST | None) -> str:
    """`f` for `f(x)` and for `a.f(x)`. Empty for any other node."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", "") or getattr(function, "id", "")


def scope_of(source: Source, node: ast.AST) -> Scope:
    """The function that `node` runs in, or else the module."""
    return next((s for s in source.ancestors(node) if isinstance(s, Scope)), source.tree)


def class_of(source: Source, node: ast.AST) -> ast.ClassDef | None:
    return next((c for c in source.ancestors(node) if isinstance(c, ast.ClassDef)), None)


def is_self(node: ast.AST) -> bool:
    """Whether `node` is `self`, `cls` or `super()`."""
    return getattr(node, "id", "") in ("self", "cls") or called_name(node) == "super"


def root_of(node: ast.AST) -> ast.AST:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node


def names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def arms_of(value: ast.expr) -> list[ast.expr]:
    """The values that `a if flag else b`, or `a or b`, chooses among."""
    if isinstance(value, ast.IfExp):
        return arms_of(value.body) + arms_of(value.orelse)
    if isinstance(value, ast.BoolOp):
        return [arm for operand in value.values for arm in arms_of(operand)]
    return [value]


def defaults_of(function: Function | ast.Lambda) -> dict[str, ast.expr | None]:
    """Each parameter in order, with its default. A method's `self` is left out."""
    spec = function.args
    positional = [*spec.posonlyargs, *spec.args]
    defaults = [None] * (len(positional) - len(spec.defaults)) + [*spec.defaults]
    pairs = [*zip(positional, defaults), (spec.vararg, None)]
    pairs += [*zip(spec.kwonlyargs, spec.kw_defaults), (spec.kwarg, None)]
    return {p.arg: default for p, default in pairs if p and p.arg not in ("self", "cls")}


def arguments_for(
    function: Function | ast.Lambda, parameter: str, call: ast.Call, skip: int = 0
) -> list[ast.expr]:
    """The expressions of `call` that may reach `parameter`, after the first `skip` arguments."""
    names, spec = list(defaults_of(function)), function.args
    args, position = call.args[skip:], names.index(parameter)
    found = [k.value for k in call.keywords if k.arg in (parameter, None)]
    if spec.kwarg and spec.kwarg.arg == parameter:
        return [k.value for k in call.keywords if k.arg not in names]
    if spec.vararg and spec.vararg.arg == parameter:
        return args[position:] + [a for a in args[:position] if isinstance(a, ast.Starred)]
    if any(p.arg == parameter for p in spec.kwonlyargs):
        return found
    starred = next((i for i, a in enumerate(args) if isinstance(a, ast.Starred)), len(args))
    return found + (args[position : position + 1] if position < starred else args[starred:])


def assigned_to(source: Source, target: ast.AST) -> ast.expr | None:
    """The value that a plain assignment gives `target`, also in `a, b = 1, 2`."""
    parent = source.parents[target]
    if isinstance(parent, ast.Assign | ast.AnnAssign) and parent.value is not target:
        return parent.value
    if isinstance(parent, ast.Tuple) and (whole := assigned_to(source, parent)):
        items = getattr(whole, "elts", ())
        return items[parent.elts.index(target)] if len(items) == len(parent.elts) else whole  # type: ignore[arg-type]
    return None
