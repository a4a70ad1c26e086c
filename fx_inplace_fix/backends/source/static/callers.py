"""Follows a function or a layer from where it is made to where it is called.

    self.blocks = nn.ModuleList(Block(8) for _ in range(2))
    for block in self.blocks:
        x = block(x)              # So this is a call of `Block.forward`.

It follows variables, attributes, containers, arguments and returned values, whatever the order of
the statements. So it may find a call too many, and misses only what the files do not spell out.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from ..source import Source
from .project import Function, Node, Project
from .trees import arguments_for, called_name, class_of, defaults_of, is_self, scope_of

ADDERS = frozenset({"append", "add_module", "insert", "add", "setdefault", "appendleft"})
JOINERS = frozenset({"extend", "update"})
# These methods give the module itself, or its parts.
_HANDS_ON = frozenset(
    ["to", "cuda", "cpu", "train", "eval", "float", "double", "half", "requires_grad_"]
    + ["children", "named_children", "modules", "named_modules", "values", "items"]
)
_CALLS_ITS_ARGUMENT = frozenset({"checkpoint", "map"})
_MOST_DEPTH = 4
_MOST_STEPS = 50_000  # Of all searches for one patch. A common name can lead through every file.


class Call(NamedTuple):
    """A call that runs the followed code."""

    source: Source
    node: ast.Call
    skip: int = 0
    """How many arguments come before its own, as the function does in `checkpoint(f, x)`."""
    is_of_container: bool = False
    """Whether it calls a `Sequential` that holds the layer, and not the layer itself."""


@dataclass
class Uses:
    """Where a value goes."""

    calls: list[Call] = field(default_factory=list)
    homes: set[tuple[str, str]] = field(default_factory=set)
    """The class and the name of each attribute that holds it, alone or in a container."""
    is_forward_hook: bool = False
    is_partial: bool = False
    """Whether the search stopped early or left files out, so that there may be more uses."""


class Callers:
    """Answers each question once."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.of_value = cache(self._of_value)
        self.of_definition = cache(self._of_definition)
        self._searching: set[ast.AST] = set()
        self.steps = 0

    def instances(self, source: Source, cls: ast.ClassDef) -> Uses:
        """The calls that construct `cls` or a subclass."""
        bases = self.project.lineage(source, cls)[1:]
        family = self.project.family_of(source, cls)
        found = [self.of_definition(*each) for each in family if each not in bases]
        calls = [call for uses in found for call in uses.calls]
        return Uses(calls, is_partial=any(uses.is_partial for uses in found))

    def _of_value(self, source: Source, value: ast.expr) -> Uses:
        return _Search(self).run([Node(source, value)])

    def _of_definition(self, source: Source, definition: ast.AST) -> Uses:
        """The uses of a function or class by its name. For a `forward`, that is not all."""
        if definition in self._searching:  # It returns what it gets from itself.
            return Uses()
        self._searching.add(definition)
        search = _Search(self)
        uses = search.run(list(search.references(source, definition)))
        self._searching.discard(definition)
        return uses


class _Search:
    """One search. `depth` counts the containers between an expression's value and ours."""

    def __init__(self, callers: Callers) -> None:
        self.callers, self.project, self.uses = callers, callers.project, Uses()
        self.pending: list[tuple[Source, ast.AST, int]] = []
        self.seen: set[tuple[ast.AST, int]] = set()

    def run(self, starts: list[Node]) -> Uses:
        self._follow_all(starts, 0)
        while self.pending and self.callers.steps <= _MOST_STEPS:
            self._step(*self.pending.pop())
        self.uses.is_partial |= bool(self.pending)
        return self.uses

    def references(self, source: Source, definition: ast.AST) -> Iterator[Node]:
        """The expressions that name a function, a method or a class."""
        name, parent = getattr(definition, "name", ""), source.parents[definition]
        if isinstance(parent, ast.ClassDef):
            # Every module has these two, so only those of `self` and `super()` can be told apart.
            return self._attribute_uses(source, parent, name, name in ("forward", "__init__"))
        return self._variable_uses(source, definition, name)

    def _files_with(self, source: Source, name: str) -> Iterable[Source]:
        if not self.project.is_common(source, name):
            return self.project.users_of(source, name)
        self.uses.is_partial = True
        return dict.fromkeys([source, *self.project.traced()])

    def _variable_uses(self, source: Source, at: ast.AST, name: str) -> Iterator[Node]:
        scope = scope_of(source, at)
        if not isinstance(scope, ast.Module):
            uses: Iterable[ast.Name] = self.project.names(source).within(scope, name)
            yield from (Node(source, use) for use in uses if isinstance(use.ctx, ast.Load))
            return
        for file in self._files_with(source, name):
            names = self.project.names(file)
            aliases = {alias for alias, full in names.imported.items() if full.endswith(f".{name}")}
            if file is source or "*" in names.imported:
                aliases.add(name)
            for alias in sorted(aliases):
                uses = (use for use in names.variables.get(alias, ()))
                yield from (Node(file, use) for use in uses if isinstance(use.ctx, ast.Load))
            for use in names.attributes.get(name, ()):
                full = names.imported.get(ast.unparse(use.value).partition(".")[0], "torch")
                if not full.startswith("torch"):
                    yield Node(file, use)

    def _attribute_uses(
        self, source: Source, cls: ast.ClassDef | None, name: str, only_own: bool = False
    ) -> Iterator[Node]:
        project = self.project
        family = project.family_of(source, cls) if cls else []
        others = () if only_own else self._files_with(source, name)
        for file in dict.fromkeys([*others, *(each.source for each in family)]):
            for use in project.names(file).attributes.get(name, ()):
                if is_self(use.value):
                    is_ours = (file, class_of(file, use)) in family
                else:
                    owner = getattr(use.value, "id", "")
                    is_ours = not (only_own or project.is_import(file, owner))
                if is_ours and isinstance(use.ctx, ast.Load):
                    yield Node(file, use)

    def _follow(self, source: Source, node: ast.AST, depth: int) -> None:
        self.callers.steps += 1
        if 0 <= depth <= _MOST_DEPTH and (node, depth) not in self.seen:
            self.seen.add((node, depth))
            self.pending.append((source, node, depth))

    def _follow_all(self, nodes: Iterable[Node], depth: int) -> None:
        for source, node in nodes:
            self._follow(source, node, depth)

    def _step(self, source: Source, node: ast.AST, depth: int) -> None:
        parent = source.parents[node]
        match parent:
            case ast.Call() if parent.func is node:
                self.uses.calls.append(Call(source, parent, is_of_container=depth > 0))
            case ast.Call():
                self._pass(source, parent, node, depth)
            case ast.keyword() if isinstance(call := source.parents[parent], ast.Call):
                self._pass(source, call, node, depth)
            case ast.Attribute(attr="forward" | "__call__"):
                self._follow(source, parent, depth)
            case ast.Attribute(attr=method) if method in _HANDS_ON:
                self._follow(source, source.parents[parent], depth)
            case ast.Subscript() if parent.value is node:
                self._follow(source, parent, depth - 1)
                if isinstance(parent.slice, ast.Slice):  # The slice may begin with our layer.
                    self._follow(source, parent, depth)
            case ast.Assign(targets=targets):
                for target in targets:
                    self._bind(source, target, depth)
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                self._bind(source, target, depth)
            case ast.For() | ast.comprehension() if parent.iter is node:
                for part in ast.walk(parent.target):
                    if isinstance(part, ast.Name):
                        self._bind(source, part, depth - 1)
            case ast.Return() | ast.Yield():
                self._return(source, parent, depth + isinstance(parent, ast.Yield))
            case ast.Tuple(elts=[ast.Constant(), _]):  # A name and a layer, for an OrderedDict.
                self._follow(source, parent, depth)
            case ast.List() | ast.Tuple() | ast.Dict() | ast.ListComp() | ast.GeneratorExp():
                self._follow(source, parent, depth + 1)
            case ast.Starred():
                self._follow(source, parent, depth - 1)
            case ast.DictComp():
                self._follow(source, parent, depth + 1)
            case ast.IfExp() | ast.BoolOp() | ast.BinOp():
                self._follow(source, parent, depth)
            case ast.arguments() if isinstance(function := source.parents[parent], Function):
                for name, default in defaults_of(function).items():
                    if default is node:
                        self._bind_parameter(source, function, name, depth)

    def _pass(self, source: Source, call: ast.Call, argument: ast.AST, depth: int) -> None:
        name, function = called_name(call), call.func
        if name in ADDERS | JOINERS and isinstance(function, ast.Attribute):
            self._bind(source, function.value, depth + (name in ADDERS))
        elif name in _CALLS_ITS_ARGUMENT and call.args[:1] == [argument]:
            self.uses.calls.append(Call(source, call, 1, depth > 0))
        elif name == "setattr":
            self._bind(source, call.args[0], depth + 1)
        elif name == "register_forward_hook":
            self.uses.is_forward_hook = True
        elif name == "Sequential":
            # One argument that is a container already is an OrderedDict of the layers.
            is_table = called_name(argument).endswith("Dict")
            self._follow(source, call, depth + (not is_table))
        elif receivers := self._receivers(source, call):
            for file, receiver in receivers:
                assert isinstance(receiver, Function)
                for parameter in defaults_of(receiver):
                    if argument in arguments_for(receiver, parameter, call):
                        self._bind_parameter(file, receiver, parameter, depth)
        elif name == "__init__":  # A subclass of `Sequential` hands its layers to its base.
            self._bind(source, ast.Name("self"), depth + 1, at=call)
        elif name not in ("isinstance", "issubclass", "super", "len", "print"):
            self._follow(source, call, depth)  # Such as `ModuleList`, `zip`, or a wrapper.

    def _receivers(self, source: Source, call: ast.Call) -> list[Node]:
        """The user's functions that get the arguments of `call`."""
        cls, function = class_of(source, call), call.func
        if cls and isinstance(function, ast.Attribute) and is_self(function.value):
            own = scope_of(source, call)
            methods = self.project.methods(source, cls, function.attr)
            return [method for method in methods if method.node is not own]
        found = []
        for file, definition in self.project.resolve(source, function):
            if isinstance(definition, ast.ClassDef):
                found += self.project.methods(file, definition, "__init__")[:1]
            else:
                found.append(Node(file, definition))
        return found

    def _bind_parameter(self, source: Source, function: Function, name: str, depth: int) -> None:
        is_packed = name in (p.arg for p in (function.args.vararg, function.args.kwarg) if p)
        uses = self._variable_uses(source, function.args, name)
        self._follow_all(uses, depth + is_packed)

    def _bind(self, source: Source, target: ast.AST, depth: int, at: ast.AST | None = None) -> None:
        cls = class_of(source, at or target)
        match target:
            case ast.Name(id="self") if cls:
                self.uses.homes.add((cls.name, ""))
                self._return(source, cls, depth)
            case ast.Name(id=name) if cls and source.parents[source.parents[target]] is cls:
                self.uses.homes.add((cls.name, name))
                self._follow_all(self._attribute_uses(source, cls, name), depth)
            case ast.Name(id=name):
                self._follow_all(self._variable_uses(source, target, name), depth)
            case ast.Attribute(attr=name):
                self.uses.homes.add((cls.name if cls and is_self(target.value) else "", name))
                self._follow_all(self._attribute_uses(source, cls, name), depth)
            case ast.Subscript():
                self._bind(source, target.value, depth + 1)
            case ast.Tuple() | ast.List():
                for item in self._items_bound(source, target):
                    self._bind(source, item, depth - 1)

    def _items_bound(self, source: Source, target: ast.Tuple | ast.List) -> list[ast.expr]:
        """In `a, b = f(), g()`, only the names whose values the search has come through."""
        values = getattr(getattr(source.parents[target], "value", None), "elts", ())
        if len(values) != len(target.elts):
            return target.elts
        depths = range(_MOST_DEPTH + 1)
        pairs = zip(target.elts, values)
        return [name for name, value in pairs if any((value, d) in self.seen for d in depths)]

    def _return(self, source: Source, node: ast.AST, depth: int) -> None:
        """The value comes out of each call of the function, or of the class, around `node`."""
        definition = node if isinstance(node, ast.ClassDef) else scope_of(source, node)
        uses = self.callers.of_definition(source, definition)
        self.uses.is_partial |= uses.is_partial
        for call in uses.calls:
            self._follow(call.source, call.node, depth)
