"""What `sharing` computes with: tokens that stand for tensors, and the question that it answers."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Mark(Enum):
    """A token that is no tensor of the function's own."""

    OUTSIDE = auto()  # Whatever an attribute or a global holds.
    STALE = auto()
    UNBOUND = auto()
    NONE = auto()
    NUMBER = auto()
    MUTABLE = auto()  # An array, or a list inside a list.


@dataclass(frozen=True)
class Made:
    """The tensor or container that `node` made last, or one that it made earlier in a loop."""

    node: ast.AST
    is_container: bool = False
    is_older: bool = False


@dataclass(frozen=True)
class Argument:
    """What the caller gave for a parameter."""

    name: str


Tokens = frozenset[Mark | Made | Argument]
# The keys are variables, and three kinds of hidden holder: an operand that waits for its op (its
# node), the caller (an `Argument`), and every attribute and global (`Mark.OUTSIDE`).
State = dict[Hashable, Tokens]

NOTHING: Tokens = frozenset()
NOT_MEMORY = frozenset(Mark) - {Mark.OUTSIDE}


class CallEffect(NamedTuple):
    """What a call does with the tensors in its argument expressions."""

    returns: tuple[ast.expr, ...] = ()
    """The arguments that its result may share memory with."""
    keeps: tuple[ast.expr, ...] = ()
    """The arguments that other code may hold afterwards."""
    marks: Tokens = NOTHING
    """What else its result may be."""
    writes: tuple[ast.expr, ...] = ()


@dataclass(frozen=True)
class Move:
    """A write that would go to a copy."""

    at: ast.AST
    """The call or augmented assignment that writes, or the statement that the copy precedes."""
    targets: tuple[ast.expr, ...] = ()
    """The operands of `at` that are written."""
    rebound: str | None = None
    """The variable that gets the copy, and so still sees the write."""
    holders: frozenset[str] = frozenset()
    """Variables that a trace has seen holding the tensor."""
    is_before: bool = False


@dataclass
class Sharing:
    """What one run of a function has found."""

    seen_by: str | None = None
    """What would notice the move, as a phrase for users."""
    parameters: set[str] = field(default_factory=set)
    """The parameters through which the moved write would have reached a caller."""
    moved: Tokens = NOTHING
    written: Tokens = NOTHING
    returned: Tokens = NOTHING
    escaped: Tokens = NOTHING
    values: dict[ast.AST, Tokens] = field(default_factory=dict)
    """All that each expression may be."""
    starts: dict[ast.AST, State] = field(default_factory=dict)
    """The state before each of the function's outermost statements."""


def memory_of(tokens: Tokens) -> Tokens:
    return tokens - NOT_MEMORY


def containers_in(tokens: Tokens) -> Tokens:
    return frozenset(token for token in tokens if isinstance(token, Made) and token.is_container)


def assuming(state: State, test: ast.expr, truth: bool) -> State:
    """A copy of `state`, with what `test` tells about variables that may be None."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return assuming(state, operand, not truth)
        case ast.BoolOp(op=op, values=values) if isinstance(op, ast.And) == truth:
            for value in values:
                state = assuming(state, value, truth)
            return state
        case ast.Compare(
            left=ast.Name(id=name), ops=[op], comparators=[ast.Constant(value=None)]
        ) if name in state and isinstance(op, ast.IsNot | ast.NotEq) == truth:
            return state | {name: state[name] - {Mark.NONE}}
    return dict(state)


def joined(first: State, second: State) -> State:
    if not (first and second):
        return dict(first or second)
    unbound: Tokens = frozenset([Mark.UNBOUND])
    return {key: first.get(key, unbound) | second.get(key, unbound) for key in first | second}


def union(sets: Iterable[Tokens]) -> Tokens:
    return NOTHING.union(*sets)


def items_of(tokens: Tokens) -> Tokens:
    """What an item of a container, or a part of a tensor, may be."""
    containers = containers_in(tokens)
    return tokens - containers if containers else tokens - {Mark.NONE}
