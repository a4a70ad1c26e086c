"""Decides when a guarded call needs the mender, whose look at every op slows small models down."""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from ..capture.models import forward_of
from ..capture.state import names_in
from ..capture.symbolic.preconditions import Preconditions
from ..compat import torch_private as private
from ..effects.calls import tensors_in
from ..effects.tensors import refusal
from ..effects.writes import SPLITS
from ..ir.site import is_model_code

_SUSPECT_WORDS = frozenset({"out", "requires_grad", "requires_grad_", "resize_", "resize_as_"})


class Vigilance:
    """The mender runs in the first call of each situation, and for good once it has been needed.

    A branch that is first taken later is covered by a look at the source. Backward hooks and
    custom Functions need neither: the guard switches the mender on when they pass a tensor through.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.always = False
        self.structure: Preconditions | None = None
        self.seen: set[Any] = set()

    def is_needed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.always or any(map(refusal, tensors_in((args, kwargs)))):
            return True
        if self.structure is None or not self.structure.hold():
            self.structure, self.seen = _structure_of(self.model), set()
            self.always = any(map(_looks_refusable, _functions_of(self.model)))
        situation = *map(type, args), *((key, type(value)) for key, value in kwargs.items())
        is_new = situation not in self.seen
        self.seen.add(situation)
        return is_new or self.always


def _structure_of(model: nn.Module) -> Preconditions:
    structure = Preconditions()
    for module in model.modules():
        state = vars(module)
        for name in state.keys() & {"training", "inplace"}:
            structure.identical.add(state.get, name)
        for name in private.FORWARD_HOOKS:
            structure.equal.add(len, state[name])
        if state[private.CHILDREN]:
            structure.equal.add(list, state[private.CHILDREN].values())
    return structure


def _functions_of(model: nn.Module) -> Iterator[types.FunctionType]:
    """Each forward, and the methods and functions of its own package that it names."""
    classes = {type(module) for module in model.modules()}
    pending = [(cls, inspect.getattr_static(cls, "forward")) for cls in classes]
    pending.append((type(model), forward_of(model)))
    seen = set()
    while pending:
        cls, function = pending.pop()
        if isinstance(function, types.MethodType | staticmethod):
            function = function.__func__
        if isinstance(function, types.FunctionType):
            function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        if is_model_code(function.__code__.co_filename):
            yield function
            for name in names_in(function.__code__):
                found = inspect.getattr_static(cls, name, None), function.__globals__.get(name)
                pending += [
                    (cls, f) for f in found if isinstance(f, types.FunctionType | staticmethod)
                ]


@cache
def _looks_refusable(function: types.FunctionType) -> bool:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return True
    pieces: set[str] = set()
    written: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.For):
            pieces |= _variables(node.target)
        elif isinstance(node, ast.Assign) and SPLITS & set(map(_called, ast.walk(node.value))):
            pieces |= _variables(node)
        elif isinstance(node, ast.AugAssign):
            written.add(_root(node.target))
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            if getattr(node, "attr", "") in _SUSPECT_WORDS:
                return True
            written.update([_root(node)] if isinstance(node, ast.Subscript) else [])
        elif isinstance(node, ast.Call):
            words = {_called(node), *(k.arg for k in node.keywords if not _is_false(k.value))}
            if words & _SUSPECT_WORDS:
                return True
            if "inplace" in words or _called(node).endswith("_"):
                if SPLITS & set(map(_called, ast.walk(node))):
                    return True
                written.update(map(_root, [node.func, *node.args[:1]]))
    return bool(pieces & written - {"self", "torch", ""})


def _called(node: ast.AST) -> str:
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""


def _is_false(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and not node.value


def _variables(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _root(node: Any) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")
