"""Answers the two questions that an edit asks of the user's whole program.

Would any path, or any caller, notice if a write went to a copy? And is an expression always a
tensor, so that it has a `clone`?
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor, nn

from ..source import Source
from . import sharing
from .callers import Call, Callers
from .layers import Returns, inplace_flag, may_pass_on, returned_by_op, writes_in_place
from .project import Function, Node, Project
from .sequences import always_added, is_shielded
from .tokens import Argument, CallEffect, Mark, Move, Sharing, Tokens, containers_in
from .trees import (
    Scope,
    arguments_for,
    arms_of,
    assigned_to,
    called_name,
    class_of,
    defaults_of,
    is_self,
    root_of,
    scope_of,
)

# These only look at their arguments.
_LOOKS = frozenset(
    ["print", "isinstance", "hasattr", "float", "bool", "str", "format", "backward", "save"]
)
# After these, the tensor object matters, and not only its values.
_MARKS_THE_OBJECT = frozenset({"register_hook", "retain_grad"})
_MOST_CALLERS = 200
_TOO_MANY = "the code has too many possible callers to check them all"
_OUTSIDE: Tokens = frozenset([Mark.OUTSIDE])
_ARRAY: Tokens = frozenset([Mark.MUTABLE])


class Calls(NamedTuple):
    """The calls that hand a function their arguments."""

    found: list[Call]
    is_used: bool
    """Whether anything runs it at all."""
    is_partial: bool
    """Whether the search gave up before it had seen them all."""


class Program:
    """The user's files, with what the traces have shown of them.

    A call whose callee the files do not show, such as a layer that a factory made, is taken to do
    what it did in the traces. If it never ran, it may return and keep any of its arguments.
    """

    def __init__(self, project: Project, has_run: Callable[[Source, ast.AST], bool]) -> None:
        self.project, self.callers, self.has_run = project, Callers(project), has_run
        self.effect_of = cache(self._effect_of)
        self.calls_of = cache(self._calls_of)
        self.run = cache(self._run)
        self._running: set[Scope] = set()

    def who_sees(self, source: Source, move: Move, is_called: bool = False) -> str | None:
        """Who would notice `move`, as a clause for users. None if nobody would.

        `is_called` tells that a trace has shown a caller of the function that moves.
        """
        pending, seen = [(source, move)], {move}
        for source, move in pending:
            scope = scope_of(source, move.at)
            found = self.run(source, scope, move)
            if found.seen_by:
                return f"{found.seen_by} may read the write ({source.place_of(move.at)})"
            if not found.parameters:
                continue
            calls, is_used, is_partial = self.calls_of(source, scope)
            if is_partial or len(pending) > _MOST_CALLERS:
                return _TOO_MANY
            if not (is_used or (is_called and move is pending[0][1])):
                return f"the write may reach the caller's `{min(found.parameters)}`"
            for call in calls:
                targets = tuple(self._given(call, scope, found.parameters))
                if targets and (outer := Move(call.node, targets)) not in seen:
                    if _is_without_grad(call):
                        return f"a call runs without grad ({call.source.place_of(call.node)})"
                    seen.add(outer)
                    pending.append((call.source, outer))
        return None

    def who_sees_layer(self, source: Source, constructor: ast.Call) -> str | None:
        """Who would notice if the layer that `constructor` makes stopped writing its input."""
        for call in self._calls_of_instance(source, constructor):
            operands = (*call.node.args[call.skip :], *(k.value for k in call.node.keywords))
            is_traced = self.has_run(call.source, call.node)
            if reason := self.who_sees(call.source, Move(call.node, operands[:1]), is_traced):
                return reason
        return _TOO_MANY if self.callers.of_value(source, constructor).is_partial else None

    def kinds_of(self, source: Source, node: ast.expr) -> Tokens:
        """What `node` may be besides a tensor: None, a number, or a list or an array."""
        kinds: Tokens = frozenset()
        pending = [Node(source, node)]
        for source, part in pending:
            scope = scope_of(source, part)
            tokens = self.run(source, scope, None).values.get(part, frozenset())
            kinds |= self.kinds_in(tokens)
            values = self.attribute_values(source, part)
            if isinstance(part, ast.Name):
                values = self._arguments_in(source, scope, tokens, part.id)
            pending += [value for value in values if value not in pending]
        return kinds

    def is_flag(self, call: ast.Call, argument: ast.expr) -> bool:
        """Whether `call` makes a stock layer, with `argument` for its `inplace`."""
        return inplace_flag(call, getattr(nn, called_name(call), None)) is argument

    def kinds_in(self, tokens: Tokens) -> Tokens:
        kinds = tokens & {Mark.NONE, Mark.NUMBER, Mark.MUTABLE, Mark.UNBOUND}
        return kinds | _ARRAY if containers_in(tokens) else kinds

    def attribute_values(self, source: Source, node: ast.AST) -> list[Node]:
        """What the class and its relatives assign to `self.name`, if `node` is that."""
        cls = class_of(source, node)
        if not (cls and isinstance(node, ast.Attribute) and is_self(node.value)):
            return []
        family = self.project.family_of(source, cls)
        return [
            Node(file, arm)
            for file in dict.fromkeys(each.source for each in family)
            for use in self.project.names(file).attributes.get(node.attr, ())
            if isinstance(use.ctx, ast.Store) and (file, class_of(file, use)) in family
            if (value := assigned_to(file, use))
            for arm in arms_of(value)
        ]

    def _arguments_in(self, source: Source, scope: Scope, tokens: Tokens, name: str) -> list[Node]:
        names = {name} if Argument(name) in tokens else set()
        calls = self.calls_of(source, scope).found if names else []
        return [Node(c.source, given) for c in calls for given in self._given(c, scope, names)]

    def _given(self, call: Call, scope: Scope, parameters: set[str]) -> Iterator[ast.expr]:
        assert not isinstance(scope, ast.Module)
        for name in sorted(parameters):
            yield from arguments_for(scope, name, call.node, call.skip)

    def _calls_of(self, source: Source, scope: Scope) -> Calls:
        if isinstance(scope, ast.Module):
            return Calls([], is_used=True, is_partial=False)
        if isinstance(scope, ast.Lambda):
            uses = self.callers.of_value(source, scope)
            return Calls(uses.calls, bool(uses.calls), uses.is_partial)
        uses = self.callers.of_definition(source, scope)
        calls, is_used, is_partial = list(uses.calls), bool(uses.calls), uses.is_partial
        cls = source.parents[scope]
        if isinstance(cls, ast.ClassDef) and scope.name in ("forward", "__call__", "__init__"):
            instances = self.callers.instances(source, cls)
            is_partial |= instances.is_partial
            for made in instances.calls:
                if scope.name == "__init__":
                    calls.append(made)
                else:
                    uses = self.callers.of_value(made.source, made.node)
                    calls += self._calls_of_instance(made.source, made.node)
                    is_used |= bool(uses.calls)
                    is_partial |= uses.is_partial
        return Calls(calls, is_used, is_partial)

    def _calls_of_instance(self, source: Source, constructor: ast.Call) -> list[Call]:
        """A layer that follows another in a `Sequential` never gets that container's argument."""
        calls = self.callers.of_value(source, constructor).calls
        if is_shielded(source, constructor, partial(self._passes_on, source)):
            return [call for call in calls if not call.is_of_container]
        return calls

    def _run(self, source: Source, scope: Scope, move: Move | None) -> Sharing:
        effect_of = partial(self.effect_of, source)
        if move is None:
            self._running.add(scope)
            found = sharing.run(scope, effect_of)
            self._running.discard(scope)
            return found
        starts = self.run(source, scope, None).starts
        around = (node for node in (move.at, *source.ancestors(move.at)) if node in starts)
        if (first := next(around, None)) is None:  # It is in a default, or in a decorator.
            return Sharing("code that could not be followed")
        # Any later cell of a notebook can read a cell's variables.
        outlives = isinstance(scope, ast.Module) and not source.path.is_file()
        return sharing.run_move(scope, effect_of, move, (first, starts[first]), outlives)

    def _effect_of(self, source: Source, call: ast.Call) -> CallEffect:
        name, function = called_name(call), call.func
        arguments = (*call.args, *(keyword.value for keyword in call.keywords))
        if definitions := self._definitions(source, call):
            return _merged([self._summary(*definition, call) for definition in definitions])
        root = getattr(root_of(function), "id", "")
        package = self.project.names(source).imported.get(root, "").partition(".")[0]
        is_of_module = package and "(" not in ast.unparse(function)
        is_own = isinstance(function, ast.Attribute) and is_self(function.value)
        is_method = isinstance(function, ast.Attribute) and not (is_of_module or is_own)
        operands = (function.value, *arguments) if is_method else arguments  # type: ignore[attr-defined]
        if name in _MARKS_THE_OBJECT:
            return CallEffect(keeps=operands)
        if is_of_module and package in ("numpy", "math"):
            return CallEffect(marks=_ARRAY if package == "numpy" else frozenset([Mark.NUMBER]))
        if name.startswith("pack_"):  # A packed sequence has no `clone`.
            return CallEffect(marks=_ARRAY)
        is_op = (is_method and hasattr(Tensor, name)) or (is_of_module and package == "torch")
        returns = returned_by_op(call) if is_op else None
        if returns is not None:
            shared = {Returns.FRESH: (), Returns.FIRST: operands[:1], Returns.ANY: operands}
            marks = _ARRAY if name == "numpy" else frozenset()
            outs = tuple(keyword.value for keyword in call.keywords if keyword.arg == "out")
            writes = operands[:1] if writes_in_place(call) else outs
            return CallEffect(shared[returns] + outs, (), marks, writes)
        if name in _LOOKS:
            return CallEffect()
        layers = self.attribute_values(source, function)
        effects = [self._effect_of_layer(*layer, call) for layer in layers]
        if not effects or None in effects:
            effects.append(self._effect_of_unknown(source, call, operands))
        return _merged([effect for effect in effects if effect])

    def _effect_of_unknown(
        self, source: Source, call: ast.Call, operands: tuple[ast.expr, ...]
    ) -> CallEffect:
        if self.has_run(source, call):
            return CallEffect()
        is_for_its_effect = isinstance(source.parents[call], ast.Expr)
        return CallEffect(operands, operands if is_for_its_effect else (), writes=operands)

    def _effect_of_layer(self, source: Source, made: ast.AST, call: ast.Call) -> CallEffect | None:
        """For a `call` of the layer that the expression `made` gives. None if that is unknown."""
        if isinstance(made, ast.Constant):  # None stands for a layer that is never called.
            return CallEffect()
        if isinstance(made, ast.Lambda):
            return self._summary(source, made, call)
        if forwards := self._forwards(source, made):
            return _merged([self._summary(*forward, call) for forward in forwards])
        passes_on = self._passes_on(source, made)
        if passes_on is None:
            return None
        given = tuple(call.args[:1]) if passes_on else ()
        return CallEffect(given, writes=given)

    def _passes_on(self, source: Source, made: ast.AST) -> bool | None:
        """Whether the layer that `made` gives may return its input. None if that is unknown."""
        if not isinstance(made, ast.Call):
            return None
        if forwards := self._forwards(source, made):
            return any(
                isinstance(token, Argument)
                for file, forward in forwards
                if forward not in self._running
                for token in self.run(file, forward, None).returned
            )
        if called_name(made) != "Sequential":
            return may_pass_on(made)
        layers = [*made.args, *always_added(source, made)]
        parts = [self._passes_on(source, part) for part in layers]
        if False in parts:
            return False
        return None if None in parts else True

    def _forwards(self, source: Source, made: ast.AST) -> list[Node]:
        """The `forward` of the user's class that `made` constructs."""
        classes = self.project.resolve(source, made.func) if isinstance(made, ast.Call) else []
        return [
            Node(file, method)
            for home, cls in classes
            if isinstance(cls, ast.ClassDef)
            for file, base in self.project.lineage(home, cls)
            for method in ast.iter_child_nodes(base)
            if isinstance(method, Function) and method.name == "forward"
        ][:1]

    def _definitions(self, source: Source, call: ast.Call) -> list[Node]:
        """The user's functions that `call` may run."""
        cls, function = class_of(source, call), call.func
        if cls and isinstance(function, ast.Attribute) and is_self(function.value):
            own = scope_of(source, call)
            methods = self.project.methods(source, cls, function.attr)
            return [method for method in methods if method.node is not own]
        found = self.project.resolve(source, function)
        return [each for each in found if isinstance(each.node, Function)]

    def _summary(self, source: Source, function: ast.AST, call: ast.Call) -> CallEffect:
        """What the user's `function` may do with the arguments of `call`."""
        assert isinstance(function, Function | ast.Lambda)
        if function in self._running:  # It is recursive.
            return CallEffect(tuple(call.args), writes=tuple(call.args))
        found = self.run(source, function, None)

        def among(tokens: Tokens) -> tuple[ast.expr, ...]:
            names = [name for name in defaults_of(function) if Argument(name) in tokens]
            return tuple(part for name in names for part in arguments_for(function, name, call))

        is_held = any(not isinstance(t, Argument) for t in found.returned & found.escaped)
        marks = found.returned & {Mark.NONE, Mark.NUMBER} | (_OUTSIDE if is_held else frozenset())
        if containers_in(found.returned):  # The marks may be those of other items.
            marks &= _OUTSIDE
        return CallEffect(among(found.returned), among(found.escaped), marks, among(found.written))


def _merged(effects: list[CallEffect]) -> CallEffect:
    """All that any of several callees may do."""
    return CallEffect(
        tuple(part for effect in effects for part in effect.returns),
        tuple(part for effect in effects for part in effect.keeps),
        frozenset().union(*(effect.marks for effect in effects)),
        tuple(part for effect in effects for part in effect.writes),
    )


def _is_without_grad(call: Call) -> bool:
    """Whether a tensor with a history may be written where autograd does not record.

    The write would leave that history alone, but a copy has none. Where the whole function runs
    without grad, as an evaluation does, there is no history to lose.
    """
    scope = scope_of(call.source, call.node)
    for block in call.source.ancestors(call.node):
        if isinstance(block, ast.With) and getattr(scope, "name", "") == "forward":
            return any(called_name(item.context_expr) == "no_grad" for item in block.items)
    return False
