"""Evaluates expressions on tokens in place of values. See `sharing`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache

from .callers import ADDERS, JOINERS
from .project import Function
from .tokens import (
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
    items_of,
    joined,
    memory_of,
    union,
)
from .trees import Scope, called_name, defaults_of, is_self, names_in, root_of

_METADATA = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "device", "item"})
_GIVE_NUMBERS = frozenset({"len", "int", "float", "range"})
_COLLECTIONS = frozenset({"list", "tuple", "dict", "set", "deque", "OrderedDict", "defaultdict"})
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Expressions:
    """Evaluates expressions in `state`, and makes the move when it comes to it."""

    def __init__(
        self, scope: Scope, effect_of: Callable[[ast.Call], CallEffect], move: Move | None
    ) -> None:
        self.scope, self.effect_of, self.move = scope, effect_of, move
        self.found = Sharing()
        self.state: State = {Mark.OUTSIDE: frozenset([Mark.OUTSIDE])}
        self.locals, self.captured = _variables_of(scope)
        self.made: set[Made] = set()
        self.is_moved = False

    def value(self, node: ast.AST) -> Tokens:
        tokens = self._value(node)
        if self.move and self.move.at is node and not isinstance(node, ast.Call):
            self.make_move(NOTHING)  # Such as a comprehension, which has a frame of its own.
        self.found.values[node] = self.found.values.get(node, NOTHING) | tokens
        return tokens

    def _value(self, node: ast.AST) -> Tokens:
        match node:
            case ast.Name(id=name):
                return self.read(name) if name in self.locals else frozenset([Mark.OUTSIDE])
            case ast.Constant(value=constant):
                return frozenset([Mark.NONE if constant is None else Mark.NUMBER])
            case ast.Attribute():
                tokens = self.value(node.value) - {Mark.NONE}
                return frozenset([Mark.NUMBER]) if node.attr in _METADATA else tokens
            case ast.Subscript():
                whole = self.operands([node.value, node.slice])[node.value]
                return whole if isinstance(node.slice, ast.Slice) else items_of(whole)
            case ast.Call():
                return self._call(node)
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.UnaryOp(op=ast.UAdd()) | ast.Starred() | ast.Await():
                return union(self.operands(operands_in(node)).values())
            case ast.UnaryOp():
                return (self.value(node.operand) & {Mark.NUMBER, Mark.MUTABLE}) | self.new(node)
            case ast.IfExp():
                return self._choice(node)
            case ast.BoolOp():
                before = dict(self.state)
                *first, last = self.operands(node.values).values()
                self.state = joined(before, self.state)
                return (union(first) - {Mark.NONE}) | last
            case ast.NamedExpr():
                self.bind(node.target, tokens := self.value(node.value))
                return tokens
            case ast.List() | ast.Tuple() | ast.Set() | ast.Dict():
                return self._container(node, self.operands(operands_in(node)).values())
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node)
            case ast.Lambda():
                return self.closure(node)
            case ast.Yield() | ast.YieldFrom():
                self.escape(union(self.operands(operands_in(node)).values()))
                return frozenset([Mark.OUTSIDE])
        self.operands(operands_in(node))
        return self.new(node)

    def read(self, key: Hashable) -> Tokens:
        tokens = self.state.get(key, frozenset([Mark.UNBOUND]))
        if Mark.STALE in tokens:
            self.notice(f"`{ast.unparse(key) if isinstance(key, ast.AST) else key}`")
        return tokens - {Mark.STALE, Mark.UNBOUND}

    def operands(self, nodes: Iterable[ast.AST]) -> dict[ast.AST, Tokens]:
        """Evaluates all of them. The first `x` of `x + f(x)` waits while `f` runs."""
        nodes = list(nodes)
        for node in nodes:
            tokens = self.value(node)
            self.state[node] = tokens
        values = {node: self.read(node) for node in nodes}
        for node in nodes:
            del self.state[node]
        return values

    def new(self, node: ast.AST, is_container: bool = False, *held: Tokens) -> Tokens:
        """A token that nothing holds yet, with the tokens `held`."""
        token, tokens = Made(node, is_container), union(held)
        if token in self.made:  # What an earlier turn of a loop made here is another tensor.
            older = Made(node, is_container, is_older=True)
            for key, old in self.state.items():
                if token in old:
                    self.state[key] = old - {token} | {older}
            tokens = tokens - {token} | {older} if token in tokens else tokens
        self.made.add(token)
        return tokens | {token}

    def _container(self, node: ast.AST, items: Iterable[Tokens]) -> Tokens:
        tokens = NOTHING
        for item in items:
            self.escape(memory_of(tokens & item) - {Mark.OUTSIDE})  # One tensor under two indices.
            tokens |= item
        inner = (token.node for token in containers_in(tokens) if isinstance(token, Made))
        nested = {Mark.MUTABLE for display in inner if not isinstance(display, ast.Tuple)}
        return self.new(node, True, tokens) | nested

    def _arithmetic(self, node: ast.BinOp) -> Tokens:
        left, right = self.operands([node.left, node.right]).values()
        if containers_in(left | right):
            if isinstance(node.op, ast.Mult):  # `[h] * 3` holds one tensor under three indices.
                self.escape(memory_of(items_of(left | right)) - {Mark.OUTSIDE})
            return left | right
        marks = (left & right & {Mark.NUMBER}) | (left | right) & {Mark.MUTABLE}
        return self.new(node) | marks

    def _choice(self, node: ast.IfExp) -> Tokens:
        self.value(node.test)
        before = self.state
        self.state = assuming(before, node.test, True)
        tokens, after_body = self.value(node.body), self.state
        self.state = assuming(before, node.test, False)
        tokens |= self.value(node.orelse)
        self.state = joined(after_body, self.state)
        return tokens

    def _comprehension(self, node: _COMPREHENSIONS) -> Tokens:
        own = {name for loop in node.generators for name in names_in(loop.target)}
        outer, outer_locals = {name: self.state.get(name) for name in own}, self.locals
        self.locals = self.locals | own
        items = operands_in(node)  # `{**table for table in tables}` has a key and no value.
        self.state[node] = NOTHING
        for _ in range(2):  # The second turn reads what the first has made stale.
            for loop in node.generators:
                self.bind_items(loop.target, loop.iter, self.value(loop.iter))
                self.operands(loop.ifs)
            tokens = union(self.operands(items).values())
            self.state[node] |= tokens
        tokens = self.read(node)
        for name in node, *own:
            self.state.pop(name, None)
        self.state.update({name: old for name, old in outer.items() if old is not None})
        self.locals = outer_locals
        return self._container(node, [tokens])

    def closure(self, node: ast.AST) -> Tokens:
        """A nested function holds its defaults, and what the variables that it names hold."""
        defaults = [d for d in defaults_of(node).values() if d] if hasattr(node, "args") else []  # type: ignore[arg-type]
        held = union(self.operands(defaults).values())
        return self.new(node, False, memory_of(held))

    def _call(self, node: ast.Call) -> Tokens:
        name, function = called_name(node), node.func
        receiver = function.value if isinstance(function, ast.Attribute) else function
        values = self.operands([receiver, *node.args, *(k.value for k in node.keywords)])
        if self.move and self.move.at is node:
            self.make_move(union(values.get(target, NOTHING) for target in self.move.targets))
        arguments = [tokens for part, tokens in values.items() if part is not receiver]
        if receiver is function:
            self._run_closures(values[receiver])
        elif name in ADDERS | JOINERS and (name != "add" or containers_in(values[receiver])):
            self.store_in(receiver, values[receiver], union(arguments))
            return values[receiver]
        if name in _COLLECTIONS:
            return self._container(node, map(items_of, arguments))
        if name in (_GIVE_NUMBERS if receiver is function else _METADATA) and not is_self(receiver):
            return frozenset([Mark.NUMBER])
        effect = self.effect_of(node)
        self.escape(union(values[part] for part in effect.keeps))
        self.found.written |= union(values[part] for part in effect.writes)
        shared = union(values[part] for part in effect.returns) - {Mark.NONE, Mark.NUMBER}
        if name in ("from_numpy", "as_tensor"):
            shared = memory_of(items_of(shared))
        return self.new(node, False, shared) | effect.marks

    def _run_closures(self, callee: Tokens) -> None:
        """A nested function may keep whatever its free variables hold."""
        for token in callee:
            if isinstance(token, Made) and isinstance(token.node, Function | ast.Lambda):
                names = _free_variables(token.node) & self.locals
                self.escape(union(self.state.get(name, NOTHING) for name in names))

    def bind(self, target: ast.AST, tokens: Tokens) -> None:
        match target:
            case ast.Name(id=name) if name in self.locals:
                self.state[name] = tokens
            case ast.Tuple() | ast.List():
                for item in target.elts:
                    self.bind(item, items_of(tokens))
            case ast.Starred():
                self.bind(target.value, tokens)
            case ast.Subscript():
                whole = self.operands([target.value, target.slice])[target.value]
                self.found.written |= whole
                # Only a tensor takes several indices, and it copies what is assigned.
                if not isinstance(target.slice, ast.Tuple):
                    self.store_in(target.value, whole, tokens, is_certain=False)
            case ast.Attribute():
                self.escape(tokens | self.value(target.value))
            case _:
                self.escape(tokens)

    def bind_items(self, target: ast.expr, iterable: ast.expr, tokens: Tokens) -> None:
        """Binds the variables of a `for`."""
        parts, names = getattr(iterable, "args", []), getattr(target, "elts", [])
        if called_name(iterable) == "zip" and len(parts) == len(names):
            for name, part in zip(names, parts):
                self.bind_items(name, part, self.found.values.get(part, tokens))
        elif called_name(iterable) == "enumerate" and parts and len(names) == 2:
            self.bind(names[0], frozenset([Mark.NUMBER]))
            self.bind_items(names[1], parts[0], tokens)
        else:
            self.bind(target, items_of(tokens))

    def bind_apart(self, targets: list[ast.expr], tokens: Tokens) -> None:
        """Binds results that lie in `tokens` and do not overlap, as those of `chunk`."""
        whole = memory_of(tokens)
        pieces = [self.new(target) for target in targets]
        for key, held in self.state.items():
            if held & whole:
                self.state[key] = held.union(*pieces)
        for target, piece in zip(targets, pieces):
            self.bind(target, piece)

    def store_in(
        self, holder: ast.expr, held: Tokens, tokens: Tokens, is_certain: bool = True
    ) -> None:
        """Puts `tokens` into the container that `holder` gives, under all its names."""
        own = containers_in(held)
        if not own and any(not isinstance(token, Made) for token in memory_of(held)):
            self.escape(tokens)
        elif own or is_certain:
            if is_certain:  # One tensor under two indices.
                self.escape(memory_of(items_of(held & tokens)) - {Mark.OUTSIDE})
            root = getattr(root_of(holder), "id", None)
            for key, old in self.state.items():
                if key == root or old & own:
                    self.state[key] = old | tokens

    def escape(self, tokens: Tokens) -> None:
        self.state[Mark.OUTSIDE] |= memory_of(tokens)

    def notice(self, who: str) -> None:
        self.found.seen_by = self.found.seen_by or who

    def make_move(self, written: Tokens) -> None:
        assert self.move is not None
        self.is_moved = True
        holders = self.move.holders & self.locals
        for name in sorted(filter(str.isidentifier, self.move.holders - holders)):
            self.notice(f"`{name}`")
        moved = memory_of(written.union(*(self.state.get(name, NOTHING) for name in holders)))
        self.found.moved |= written | moved
        for key, held in self.state.items():
            if key == self.move.rebound or not (held & moved or key in holders):
                continue
            if key is Mark.OUTSIDE:
                self.notice("an attribute, a global or a second index of a list")
            elif isinstance(key, Argument):
                self.found.parameters.add(key.name)
            elif key in self.captured:
                self.notice(f"a nested function, through `{key}`,")
            else:
                self.state[key] = held | {Mark.STALE}


def operands_in(node: ast.AST) -> list[ast.expr]:
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


@lru_cache(maxsize=64)
def _variables_of(scope: Scope | ast.ClassDef) -> tuple[set[str], set[str]]:
    """The local variables of `scope`, and those that code inside it may read at any time."""
    names = set(defaults_of(scope)) if isinstance(scope, Function | ast.Lambda) else set()
    captured: set[str] = set()
    shared: set[str] = set()
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        if isinstance(node, Function | ast.Lambda | ast.ClassDef):
            names.add(getattr(node, "name", ""))
            captured |= _free_variables(node)
            continue
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and not is_self(node):
            names.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            shared.update(node.names)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.GeneratorExp):
            captured |= names_in(node.value)  # It runs later, when it is asked for an item.
        pending += ast.iter_child_nodes(node)
    return names - shared, captured


def _free_variables(node: Function | ast.Lambda | ast.ClassDef) -> set[str]:
    own, captured = _variables_of(node)
    nested = (part for part in ast.walk(node) if isinstance(part, Function | ast.Lambda))
    inner = {name for part in nested if part is not node for name in _variables_of(part)[0]}
    return ((names_in(node) - inner) | captured) - own
