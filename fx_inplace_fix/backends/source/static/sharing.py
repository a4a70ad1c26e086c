"""Which variables of a function may share a tensor's memory, on any of its paths.

The function is run on sets of tokens in place of values, along all of its branches at once. Each
expression that makes a tensor has a token, and a variable holds the tokens of all that it may be,
contain or be a view of.

A `Move` asks what would change if a write went to a copy. There, each other variable that holds
the tensor becomes stale: it would have seen the write, and now would not. The move is unseen if no
path reads a stale variable.

    h = x.relu()                # h: {relu}
    if flag:
        flat = h.flatten()      # flat: {relu}
    h += 1                      # The move. flat: {relu, STALE}
    return h, flat              # `flat` sees the write.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile

from .expressions import Expressions, operands_in
from .tokens import (
    NOT_MEMORY,
    NOTHING,
    Argument,
    CallEffect,
    Made,
    Mark,
    Move,
    Sharing,
    State,
    Tokens,
    assuming,
    containers_in,
    joined,
    memory_of,
    union,
)
from .trees import Scope, called_name, defaults_of, names_in

_SPLITS = frozenset({"chunk", "split", "split_with_sizes", "unbind", "tensor_split"})


def run(scope: Scope, effect_of: Callable[[ast.Call], CallEffect]) -> Sharing:
    """Runs all of `scope`, as it is."""
    return _Statements(scope, effect_of, None).run_all()


def run_move(
    scope: Scope,
    effect_of: Callable[[ast.Call], CallEffect],
    move: Move,
    start: tuple[ast.AST, State],
    outlives: bool,
) -> Sharing:
    """Runs `scope` with `move`, for only as long as the move can matter.

    Args:
        start: The outermost statement around the move, and the state that `run` had before it.
        outlives: Whether the variables may be read after the end, as those of a notebook's cell.
    """
    return _Statements(scope, effect_of, move).run_from(*start, outlives)


def _body_of(scope: Scope) -> Sequence[ast.stmt | ast.expr]:
    return [scope.body] if isinstance(scope, ast.Lambda) else scope.body


class _Statements(Expressions):
    """Runs statements. An empty state is that of a path that has ended."""

    def __init__(
        self, scope: Scope, effect_of: Callable[[ast.Call], CallEffect], move: Move | None
    ) -> None:
        super().__init__(scope, effect_of, move)
        self.loops: list[tuple[list[State], list[State]]] = []  # At each `break` and `continue`.
        self.attempts: list[State] = []  # For each open `try`, all states that may raise.

    def run_all(self) -> Sharing:
        if not isinstance(self.scope, ast.Module):
            for name, default in defaults_of(self.scope).items():
                given: Tokens = frozenset([Argument(name)])
                is_constant = isinstance(default, ast.Constant | ast.UnaryOp)
                marks = self.value(default) & NOT_MEMORY if default and is_constant else NOTHING
                self.state[Argument(name)], self.state[name] = given, given | marks
        for node in _body_of(self.scope):
            self.found.starts[node] = dict(self.state)
            self._run_outermost(node)
        self.found.escaped |= self.state.get(Mark.OUTSIDE, NOTHING)
        return self.found

    def run_from(self, first: ast.AST, state: State, outlives: bool) -> Sharing:
        self.state = dict(state)
        for node in dropwhile(lambda node: node is not first, _body_of(self.scope)):
            self._run_outermost(node)
            is_stale = any(Mark.STALE in tokens for tokens in self.state.values())
            # What is returned matters only if a caller's tensor has moved.
            if self.found.seen_by or not (is_stale or self.found.parameters):
                break
        for key in list(self.state) if outlives else ():
            self.read(key)
        if not self.is_moved:
            self.notice("code that could not be followed")
        return self.found

    def _run_outermost(self, node: ast.stmt | ast.expr) -> None:
        self._block([node if isinstance(node, ast.stmt) else ast.Return(node)])

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if not self.state:
                return
            if self.move and self.move.at is statement and self.move.is_before:
                self.make_move(self.state.get(self.move.rebound, frozenset([Mark.UNBOUND])))
            self._may_raise()
            self._statement(statement)
            self._may_raise()

    def make_move(self, written: Tokens) -> None:
        super().make_move(written)
        self._may_raise()

    def _may_raise(self) -> None:
        self.attempts[:] = [joined(state, self.state) for state in self.attempts]

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign():
                self._assign(node.targets, node.value)
            case ast.AnnAssign(value=ast.expr() as value):
                self._assign([node.target], value)
            case ast.AugAssign():
                self._update(node)
            case ast.Return() | ast.Raise():
                self.found.returned |= union(self.operands(operands_in(node)).values())
                self.found.escaped |= self.state[Mark.OUTSIDE]
                self._may_raise()
                self.state = {}
            case ast.Break() | ast.Continue():
                self.loops[-1][isinstance(node, ast.Continue)].append(self.state)
                self.state = {}
            case ast.If():
                self.value(node.test)
                starts = [assuming(self.state, node.test, truth) for truth in (True, False)]
                self._branches(zip(starts, [node.body, node.orelse]))
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    tokens = self.value(item.context_expr)
                    if item.optional_vars:
                        self.bind(item.optional_vars, tokens)
                swallows = any(called_name(i.context_expr) == "suppress" for i in node.items)
                self._attempt(node.body, [[]] if swallows else [], [], [])
            case ast.Try() | ast.TryStar():
                handlers = [handler.body for handler in node.handlers]
                self._attempt(node.body, handlers, node.orelse, node.finalbody)
            case ast.Match():
                self.escape(self.value(node.subject))  # A pattern may bind any part of it.
                bodies = [[], *(case.body for case in node.cases)]
                self._branches([(dict(self.state), body) for body in bodies])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self.bind(ast.Name(node.name), self.closure(node))
            case ast.Delete():
                for target in node.targets:
                    self.state.pop(getattr(target, "id", None), None)
            case _:
                self.operands(operands_in(node))

    def _assign(self, targets: list[ast.expr], value: ast.expr) -> None:
        names, items = getattr(targets[0], "elts", ()), getattr(value, "elts", ())
        is_plain = len(targets) == 1 and not any(
            isinstance(n, ast.Starred) for n in (*names, *items)
        )
        if names and is_plain and len(names) == len(items):
            for name, tokens in zip(names, self.operands(items).values()):
                self.bind(name, tokens)
            return
        tokens = self.value(value)
        is_fresh = all(isinstance(t, Made) and t.node is value for t in memory_of(tokens))
        if names and is_plain and (called_name(value) in _SPLITS or is_fresh):
            self.bind_apart(list(names), tokens)
            return
        for target in targets:
            self.bind(target, tokens)

    def _update(self, node: ast.AugAssign) -> None:
        old, operand = self.operands([node.target, node.value]).values()
        self.found.written |= old
        if self.move and self.move.at is node and not self.move.is_before:
            self.make_move(old)
        if containers_in(old) or containers_in(operand):
            self.store_in(node.target, old, operand)
        elif Mark.NUMBER in old and Mark.NUMBER not in operand:  # `0 + x` is a new tensor.
            self.bind(node.target, self.new(node, False, old - {Mark.NUMBER}))

    def _branches(self, branches: Iterable[tuple[State, list[ast.stmt]]]) -> None:
        after: State = {}
        for self.state, body in list(branches):  # noqa: B020
            self._block(body)
            after = joined(after, self.state)
        self.state = after

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        if not isinstance(node, ast.While):
            tokens = self.value(node.iter)
            self.state[node.iter] = tokens
        entry = head = self.state
        breaks: list[State] = []
        while True:
            self.state = dict(head)
            if isinstance(node, ast.While):
                self.value(node.test)
            else:
                self._next_item(node)
            self.loops.append((breaks, []))
            self._block(node.body)
            for state in self.loops.pop()[1]:
                self.state = joined(self.state, state)
            wider = joined(head, self.state)
            if wider == head:
                break
            head = wider
        if self._may_be_empty(node):
            self.state = joined(entry, self.state)
        self._block(node.orelse)
        for state in breaks:
            self.state = joined(self.state, state)
        self.state.pop(getattr(node, "iter", None), None)

    def _next_item(self, node: ast.For | ast.AsyncFor) -> None:
        # A write to one item does not show in the next, so the iterable itself is never stale.
        self.bind_items(node.target, node.iter, self.state[node.iter] - {Mark.STALE})

    def _may_be_empty(self, loop: ast.For | ast.AsyncFor | ast.While) -> bool:
        """A loop over the model's own layers is taken to run, as it did in the trace."""
        if isinstance(loop, ast.While):
            return True
        return bool(names_in(loop.iter) & self.locals)

    def _attempt(
        self,
        body: list[ast.stmt],
        handlers: list[list[ast.stmt]],
        orelse: list[ast.stmt],
        final: list[ast.stmt],
    ) -> None:
        self.attempts.append(dict(self.state))
        self._block(body)
        raised = self.attempts[-1]
        self._branches([(self.state, orelse), *((dict(raised), each) for each in handlers)])
        after, self.state = self.state, self.attempts.pop()
        self._block(final)  # On the way out after an error or a `return`.
        self.state = after
        self._block(final)
