"""What the traces know about Python's bytecode, which changes with each release (3.11 to 3.15)."""

from __future__ import annotations

import dis
import inspect
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

from torch import nn

# Stands for an argument that cannot be known without running code.
UNREADABLE = object()

# The instructions whose effects the tracer accounts for. A new one may read or write any state.
KNOWN_INSTRUCTIONS = frozenset(
    """
    BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP
    BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TUPLE CALL CALL_FUNCTION_EX CALL_INTRINSIC_1
    CALL_INTRINSIC_2 CALL_KW CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE
    COPY COPY_FREE_VARS DELETE_ATTR DELETE_DEREF DELETE_FAST DELETE_SUBSCR DICT_MERGE DICT_UPDATE
    END_FOR END_SEND FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_ITER GET_LEN
    GET_YIELD_FROM_ITER IS_OP JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD
    JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE
    LOAD_ASSERTION_ERROR LOAD_ATTR LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF
    LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_GLOBAL LOAD_METHOD
    LOAD_SMALL_INT LOAD_SPECIAL LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_KEYS
    MATCH_MAPPING NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_FALSE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_TRUE
    POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_IF_TRUE POP_TOP PRECALL PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME
    RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE
    STORE_ATTR STORE_DEREF STORE_FAST STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNARY_INVERT
    UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE
    """.split()  # noqa: SIM905
)

_JOINED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_LOADS_LOCAL = "LOAD_FAST", "LOAD_DEREF"
_LOADS_VARIABLE = (*_LOADS_LOCAL, "LOAD_NAME", "LOAD_GLOBAL")
# These put another route to the same tensor on the stack, or may.
_HANDS_ON = "LOAD_ATTR", "LOAD_METHOD", "BINARY_SUBSCR", "BINARY_SLICE"


class Operation(NamedTuple):
    """One instruction, in a form that is the same on all supported Pythons."""

    name: str
    argument: object
    offset: int
    effect: int
    """How much it grows the stack."""
    takes_name: bool
    """Whether `argument` names an attribute or a global."""
    is_branch: bool
    """Whether it jumps, or is jumped to."""
    raw: dis.Instruction

    @property
    def loads_callee(self) -> bool:
        """Whether it loads a global that is then called, and not passed on as a value."""
        return self.name == "LOAD_GLOBAL" and self.effect == 2

    @property
    def is_augmented_operator(self) -> bool:
        return self.name == "BINARY_OP" and self.raw.argrepr.endswith("=")


@lru_cache(maxsize=256)
def steps_of(code: CodeType) -> list[Operation]:
    return list(_decode(code))


def _decode(code: CodeType) -> Iterator[Operation]:
    for raw in dis.get_instructions(code):
        is_branch = raw.is_jump_target or raw.opcode in dis.hasjrel
        if raw.opname in _JOINED:
            for name, variable in zip(_JOINED[raw.opname], raw.argval):
                effect = 1 if name == "LOAD_FAST" else -1
                yield Operation(name, variable, raw.offset, effect, False, is_branch, raw)
        elif raw.opname != "EXTENDED_ARG":
            effect, takes_name = dis.stack_effect(raw.opcode, raw.arg), raw.opcode in dis.hasname
            # Python 3.15 loads `None`, `True` and the like as it loads the builtin `any`.
            is_literal = raw.opname == "LOAD_COMMON_CONSTANT" and not callable(raw.argval)
            name = "LOAD_CONST" if is_literal else raw.opname
            yield Operation(name, raw.argval, raw.offset, effect, takes_name, is_branch, raw)


def _position_of(steps: list[Operation], offset: int) -> int:
    """A frame that waits for a call may point into the cache entries after the instruction."""
    return bisect_right(steps, offset, key=lambda step: step.offset) - 1


def updated_variables(code: CodeType) -> set[str]:
    """The local variables on the left of a `+=` or its kin."""
    stores = (b for a, b in pairwise(steps_of(code)) if a.is_augmented_operator)
    return {str(store.argument) for store in stores if store.name in ("STORE_FAST", "STORE_DEREF")}


def arguments_of_call(frame: FrameType) -> list[object]:
    """The positional arguments of the call that `frame` is making, or [] if they are unpacked.

    A profile function is told which builtin is called, but not with what. So constants, variables
    and plain attributes are looked up again: `getattr(self.cfg, name, f(x))` gives the
    configuration, the name and `UNREADABLE`.
    """
    steps = steps_of(frame.f_code)
    end = _position_of(steps, frame.f_lasti)
    if steps[end].name not in ("CALL", "PRECALL"):
        return []
    count = steps[end].raw.arg or 0
    end -= steps[end - 1].name == "PRECALL"
    arguments: list[object] = []
    for _ in range(count):
        start, depth = end, 0
        while depth < 1:
            start -= 1
            if steps[start].is_branch or steps[start + 1].is_branch:
                return []
            depth += steps[start].effect
        arguments.insert(0, _read(frame, steps[start:end]))
        end = start
    return arguments


def _read(frame: FrameType, expression: list[Operation]) -> object:
    first, *rest = expression
    value: object = UNREADABLE
    if first.name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        value = first.argument
    elif first.name.startswith(_LOADS_LOCAL):
        value = frame.f_locals.get(str(first.argument), UNREADABLE)
    elif first.name == "LOAD_GLOBAL":
        value = frame.f_globals.get(str(first.argument), UNREADABLE)
    for step in rest:
        if step.name != "LOAD_ATTR" or value is UNREADABLE:
            return UNREADABLE
        value = _plain_attribute(value, str(step.argument))
    return value


def _plain_attribute(owner: object, name: str) -> object:
    found = inspect.getattr_static(owner, name, UNREADABLE)
    if found is UNREADABLE and issubclass(type(owner), nn.Module):
        return getattr(owner, name, UNREADABLE)  # A parameter, a buffer or a child.
    return UNREADABLE if hasattr(type(found), "__get__") else found


def waiting_variables(code: CodeType, offset: int) -> set[str]:
    """The variables whose values wait on the stack while the instruction at `offset` runs.

    In `x + f(x)`, the first `x` waits during the call. In `g(x) + f(x)`, it is used up by then.
    """
    steps = steps_of(code)
    running = _position_of(steps, offset)
    waiting = set()
    for position, load in enumerate(steps[:running]):
        if load.name.startswith(_LOADS_VARIABLE):
            later = range(position + 1, len(steps))
            user = next((i for i in later if _uses_up(steps[i], load)), position)
            if user > running and not _encloses(steps[running], load):
                waiting.add(str(load.argument))
    return waiting


def _uses_up(step: Operation, load: Operation) -> bool:
    hands_on = step.name in _HANDS_ON or step.raw.argrepr == "[]"
    return not hands_on and step.raw.positions != load.raw.positions and _encloses(step, load)


def _encloses(outer: Operation, inner: Operation) -> bool:
    """Whether the source of `outer` contains the source of `inner`."""
    a, b = outer.raw.positions, inner.raw.positions
    if a is None or b is None or None in a or None in b:
        return False
    starts_before = (a.lineno, a.col_offset) <= (b.lineno, b.col_offset)
    return starts_before and (b.end_lineno, b.end_col_offset) <= (a.end_lineno, a.end_col_offset)
