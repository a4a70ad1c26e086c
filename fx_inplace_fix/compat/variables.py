"""What CPython's frames and bytecode, and a module's registries, say about variables."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_ENDS = "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"
_ALWAYS_JUMPS = "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"
_VARIABLE_KINDS = "FAST", "NAME", "GLOBAL", "DEREF"


def locals_of(frame: FrameType) -> dict[str, object]:
    """The local variables of a running frame. Reading them keeps none of them alive."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 a function's frame keeps the snapshot, and with it tensors that the code
    # has let go of. The three references are the frame's, ours and the argument's: with a fourth,
    # the code has called `locals()`, and still uses the result.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(snapshot) == 3:
        snapshot.clear()
    return variables


def as_module_attributes(state: dict[str, Any]) -> dict[str, object]:
    """The attributes that code sees on the module whose `__dict__` is `state`."""
    attributes = {name: value for name, value in state.items() if name not in _MODULE_INTERNALS}
    for registry in ("_modules", "_parameters", "_buffers"):
        attributes.update(state.get(registry, {}).items())
    return attributes


def is_read_later(code: CodeType, offset: int, name: str) -> bool:
    """Whether some path from `offset` reads the variable `name` before it assigns it."""
    following = _following(code, offset, lambda step: _use_of(step, name) is not None)
    return any(_use_of(step, name) == "LOAD" for step in following)


def is_in_loop(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` can run again in the same call."""
    own = max(step.offset for step in dis.get_instructions(code) if step.offset <= offset)
    return any(step.offset == own for step in _following(code, offset, lambda step: False))


def stores_of(code: CodeType, name: str, is_attribute: bool) -> list[int]:
    """The offsets at which `code` assigns the variable or attribute `name`, or an item of it."""
    steps = list(dis.get_instructions(code))
    item_stores = [step for step in steps if step.opname in ("STORE_SUBSCR", "STORE_SLICE")]
    offsets = []
    for step in steps:
        if is_attribute:
            verb, _, kind = step.opname.partition("_")
            use = verb if kind == "ATTR" and step.argval == name else None
        else:
            use = _use_of(step, name)
        if use == "STORE":
            offsets.append(step.offset)
        elif use == "LOAD":
            offsets += [store.offset for store in item_stores if _start(store) == _start(step)]
    return offsets


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _following(
    code: CodeType, offset: int, is_last: Callable[[dis.Instruction], bool]
) -> Iterator[dis.Instruction]:
    """The instructions that may run after `offset`, on each path as far as `is_last`."""
    steps = list(dis.get_instructions(code))
    positions = {step.offset: position for position, step in enumerate(steps)}
    pending = [max(position for at, position in positions.items() if at <= offset) + 1]
    seen = set()
    while pending:
        position = pending.pop()
        if position in seen or position >= len(steps):
            continue
        seen.add(position)
        step = steps[position]
        yield step
        if is_last(step) or step.opname in _ENDS:
            continue
        if step.opcode in dis.hasjrel:
            pending.append(positions[step.argval])
        if step.opname not in _ALWAYS_JUMPS:
            pending.append(position + 1)


def _use_of(step: dis.Instruction, name: str) -> str | None:
    """Python 3.13 joins two loads or stores into one instruction, such as STORE_FAST_LOAD_FAST."""
    words = step.opname.split("_")
    if not set(words) & set(_VARIABLE_KINDS):
        return None
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
    verb = next((verb for verb, used in zip(verbs, names) if used == name), None)
    return "STORE" if verb == "DELETE" else verb
