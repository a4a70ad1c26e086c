"""The edit `inplace=False`, at the call that makes a layer."""

from __future__ import annotations

import ast
from collections import defaultdict

from ...ir.trace import OpRecord
from .constructors import Constructor
from .fixes import CannotPatch
from .lines import Lines
from .proposals import Proposal, propose
from .static.project import Function, Node
from .static.trees import arguments_for, called_name, defaults_of, is_self, root_of, scope_of
from .visibility import doubt_about_writes, first_doubt


def turn_flag_off(lines: Lines, op: OpRecord) -> Proposal:
    constructors = lines.constructors.of(op.callee)
    if not constructors:
        raise CannotPatch("the line that makes this layer was not found")
    return lines.once(_proposal, tuple(constructors))


def has_option(lines: Lines, op: OpRecord) -> bool:
    """Whether the layer's `inplace` comes from an option, and not from a plain `True`."""
    return any(not isinstance(made.flag, ast.Constant) for made in lines.constructors.of(op.callee))


def _proposal(lines: Lines, constructors: tuple[Constructor, ...]) -> Proposal:
    literals: list[Node] = []
    affected, note = list(constructors), ""
    for made in constructors:
        affected += lines.constructors.sharing_flag[made.flag]
        if isinstance(made.flag, ast.Constant):
            literals.append(Node(made.source, made.flag))
        elif option := _option_behind(lines, made):
            literals += option[0]
            affected += option[1]
        else:
            literals.append(Node(made.source, made.flag))
            note = f" It then ignores `{ast.unparse(made.flag)}`."
    doubt = first_doubt(_doubt_about_layer(lines, made) for made in dict.fromkeys(affected))
    edits = [source.replace(literal, "False") for source, literal in literals]
    name = ast.unparse(constructors[0].call.func)
    return propose(f"Call `{name}` with `inplace=False`.{note}", edits, doubt)


def _option_behind(lines: Lines, made: Constructor) -> tuple[list[Node], list[Constructor]] | None:
    """For `nn.ReLU(inplace=inplace)`: each `True` that sets the option, and the layers that get it.

    It is None if the option does anything else, or gets anything but constants.
    """
    source, function = made.source, scope_of(made.source, made.call)
    name = getattr(made.flag, "id", "")
    if not isinstance(function, Function) or name not in defaults_of(function):
        return None
    layers = []
    for use in (n for n in ast.walk(function) if isinstance(n, ast.Name) and n.id == name):
        call = next((n for n in source.ancestors(use) if not isinstance(n, ast.keyword)), None)
        if not isinstance(call, ast.Call) or not lines.program.is_flag(call, use):
            return None
        layers.append(Constructor(source, call, use))
    default = defaults_of(function)[name]
    values = [Node(source, default)] if default else []
    calls = lines.program.calls_of(source, function)
    for caller in calls.found:
        values += [Node(caller.source, a) for a in arguments_for(function, name, caller.node)]
    if calls.is_partial or not all(isinstance(value, ast.Constant) for _, value in values):
        return None
    literals = [each for each in values if getattr(each.node, "value", False)]
    return (literals, layers) if literals else None


def _doubt_about_layer(lines: Lines, made: Constructor) -> str | None:
    """Every call of every layer from this line must do without its write."""
    writers = lines.once(_writers_by_constructor)
    unknown = writers.get(called_name(made.call), [])
    try:
        doubt = doubt_about_writes(lines, writers.get(made.call, []) + unknown)
    except CannotPatch:
        raise CannotPatch("another use of this layer needs its write") from None
    if not all(op.has_twin for op in writers.get(made.call, [])):
        return "out of place, the layer may draw other random numbers on this device"
    if _uses_flag_later(lines, made):
        return "other code reads or sets the layer's `inplace`"
    return doubt or lines.program.who_sees_layer(made.source, made.call)


def _writers_by_constructor(lines: Lines) -> dict[ast.Call | str, list[OpRecord]]:
    """The traced calls of in-place layers. Those with no known constructor go by their class."""
    found: dict[ast.Call | str, list[OpRecord]] = defaultdict(list)
    for op in lines.trace_of:
        if op.is_layer and op.writes and getattr(op.callee, "inplace", False):
            constructors = lines.constructors.of(op.callee)
            for made in constructors:
                found[made.call].append(op)
            if not constructors:
                found[op.name].append(op)
    return found


def _uses_flag_later(lines: Lines, made: Constructor) -> bool:
    """Whether the file reads a part's flag, as `self.relu.inplace`, or turns some flag on."""
    for use in lines.program.project.names(made.source).attributes.get("inplace", ()):
        if not is_self(use.value):
            value = getattr(made.source.parents[use], "value", None)
            turns_on = isinstance(use.ctx, ast.Store) and getattr(value, "value", True)
            if turns_on or (isinstance(use.ctx, ast.Load) and is_self(root_of(use))):
                return True
    return False
