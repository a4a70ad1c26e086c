"""Edits that take the pieces of a tensor as ordinary views, which may be written.

`split`, `chunk`, `unbind` and iteration give views that PyTorch refuses to write. `tensor_split`,
`select` and indexing give the same views without that restriction, so no alias changes.
"""

from __future__ import annotations

import ast
from contextlib import suppress
from itertools import accumulate, count

from ...ir.site import Place
from ...ir.trace import OpRecord
from . import syntax
from .fixes import CannotPatch, Edit
from .lines import Lines
from .proposals import Proposal, propose
from .source import Source, Span
from .static.trees import called_name, names_in, scope_of

_WRAP_ITERABLES = frozenset({"zip", "enumerate", "list", "tuple", "iter"})


def separate_views(lines: Lines, op: OpRecord) -> Proposal:
    if op.place is None:
        raise CannotPatch(syntax.INSIDE_TORCH)
    source = lines.sources[op.place.file]
    with suppress(CannotPatch):
        call = source.node_at(op.place)
        if isinstance(call, ast.Call) and syntax.is_own_call(op, call):
            return lines.once(_other_call, op.place)
    return lines.once(_index_instead, op.place)


def _other_call(lines: Lines, place: Place) -> Proposal:
    source, call = lines.sources.at(place)
    op = lines.at_place[place][0]
    assert isinstance(call, ast.Call)
    given = {k: a for k, a in syntax.arguments_of(op, call).items() if isinstance(a, ast.expr)}
    by_name = given.pop("dim", None) or given.pop("axis", None)
    whole, *rest = given.values()
    amount = rest.pop(0) if op.name != "unbind" else None
    dim_node = by_name or (rest[0] if rest else None)
    if not all(syntax.is_pure(part) for part in (amount, dim_node) if part):
        raise CannotPatch("the sizes of the pieces have no expression that can be repeated")
    dim = source.segment(dim_node) if dim_node else "0"
    if amount and (ends := _ends(source, amount)) and call.args:
        edits = [syntax.renamed(source, call, "tensor_split"), source.replace(amount, ends)]
        return propose("Take the pieces with `tensor_split`, which allows writes.", edits)
    name, edits = _named(source, whole, call)
    i = _unused_name(call, "i", "index")
    if amount is None:
        text = f"tuple({name}.select({dim}, {i}) for {i} in range({name}.size({dim})))"
        description = "Take the pieces with `select`, which allows writes."
    else:
        indices = _indices(
            lines.at_place[place], _operand(source, amount), f"{name}.size({dim})", i
        )
        text = f"{name}.tensor_split({indices}, {dim})"
        description = "Take the pieces with `tensor_split`, which allows writes."
    return propose(description, [*edits, source.replace(call, text)])


def _ends(source: Source, sizes: ast.expr) -> str | None:
    """`[1, 4]` for the sizes `[1, 3, 2]`, and `[a, a + b]` for `[a, b, c]`."""
    if not isinstance(sizes, ast.List | ast.Tuple):
        return None
    if any(isinstance(size, ast.Starred) for size in sizes.elts):
        return None
    with suppress(ValueError):
        return str(list(accumulate(ast.literal_eval(sizes)))[:-1])
    terms = [_operand(source, size) for size in sizes.elts[:-1]]
    return f"[{', '.join(accumulate(terms, '{} + {}'.format))}]"


def _indices(ops: list[OpRecord], amount: str, length: str, i: str) -> str:
    """Where `split` or `chunk` would cut, for any length."""
    if ops[0].name == "chunk":  # Its pieces have the length divided by their number, rounded up.
        less_one = int(amount) - 1 if amount.isdecimal() else f"{amount} - 1"
        step = f"({length} + {less_one}) // {amount}"
        return f"list(range(0, {length}, {step}))[1:]"
    sizes = [[*op.args, *op.kwargs.values()][1] for op in ops]
    if all(isinstance(size, list | tuple) for size in sizes):
        return f"[sum({amount}[:{i}]) for {i} in range(1, len({amount}))]"
    if all(isinstance(size, int) for size in sizes):
        return f"list(range({amount}, {length}, {amount}))"
    raise CannotPatch("the pieces need `narrow`, with sizes that the trace does not know")


def _index_instead(lines: Lines, place: Place) -> Proposal:
    """`for row in [h[i] for i in range(len(h))]`. Like iteration, it takes all rows at once."""
    source = lines.sources[place.file]
    iterables = _iterables(_iterated_at(source, place))
    if len(iterables) > 1:
        names = _names_for(lines, lines.at_place[place])
        iterables = [each for each in iterables if getattr(each, "id", None) in names]
    if not iterables:
        raise CannotPatch("iterating gives pieces that refuse writes: index with `range(len(...))`")
    edits = []
    for iterable in iterables:
        name, first = _named(source, iterable, iterable)
        i = _unused_name(iterable, "i", "index")
        edits += [*first, source.replace(iterable, f"[{name}[{i}] for {i} in range(len({name}))]")]
    return propose(f"Index {syntax.quoted(iterables[0])}: iterating refuses writes.", edits)


def _iterated_at(source: Source, place: Place) -> ast.expr:
    """Python puts an iteration at the statement, the iterable or the targets, by its version."""
    span = place.line, place.column, place.end_line, place.end_column
    for node in source.parents:
        if not isinstance(node, ast.expr | ast.stmt) or Span.of(node) != span:
            continue
        parent = source.parents[node]
        if isinstance(node, ast.For):
            return node.iter
        if isinstance(node, ast.ListComp | ast.GeneratorExp) and len(node.generators) == 1:
            return node.generators[0].iter
        if isinstance(parent, ast.Assign) and isinstance(node, ast.Tuple | ast.List):
            return parent.value
        is_iterated = isinstance(parent, ast.For | ast.comprehension) and parent.iter is node
        if isinstance(node, ast.expr) and (is_iterated or called_name(node) in _WRAP_ITERABLES):
            return node
    raise CannotPatch("the pieces are made inside other code, and have no expression of their own")


def _iterables(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _WRAP_ITERABLES:
        arguments = node.args if called_name(node) == "zip" else node.args[:1]
        return [each for argument in arguments for each in _iterables(argument)]
    return [] if isinstance(node, ast.Starred) else [node]


def _names_for(lines: Lines, splits: list[OpRecord]) -> set[str]:
    """The variables that held the iterated tensors, when one of their pieces was written."""
    wholes = {op.operands[0].identity for op in splits}
    code = splits[0].stack[0][0]
    return {
        variable.name
        for op in lines.trace_of
        for variable in op.variables
        if variable.is_tensor and variable.instruction and variable.instruction[0] is code
        if variable.values and variable.values[0].identity in wholes
    }


def _named(source: Source, whole: ast.expr, replaced: ast.expr) -> tuple[str, list[Edit]]:
    """A text for `whole` that can be repeated, and any edit that gives it a name first."""
    if syntax.is_pure(whole):
        return _operand(source, whole), []
    statement = source.parents[replaced]
    while called_name(statement) in _WRAP_ITERABLES and len(statement.args) == 1:  # type: ignore[attr-defined]
        statement = source.parents[statement]
    # Only what a statement evaluates first can move in front of it.
    if not isinstance(statement, ast.Assign | ast.Return | ast.For):
        raise CannotPatch("the tensor that is split needs a variable of its own")
    name = _unused_name(scope_of(source, whole), "whole")
    text = source.segment(whole)
    text = f"({text})" if whole.lineno != whole.end_lineno else text
    return name, [source.before_statement(statement, f"{name} = {text}")]


def _operand(source: Source, node: ast.expr) -> str:
    is_tight = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Constant)
    is_one_line = node.lineno == node.end_lineno
    return source.segment(node) if is_tight and is_one_line else f"({source.segment(node)})"


def _unused_name(region: ast.AST, *wishes: str) -> str:
    taken = names_in(region) | {arg.arg for arg in ast.walk(region) if isinstance(arg, ast.arg)}
    numbered = (f"{wishes[-1]}_{number}" for number in count(2))
    return next(name for names in (wishes, numbered) for name in names if name not in taken)
