"""Finds the `nn.ReLU(inplace=True)` that made a layer."""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn

from ...ir.site import is_model_code
from .source import CannotPatch, Source, Sources
from .syntax import called_name

Site = tuple[Source, Any]  # A node of a file's syntax tree.


class Constructors:
    def __init__(self, models: list[nn.Module], sources: Sources, built_in: str | None) -> None:
        self.sources, self.built_in = sources, built_in
        self.parents = {
            id(child): (parent, name)
            for model in dict.fromkeys(models)
            for parent in model.modules()
            for name, child in parent.named_children()
        }
        # Thousands of layers may come from one line, so each search of the source is made once.
        self.flag_of = cache(self._flag_of)
        self.listed_in = cache(self._listed_in)
        self.assigned_in: Callable[[type], dict[str, list[Site]]] = cache(self._assigned_in)
        self.classes_of: Callable[[type], list[Site]] = cache(self._classes_of)
        self.calls_in = cache(_calls_in)
        self.uses_flags = cache(_uses_flags)

    def _flag_of(self, layer: nn.Module) -> tuple[Source, ast.expr] | None:
        """The `True` that makes `layer` work in place, if exactly one call can have made it."""
        flags = [(s, flag) for s, call in self._sites(layer) if (flag := _flag(call, layer))]
        return flags[0] if len(flags) == 1 and not self.uses_flags(flags[0][0]) else None

    def _sites(self, module: nn.Module) -> list[Site]:
        if id(module) not in self.parents:
            return self._calls_like(module)
        parent, name = self.parents[id(module)]
        if type(parent) is nn.Sequential:
            sites = self.listed_in(parent)[id(module)]
        else:
            sites = self.assigned_in(type(parent))[f"self.{name}"]
        kind = type(module).__name__
        return [site for site in sites if called_name(site[1]) == kind] or self._calls_like(module)

    def _listed_in(self, sequence: nn.Sequential) -> dict[int, list[Site]]:
        """For each layer, its first argument in the calls that may have made `sequence`."""
        calls = [(source, call) for source, call in self._sites(sequence) if _lists(call, sequence)]
        return {
            id(layer): [(source, call.args[position]) for source, call in calls]
            for position, layer in reversed(list(enumerate(sequence)))
        }

    def _assigned_in(self, cls: type) -> dict[str, list[Site]]:
        values = defaultdict(list)
        for source, scope in self.classes_of(cls):
            for node in ast.walk(scope):
                if isinstance(node, ast.Assign):
                    values[ast.unparse(node.targets[-1])].append((source, node.value))
        return values

    def _calls_like(self, module: nn.Module) -> list[Site]:
        """Every call of this class in the file of the nearest owner that has source."""
        owner = module
        files: list[Source] = []
        while not files and id(owner) in self.parents:
            owner = self.parents[id(owner)][0]
            files = [source for source, _ in self.classes_of(type(owner))]
        if not files and self.built_in:
            with suppress(CannotPatch):
                files = [self.sources[self.built_in]]
        kind = type(module).__name__
        return [site for source in dict.fromkeys(files) for site in self.calls_in(source, kind)]

    def _classes_of(self, kind: type) -> list[Site]:
        found = []
        for cls in kind.__mro__:
            code = getattr(inspect.unwrap(vars(cls).get("__init__", object)), "__code__", None)
            if code is not None and is_model_code(code.co_filename):
                with suppress(CannotPatch):
                    source = self.sources[code.co_filename]
                    classes = (n for n in ast.walk(source.tree) if isinstance(n, ast.ClassDef))
                    spans = ((n, range(n.lineno, (n.end_lineno or 0) + 1)) for n in classes)
                    found += [(source, n) for n, span in spans if code.co_firstlineno in span][-1:]
        return found


def _calls_in(source: Source, name: str) -> list[Site]:
    return [(source, node) for node in ast.walk(source.tree) if called_name(node) == name]


def _uses_flags(source: Source) -> bool:
    """Whether the file reads or sets some layer's `inplace` after that layer is made."""
    uses = (n for n in ast.walk(source.tree) if isinstance(n, ast.Attribute))
    return any(use.attr == "inplace" and ast.unparse(use.value) != "self" for use in uses)


def _lists(call: ast.Call, sequence: nn.Sequential) -> bool:
    """Whether the call's arguments can be the layers of `sequence`, one for one."""
    if len(call.args) != len(sequence) or any(isinstance(arg, ast.Starred) for arg in call.args):
        return False
    named = ((called_name(arg), layer) for arg, layer in zip(call.args, sequence))
    return all(name == type(layer).__name__ for name, layer in named if hasattr(nn, name))


def _flag(call: ast.Call, layer: nn.Module) -> Any:
    names = inspect.signature(type(layer)).parameters
    given = dict(zip(names, call.args)) | {k.arg: k.value for k in call.keywords}
    flag = given.get("inplace")
    return None if isinstance(flag, ast.Constant) and not flag.value else flag
