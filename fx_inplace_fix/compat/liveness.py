"""Whether code may read a variable again, on any path and not only on the one that was traced."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import Any

_ENDS = "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"
_ALWAYS_JUMPS = "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"


def is_read_later(code: CodeType, offset: int, name: str) -> bool:
    if name in code.co_cellvars or name in code.co_freevars:
        return True
    instructions, positions, handlers = _decoded(code)
    pending, seen = [max(p for at, p in positions.items() if at <= offset) + 1], set()
    while pending:
        position = pending.pop()
        if position in seen or position >= len(instructions):
            continue
        seen.add(position)
        instruction = instructions[position]
        use = _use_of(instruction, name)
        if use == "LOAD":
            return True
        if use == "STORE":
            continue
        pending += [positions[h.target] for h in handlers if h.start <= instruction.offset < h.end]
        if instruction.opname in _ENDS:
            continue
        if instruction.opcode in dis.hasjrel:
            pending.append(positions[instruction.argval])
        if instruction.opname not in _ALWAYS_JUMPS:
            pending.append(position + 1)
    return False


@lru_cache(maxsize=64)
def _decoded(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int], list[Any]]:
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    positions = {step.offset: position for position, step in enumerate(instructions)}
    return instructions, positions, bytecode.exception_entries


def _use_of(instruction: dis.Instruction, name: str) -> str | None:
    """Python 3.13 joins two loads or stores into one instruction, such as STORE_FAST_LOAD_FAST."""
    if instruction.opcode not in dis.haslocal:
        return None
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    verb = next((verb for verb, used in zip(verbs, names) if used == name), None)
    return "STORE" if verb == "DELETE" else verb
