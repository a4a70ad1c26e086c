"""Restricts a backward pass with `inputs=`, so that it leaves some weights' gradients alone.

In a GAN or an actor-critic method, one network's loss runs through the other network. The gradient
that it leaves there does no harm after that network's step, but ahead of the step it is trained on.
"""

from __future__ import annotations

import ast

from ....ir.loop import Role, Tensors, Variable
from ..fixes import CannotPatch, Edit
from .frame import Frame
from .statements import (
    block_of,
    contains,
    enclosing,
    loops_around,
    method_calls,
    names_bound,
    names_read,
    overlapping,
    quoted,
)

_HOLDS_WEIGHTS = Role.MODULE, Role.TENSOR, Role.OPTIMIZER


def restriction(frame: Frame, stepped: Tensors) -> tuple[Edit, str]:
    """The `inputs=` that leaves out the `stepped` weights, and the names of those that it keeps."""
    call, source = frame.backward_call(), frame.source
    if not frame.loop.accepts_inputs:
        raise CannotPatch("a reentrant checkpoint refuses `inputs=`")
    if any(keyword.arg in ("inputs", None) for keyword in call.keywords):
        raise CannotPatch("the backward pass chooses its inputs already")
    chosen = _covering(frame, stepped)
    items = [_weights_of(name, variable) for name, variable in chosen.items()]
    text = f"inputs=[{', '.join(items)}]"
    if len(items) == 1 and items[0].startswith("*["):
        text = f"inputs={items[0][1:]}"
    elif len(items) == 1 and items[0].startswith("*"):
        text = f"inputs=list({items[0][1:]})"

    closing = source.end(call) - 1
    arguments = [*call.args, *call.keywords]
    if call.keywords or (arguments and source.text[:closing].rstrip().endswith(",")):
        closing = max(map(source.end, arguments))
    edit = Edit(source.file, closing, closing, f", {text}" if arguments else text)
    return edit, " and ".join(f"`{name}`" for name in chosen)


def _covering(frame: Frame, stepped: Tensors) -> dict[str, Variable]:
    """Few variables that hold every other weight which the pass trains, and no stepped one."""
    loop = frame.loop
    named = frozenset().union(*(variable.trains for variable in loop.variables.values()))
    needed = (loop.reached & (loop.parameters | named)) - stepped
    if not needed:
        raise CannotPatch("the loss trains only the weights that were stepped")
    # Another iteration may take a branch that reaches more of the same optimizer's weights.
    for variable in loop.variables.values():
        if variable.role is Role.OPTIMIZER and variable.trains & needed:
            if variable.trains & stepped:
                raise CannotPatch("two optimizers share the weights that were stepped")
            needed |= variable.trains
    usable = {
        name: variable
        for name, variable in loop.variables.items()
        if variable.role in _HOLDS_WEIGHTS and not variable.holds & stepped
    }
    in_use = names_read(frame.source.parents[enclosing(frame.source, frame.backward)[-1]])

    def rank(name: str) -> tuple[bool, int, bool, int]:
        variable = usable[name]
        is_new_here = not overlapping([name], in_use)
        return (
            variable.role is Role.OPTIMIZER,
            -len(variable.trains & needed),
            is_new_here,
            len(name),
        )

    chosen = {}
    while needed:
        name = min((name for name in usable if usable[name].trains & needed), key=rank, default="")
        if not name:
            raise CannotPatch("no variable here holds the weights that this loss trains")
        chosen[name] = usable[name]
        needed -= usable[name].trains
    return chosen


def _weights_of(name: str, variable: Variable) -> str:
    """An item for a list display, which gives the variable's weights."""
    if variable.role is Role.TENSOR:
        return name
    condition = " if p.requires_grad" if variable.has_frozen else ""
    if variable.role is Role.OPTIMIZER:
        return f'*[p for group in {name}.param_groups for p in group["params"]{condition}]'
    if variable.has_frozen:
        return f"*[p for p in {name}.parameters(){condition}]"
    return f"*{name}.parameters()"


def is_cleared_unused(frame: Frame, stepped: Tensors) -> bool:
    """Whether the gradient that the pass leaves on the `stepped` weights is always thrown away.

    Raises:
        CannotPatch: The gradient is used: a later step of the same iteration trains on it.
    """
    source, outer = frame.source, enclosing(frame.source, frame.backward)
    loops = loops_around(source, frame.backward)
    body = loops[0].body if loops else block_of(source, outer[-1])
    simple = [node for top in body for node in ast.walk(top) if isinstance(node, ast.Expr)]
    statements = sorted({*simple, *frame.writes}, key=source.start)
    later = [node for node in statements if source.start(node) >= source.end(frame.backward)]
    next_time = [node for node in statements if source.end(node) <= source.start(frame.backward)]
    for statement in later + next_time:
        held = _held_with_headers(frame, statement)
        if statement in frame.writes and held & stepped:
            return False
        if any(method_calls(statement, "zero_grad")) and _always_runs(frame, statement):
            stepped -= held
        elif statement in later and held & stepped and _uses_gradients(statement):
            return False
        elif statement in later and _is_step(frame, statement) and held & stepped:
            raise CannotPatch(f"{quoted(statement)} trains the stepped weights on this loss too")
    return not stepped


def _held_with_headers(frame: Frame, statement: ast.stmt) -> Tensors:
    """In `for opt in optimizers: opt.step()`, the statement reaches all that the list holds."""
    iterated = [
        loop.iter
        for loop in loops_around(frame.source, statement)
        if isinstance(loop, ast.For)
        and overlapping(names_read(statement), names_bound(loop.target))
    ]
    return frame.held_by(statement, *iterated)


def _uses_gradients(statement: ast.stmt) -> bool:
    """Whether it may read gradients, as `clip_grad_norm_` over several networks does."""
    return any("grad" in name and "zero_grad" not in name for name in names_read(statement))


def _is_step(frame: Frame, statement: ast.stmt) -> bool:
    """Whether it steps an optimizer, unlike a scheduler's `step`."""
    roles = {frame.variable(name).role for name in names_read(statement)}
    return any(method_calls(statement, "step")) and bool(roles & {Role.OPTIMIZER, Role.SEQUENCE})


def _always_runs(frame: Frame, statement: ast.stmt) -> bool:
    """Whether it runs under no condition but those of the step, when it comes before that."""
    conditions = [node for node in enclosing(frame.source, statement) if isinstance(node, ast.If)]
    return all(contains(node, [*frame.writes, frame.backward]) for node in conditions)
