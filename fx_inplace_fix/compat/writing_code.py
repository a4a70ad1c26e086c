"""Reads from a function's bytecode whether it may write to a tensor."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_WRITING_KEYWORDS = frozenset({"out", "inplace"})


def may_write(function: Any, owner: type, is_followed: Callable[[str], bool]) -> bool:
    """Looks at `function`, and at the functions that it names in files that `is_followed` admits.

    Those may be globals, members of an imported module, closure variables, or methods of `owner`
    and of the classes that it names.
    """
    pending, seen = [function], set()
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else function
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        for code in (
            _codes_in(function.__code__) if is_followed(function.__code__.co_filename) else ()
        ):
            if _writes(code):
                return True
            pending += _named_by(code, function, owner)
    return False


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _writes(code: CodeType) -> bool:
    if any(name.endswith("_") and not name.startswith("__") for name in code.co_names):
        return True
    tuples = (constant for constant in code.co_consts if isinstance(constant, tuple))
    if any(not _WRITING_KEYWORDS.isdisjoint(names) for names in tuples):
        return True
    return any(
        step.opname in ("STORE_SUBSCR", "STORE_SLICE")
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(code)
    )


def _named_by(code: CodeType, function: FunctionType, owner: type) -> list[Any]:
    found = [function.__globals__.get(name) for name in code.co_names]
    found += inspect.getclosurevars(function).nonlocals.values() if function.__closure__ else ()
    modules = [vars(value) for value in found if isinstance(value, ModuleType)]
    found += [table.get(name) for table in modules for name in code.co_names]
    classes = [owner, *(value for value in found if isinstance(value, type))]
    return found + [getattr(cls, name, None) for cls in classes for name in code.co_names]
