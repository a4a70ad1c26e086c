"""Finds what the variables of a training loop hold, and the expressions that reach it.

Nothing here runs the user's code: attributes are read from `__dict__`, never through a property.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import NamedTuple

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ...compat.variables import as_module_attributes, locals_of
from ...ir.loop import Role, Variable
from ...ir.site import Owner, call_model, owner_of
from ..models import is_layer_class
from .autograd_graph import AutogradGraph, numbers_of, output_of

# A variable may hold a whole data set, so each search looks only this far.
_MAX_ITEMS = 256
_MAX_NAMED_ITEMS = 64
_MAX_OPENED = 2_000
_MAX_OBJECTS = 20_000
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_ROLES = {
    Tensor: Role.TENSOR,
    nn.Module: Role.MODULE,
    Optimizer: Role.OPTIMIZER,
    GradScaler: Role.SCALER,
}


class Named(NamedTuple):
    """A value, with an expression that gives it in some frame, such as `model.cells[0].state`."""

    expression: str
    value: object
    owner: object = None
    """The object that has it as an attribute or an item. None for a variable."""


def users_frames(thread: int | None = None) -> list[FrameType]:
    """The running frames of the user's own files, outermost first, on this thread or another."""
    frame = sys._getframe(1) if thread is None else sys._current_frames().get(thread)
    frames = []
    while frame is not None and frame.f_code is not call_model.__code__:
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def named_values(frame: FrameType, all_globals: bool = False) -> Iterator[Named]:
    """The frame's locals, its globals, and then their attributes and items, breadth first.

    Numbers, strings and the insides of torch's own layers are left out. So are the globals that a
    function does not name, unless `all_globals` is set.
    """
    variables, code = locals_of(frame), frame.f_code
    for name in list(frame.f_globals) if all_globals else code.co_names:
        if name not in variables and name in frame.f_globals:
            variables[name] = frame.f_globals[name]
    pending = deque(
        Named(name, value)
        for name, value in variables.items()
        # IPython keeps the results of cells in `_`, `_7` and `_oh`.
        if name.isidentifier() and (name[0] != "_" or name in (*code.co_varnames, *code.co_names))
    )
    opened: set[int] = set()
    while pending and len(opened) < _MAX_OPENED:
        yield (named := pending.popleft())
        expression, value, _ = named
        if id(value) not in opened and (parts := _parts_of(value)):
            opened.add(id(value))
            pending += (Named(expression + way, part, value) for way, part in parts)


def _parts_of(value: object) -> list[tuple[str, object]]:
    """Each attribute or item of `value` that is of interest, after the text that selects it."""
    kind = type(value)
    if kind in (list, tuple) and isinstance(value, list | tuple):
        if len(value) > _MAX_NAMED_ITEMS or nesting_of(value) is not None:
            return []
        return [(f"[{i}]", item) for i, item in enumerate(value) if type(item) not in _ATOMS]
    if kind is dict and isinstance(value, dict):
        items = list(value.items()) if len(value) <= _MAX_NAMED_ITEMS else []
        return [
            (f"[{k!r}]", item) for k, item in items if type(k) is str and type(item) not in _ATOMS
        ]
    if _has_users_attributes(kind):
        attributes = _attributes_of(value).items()
        return [(_selector(value, n), part) for n, part in attributes if type(part) not in _ATOMS]
    return []


def _has_users_attributes(kind: type) -> bool:
    if issubclass(kind, nn.Module):
        return not is_layer_class(kind)
    return kind is SimpleNamespace or _is_users(kind)


def _selector(owner: object, name: str) -> str:
    if name.isidentifier():
        return f".{name}"
    if name.isdigit() and isinstance(owner, nn.Sequential | nn.ModuleList | nn.ParameterList):
        return f"[{name}]"
    return f".__getattr__({name!r})"


def _attributes_of(value: object) -> dict[str, object]:
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
    return as_module_attributes(attributes) if issubclass(type(value), nn.Module) else attributes


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if file is None:  # A notebook's module has no file, and a script's may be gone.
        return module is None or kind.__module__ == "__main__"
    return owner_of(file) is Owner.USER


def nesting_of(value: object) -> tuple[str, ...] | None:
    """`()` for a tensor, `("list", "tuple")` for a list of tuples of tensors, and so on.

    It is None for anything that is not made of tensors alone, in one such way.
    """
    nesting: tuple[str, ...] = ()
    level = [value]
    while level and len(nesting) < 3:
        kinds = set(map(type, level[:_MAX_ITEMS]))
        if all(issubclass(kind, Tensor) for kind in kinds):
            return nesting
        if kinds not in ({list}, {tuple}) or (nesting and len(level) > _MAX_NAMED_ITEMS):
            break
        nesting += (kinds.pop().__name__,)
        level = [item for items in level[:_MAX_ITEMS] for item in items[:_MAX_ITEMS]]  # type: ignore[index]
    return None


def describe_variables(frame: FrameType, in_pass: set[int], stale: set[int]) -> dict[str, Variable]:
    """What an edit needs to know of the variables, and of the attributes that the code may name.

    Args:
        frame: The frame of the code to edit.
        in_pass: The numbers of the nodes that the backward pass runs through.
        stale: Those of them that were computed from the written weights.
    """
    used = _names_in(frame.f_code)
    values: dict[str, object] = {}
    for expression, value, _ in named_values(frame, all_globals=True):
        parts = re.sub(r"\[.*?\]", "", expression).split(".")
        if used.issuperset(parts):
            values[expression] = value
            if _has_users_attributes(type(value)):
                members = [*_attributes_of(value).items(), *_methods_of(value, used)]
                values |= {f"{expression}.{name}": each for name, each in members if name in used}
        elif len(parts) <= 2 and "[" not in expression and isinstance(value, tuple(_ROLES)):
            values[expression] = value  # It may be needed to name the weights of a pass.

    variables = {}
    for expression, value in values.items():
        tensors = _tensors_within(value)
        nodes = {output.node for output in map(output_of, tensors) if output}
        variables[expression] = Variable(
            _role_of(value),
            holds=numbers_of(tensors),
            trains=numbers_of(t for t in tensors if t.is_leaf and t.requires_grad),
            behind=numbers_of(AutogradGraph([value]).leaves),
            has_frozen=any(isinstance(t, nn.Parameter) and not t.requires_grad for t in tensors),
            has_graph=not nodes.isdisjoint(in_pass),
            is_stale=not nodes.isdisjoint(stale),
        )
    return variables


def _role_of(value: object) -> Role:
    if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS:
        held = [numbers_of(_tensors_within(item)) for item in value]
        if sum(map(len, held)) == len(frozenset().union(*held)):
            return Role.SEQUENCE
    return next((role for kind, role in _ROLES.items() if isinstance(value, kind)), Role.OTHER)


def _methods_of(value: object, names: set[str]) -> Iterator[tuple[str, MethodType]]:
    """The methods with these `names` that the user has written."""
    if not _is_users(type(value)):
        return
    for name in names:
        function = inspect.getattr_static(value, name, None)
        if isinstance(function, FunctionType) and _is_users_function(inspect.unwrap(function)):
            yield name, MethodType(function, value)


def _is_users_function(function: object) -> bool:
    is_function = isinstance(function, FunctionType)
    return is_function and owner_of(function.__code__.co_filename) is Owner.USER  # type: ignore[attr-defined]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars}.union(*inner)


def _tensors_within(value: object) -> list[Tensor]:
    """The tensors that code could reach if it were given `value`, or called it."""
    tensors, pending = [], deque([value])
    seen: set[object] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        value = pending.popleft()
        identity = (value.__func__, id(value.__self__)) if type(value) is MethodType else id(value)
        if identity not in seen:
            seen.add(identity)
            if isinstance(value, Tensor):
                tensors.append(value)
            else:
                pending += _referred_to_by(value)
    return tensors


def _referred_to_by(value: object) -> Iterable[object]:
    if isinstance(value, Optimizer):
        return [weight for group in value.param_groups for weight in group["params"]]
    if isinstance(value, list | tuple | deque):
        return islice(value, _MAX_OBJECTS if isinstance(value, list) else _MAX_ITEMS)
    if isinstance(value, dict):
        return islice(value.values(), _MAX_ITEMS)
    if isinstance(value, MethodType):
        function, owner = inspect.unwrap(value.__func__), value.__self__
        if not _is_users_function(function):
            return [owner]
        # A method of the user's is taken to reach only the attributes that it names.
        names = _names_in(function.__code__)
        if names & {"parameters", "zero_grad", "state_dict"} and isinstance(owner, nn.Module):
            return [function, owner]
        attributes = [part for name, part in _attributes_of(owner).items() if name in names]
        return [function, *attributes, *(method for _, method in _methods_of(owner, names))]
    if isinstance(value, FunctionType):
        function = inspect.unwrap(value)
        if not _is_users_function(function):
            return []
        outside = {**function.__globals__, **_closure_of(function)}
        return [outside[name] for name in _names_in(function.__code__) if name in outside]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type | ModuleType | GradScaler):
        return []
    return _attributes_of(value).values()


def _closure_of(function: FunctionType) -> dict[str, object]:
    try:
        return dict(inspect.getclosurevars(function).nonlocals)
    except ValueError:  # One of its variables has not been assigned yet.
        return {}
