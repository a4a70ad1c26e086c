"""Finds the `nn.ReLU(inplace=True)` that made a layer.

Of the calls of the layer's class, it keeps those whose result can reach the attribute that holds
the layer, and whose arguments and neighbours in a `Sequential` agree with the real ones.
"""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice, takewhile
from types import FunctionType
from typing import NamedTuple

from torch import nn

from ...compat.signatures import signature_of
from ...ir.hazard import Hazard
from ...ir.site import is_model_code
from .fixes import CannotPatch
from .source import Source, Sources
from .static.callers import Callers
from .static.layers import inplace_flag
from .static.project import Project
from .static.sequences import neighbours
from .static.trees import called_name

_MOST_NEIGHBOURS = 8  # On each side. That tells layers apart, and keeps a long list linear.


class Constructor(NamedTuple):
    """A call that makes an in-place layer."""

    source: Source
    call: ast.Call
    flag: ast.expr
    """Its argument for `inplace`."""


class Constructors:
    """The constructors of the layers of some models."""

    def __init__(self, models: Iterable[nn.Module], callers: Callers) -> None:
        self.callers, self.project = callers, callers.project
        self.parents = {
            id(child): (parent, name)
            for model in dict.fromkeys(models)
            for parent in model.modules()
            for name, child in parent.named_children()
        }
        self.sharing_flag: dict[ast.expr, dict[Constructor, None]] = defaultdict(dict)
        """The constructors that one flag serves: several, if a `partial` has it."""
        # Thousands of layers may come from one line, so each search of the source is made once.
        self.of = cache(self._of)
        self._candidates = cache(self._find_candidates)
        self._calls_in = cache(self._find_calls_in)
        self._siblings = cache(_siblings)

    def _of(self, layer: nn.Module) -> list[Constructor]:
        """The calls that may have made `layer`, such as those in two branches of one `if`."""
        owners: list[type] = []
        kind: type = type(layer)
        attribute, child = "", layer
        while id(child) in self.parents:
            child, name = self.parents[id(child)]
            attribute = attribute if owners else name
            if owners or not type(child).__module__.startswith("torch."):
                owners.append(type(child))
        found, is_owned = self._candidates(kind, tuple(owners), attribute if owners else "")
        found = [each for each in found if _has_arguments_of(each.call, layer)]
        parent = self.parents.get(id(layer), (None, ""))[0]
        if isinstance(parent, nn.Sequential | nn.ModuleList):
            layers, positions = self._siblings(parent)
            position = positions[id(layer)]
            found = [each for each in found if _has_neighbours(each, layers, position)]
            found = [each for each in found if _is_listed_at(each, layers, position)] or found
        return found if is_owned or len(found) == 1 else []

    def _find_candidates(
        self, kind: type, owners: tuple[type, ...], attribute: str
    ) -> tuple[list[Constructor], bool]:
        """The calls of `kind`, and whether they are known to reach the first owner's attribute."""
        found = [made for source in self._files_of(owners) for made in self._calls_in(source, kind)]
        classes = [cls.__name__ for cls in owners[0].__mro__] if owners else []
        wanted = {(cls, attribute) for cls in (*classes, "")}
        unnamed = {(cls, "") for cls in classes}  # As by `self.add_module(name, layer)`.
        homes = {each: self.callers.of_value(each.source, each.call).homes for each in found}
        for places in wanted, unnamed:
            if owned := [each for each in found if homes[each] & places]:
                return owned, True
        return [each for each in found if not homes[each]], False

    def _find_calls_in(self, source: Source, kind: type) -> list[Constructor]:
        """The calls that turn `inplace` on, also through `act_layer=nn.ReLU` or a `partial`."""
        names, name = self.project.names(source), kind.__name__
        found: dict[ast.Call, Constructor] = {}
        for use in (*names.variables.get(name, ()), *names.attributes.get(name, ())):
            bound = _flag_of_partial(source.parents[use], kind)
            for file, call, *_ in self.callers.of_value(source, use).calls:
                if flag := inplace_flag(call, kind) or (bound if file is source else None):
                    found[call] = Constructor(file, call, flag)
        # The class may also come from a table or a config, as in `ACTIVATIONS[name](inplace=True)`.
        for call in (node for node in source.parents if isinstance(node, ast.Call)):
            is_named = called_name(call) == "partial" or self._is_known(source, call.func)
            if not is_named and (flag := inplace_flag(call, None)):
                found.setdefault(call, Constructor(source, call, flag))
        for made in found.values():
            self.sharing_flag[made.flag][made] = None
        return list(found.values())

    def _is_known(self, source: Source, callee: ast.expr) -> bool:
        name = getattr(callee, "attr", None) or getattr(callee, "id", "")
        return (
            hasattr(nn, name)
            or hasattr(nn.functional, name)
            or name in self.project.names(source).definitions
        )

    def _files_of(self, owners: tuple[type, ...]) -> list[Source]:
        """The files of the owners' classes, of the functions they import, and of the traces."""
        files = []
        for cls in (base for owner in owners for base in owner.__mro__):
            init = inspect.unwrap(vars(cls).get("__init__", object))
            if isinstance(init, FunctionType) and is_model_code(init.__code__.co_filename):
                helpers = (f for f in init.__globals__.values() if isinstance(f, FunctionType))
                files += [function.__code__.co_filename for function in (init, *helpers)]
        sources = []
        for file in filter(is_model_code, dict.fromkeys([*files, *self.project.traced_files])):
            with suppress(CannotPatch):
                sources.append(self.project.sources[file])
        return list(dict.fromkeys(sources))


def with_layer_places(
    hazards: Iterable[Hazard], models: Sequence[nn.Module], files: Sequence[str] = ()
) -> list[Hazard]:
    """`hazards`, each with the line that made its `layer`, where exactly one line can have.

    `files` may hold that line besides those of the models' own classes.
    """
    hazards = list(hazards)
    if not any(hazard.layer for hazard in hazards):
        return hazards
    places = [hazard.written_at for hazard in hazards if hazard.layer]
    files = [*files, *(place.file for place in places if place)]
    constructors = Constructors(models, Callers(Project(Sources(), files)))

    def with_place(hazard: Hazard) -> Hazard:
        if hazard.layer is None:
            return hazard
        found = []
        for model in models:
            with suppress(AttributeError):  # The path is that of another model.
                layer = model.get_submodule(hazard.layer.path)
                found += constructors.of(layer) if getattr(layer, "inplace", False) else []
        if len(set(found)) != 1:
            return hazard
        made_at = found[0].source.place_of(found[0].call)
        return replace(hazard, layer=replace(hazard.layer, made_at=made_at))

    return [with_place(hazard) for hazard in hazards]


def _flag_of_partial(node: ast.AST, kind: type) -> ast.expr | None:
    if not (isinstance(node, ast.Call) and called_name(node) == "partial"):
        return None
    return inplace_flag(ast.Call(node.args[0], node.args[1:], node.keywords), kind)


def _siblings(container: Iterable[nn.Module]) -> tuple[list[nn.Module], dict[int, int]]:
    """The layers of a container, and the first position of each."""
    layers = list(container)
    return layers, {id(layer): position for position, layer in reversed(list(enumerate(layers)))}


def _has_neighbours(made: Constructor, layers: list[nn.Module], position: int) -> bool:
    for step in -1, 1:
        written = neighbours(made.source, made.call, before=step < 0)
        adjacent = takewhile(lambda pair: pair[1], islice(written, _MOST_NEIGHBOURS))
        for distance, (expression, _) in enumerate(adjacent, 1):
            index = position + step * distance
            if not (0 <= index < len(layers) and _may_make(expression, layers[index])):
                return False
    return True


def _is_listed_at(made: Constructor, layers: list[nn.Module], position: int) -> bool:
    """Whether the call has this very position among the arguments of a whole `Sequential(...)`."""
    holder = made.source.parents[made.call]
    listed = getattr(holder, "args", None) or getattr(holder, "elts", ())
    return len(listed) == len(layers) and listed[position] is made.call


def _may_make(expression: ast.expr, layer: nn.Module) -> bool:
    name = called_name(expression)
    if not (isinstance(expression, ast.Call) and inspect.isclass(getattr(nn, name, None))):
        return True
    # A lazy layer becomes a plain one, and a parametrized one a subclass.
    kinds = {cls.__name__ for cls in type(layer).__mro__}
    return bool({name, name.removeprefix("Lazy")} & kinds) and _has_arguments_of(expression, layer)


def _has_arguments_of(call: ast.Call, layer: nn.Module) -> bool:
    """Whether the numbers that `call` spells out are those that `layer` keeps."""
    if called_name(call) != type(layer).__name__:
        return True
    kind: type = type(layer)
    given = dict(zip(_parameters_of(kind), call.args))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    for name, argument in given.items():
        kept = vars(layer).get(name)
        is_number = isinstance(argument, ast.Constant) and type(kept) in (int, float)
        # A schedule may have changed a dropout rate since.
        if is_number and name != "p" and kept != argument.value:  # type: ignore[attr-defined]
            return False
    return True


@cache
def _parameters_of(kind: type) -> list[str]:
    return list(signature_of(kind).parameters)
