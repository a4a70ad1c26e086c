"""Finds the `nn.ReLU(inplace=True)` that made a layer."""

from __future__ import annotations

import ast
import inspect
from contextlib import suppress
from typing import Any

from torch import nn

from ..core.places import Owner, owner_of
from .source import CannotPatch, Source, Sources
from .syntax import called_name

Site = tuple[Source, ast.Call]


class Constructors:
    def __init__(self, models: list[nn.Module], sources: Sources, built_in: str | None) -> None:
        self.sources, self.built_in = sources, built_in
        self.parents = {
            id(child): (parent, name)
            for model in dict.fromkeys(models)
            for parent in model.modules()
            for name, child in parent.named_children()
        }
        self.found: dict[int, tuple[Source, ast.expr] | None] = {}

    def flag_of(self, layer: nn.Module) -> tuple[Source, ast.expr] | None:
        """The `True` that makes `layer` work in place, if exactly one call can have made it."""
        if id(layer) not in self.found:
            flags = [(s, flag) for s, call in self._sites(layer) if (flag := _flag(call, layer))]
            self.found[id(layer)] = flags[0] if len(flags) == 1 else None
        return self.found[id(layer)]

    def _sites(self, module: nn.Module) -> list[Site]:
        if id(module) not in self.parents:
            return self._calls_like(module)
        parent, name = self.parents[id(module)]
        if type(parent) is nn.Sequential:
            position = list(parent).index(module)
            sites = [
                (s, call.args[position]) for s, call in self._sites(parent) if _lists(call, parent)
            ]
        else:
            sites = [
                (source, node.value)
                for source, scope in self._classes_of(parent)
                for node in ast.walk(scope)
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[-1]) == f"self.{name}"
            ]
        matching = [(source, call) for source, call in sites if _makes(call, module)]
        return matching or self._calls_like(module)  # type: ignore[return-value]

    def _calls_like(self, module: nn.Module) -> list[Site]:
        """Every call of this class in the file of the nearest owner that has source."""
        owner = module
        files: list[Source] = []
        while not files and id(owner) in self.parents:
            owner = self.parents[id(owner)][0]
            files = [source for source, _ in self._classes_of(owner)]
        if not files and self.built_in:
            with suppress(CannotPatch):
                files = [self.sources[self.built_in]]
        nodes = (
            (source, node) for source in dict.fromkeys(files) for node in ast.walk(source.tree)
        )
        return [(source, node) for source, node in nodes if _makes(node, module)]  # type: ignore[misc]

    def _classes_of(self, module: nn.Module) -> list[tuple[Source, ast.AST]]:
        found = []
        for cls in type(module).__mro__:
            code = getattr(inspect.unwrap(vars(cls).get("__init__", object)), "__code__", None)
            if code is not None and owner_of(code.co_filename) in (Owner.USER, Owner.PACKAGE):
                with suppress(CannotPatch):
                    source = self.sources[code.co_filename]
                    classes = (n for n in ast.walk(source.tree) if isinstance(n, ast.ClassDef))
                    spans = ((n, range(n.lineno, (n.end_lineno or 0) + 1)) for n in classes)
                    found += [(source, n) for n, span in spans if code.co_firstlineno in span][-1:]
        return found  # type: ignore[return-value]


def _makes(node: Any, module: nn.Module) -> bool:
    return called_name(node) == type(module).__name__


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
