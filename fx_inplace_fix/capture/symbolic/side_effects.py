"""Looks at each Python frame before it runs, and stops at what a graph could not repeat."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Callable
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from ...compat.torch_private import torch_function_off
from ...ir.site import Owner, Place, is_ours, owner_of, path_in_torch, place_at, place_of, spot
from .allowed import is_pure_builtin, is_trusted
from .proxies import is_proxy
from .result import Untraceable
from .state_tracker import StateTracker
from .watch import Watch

_FORBIDDEN = {
    "STORE_GLOBAL": "it sets a global",
    "DELETE_GLOBAL": "it deletes a global",
    "IMPORT_NAME": "it imports a module",
    "MATCH_CLASS": "it matches on a type",
    "MATCH_SEQUENCE": "it matches on a sequence",
}
_CATCHES = "it handles exceptions"
_UNNAMED_READS = frozenset({"__dict__", "__getattribute__", "attrgetter", "methodcaller"})
_MUTATORS = frozenset(
    [
        "append",
        "extend",
        "insert",
        "pop",
        "popitem",
        "remove",
        "clear",
        "sort",
        "reverse",
        "update",
        "setdefault",
        "add",
    ]
)
# These look at every table of a module, which would make each of its tensors a precondition.
_LOOKUPS = frozenset({"Module.__getattr__", "Module.__setattr__"})


class SideEffectCheck(Watch):
    def __init__(self, tracker: StateTracker, shims: dict[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.tracker = tracker
        self.shims = shims
        self.shimmed: list[tuple[dict[str, Any], str]] = []
        self.admitted: dict[tuple[int, int], CodeType] = {}
        self.identity_tests: dict[str, Place | None] = {}
        """By the name on the right of `is`."""
        self.mutation: Place | None = None
        self.item_store: Place | None = None
        self.attribute_store: Place | None = None
        self.asked_about_autocast = False

    def __exit__(self, *error: object) -> None:
        # Python drops a profile function that raises, even if the model then catches the error.
        was_dropped = sys.getprofile() != self.on_event
        super().__exit__()
        for table, name in self.shimmed:
            del table[name]
        if was_dropped and error[0] is None:
            raise Untraceable("it catches every exception, or runs a profiler")

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        super().on_event(frame, event, function)
        key = id(frame.f_code), id(frame.f_globals)
        if event == "call" and key not in self.admitted:
            self.admitted[key] = frame.f_code
            if not is_ours(frame.f_code.co_filename):
                with torch_function_off():
                    self._admit(frame)
        elif event == "c_call" and not is_ours(frame.f_code.co_filename):
            self._admit_builtin(frame, function)

    def _admit(self, frame: FrameType) -> None:
        """Follows all that the frame's code names."""
        code = frame.f_code
        self.tracker.enter(code)
        if is_trusted(code):
            for name in () if code.co_qualname in _LOOKUPS else code.co_names:
                self.tracker.use(name, None)
            return
        if owner_of(code.co_filename) in (Owner.TORCH, Owner.PLUMBING):
            name = getattr(frame.f_locals.get("fn"), "__name__", code.co_name)  # Past a decorator.
            raise Untraceable(f"it calls `{name}`", place_of(spot(frame)))
        if code.co_name == "__exit__":
            raise Untraceable(_CATCHES, place_of(spot(frame)))
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        for previous, instruction in pairwise(instructions):
            self._admit_instruction(frame, instruction, previous)

    def _admit_instruction(
        self, frame: FrameType, instruction: dis.Instruction, previous: dis.Instruction
    ) -> None:
        operation, name = instruction.opname, instruction.argval
        at = frame.f_code, instruction.offset
        if operation in _FORBIDDEN:
            raise Untraceable(_FORBIDDEN[operation], place_at(*at))
        if previous.opname == "PUSH_EXC_INFO" and operation != "WITH_EXCEPT_START":
            raise Untraceable(_CATCHES, place_at(*at))  # Any `except` or `finally`.
        if instruction.opcode in dis.hasname and name in _UNNAMED_READS:
            raise Untraceable(f"it reads attributes through `{name}`", place_at(*at))
        if operation == "IS_OP" and previous.argrepr != "None":
            # Two proxies may stand for one tensor, as after a `contiguous()` that did nothing.
            if previous.opname not in ("LOAD_CONST", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF"):
                raise Untraceable("it tests whether two values are one object", place_at(*at))
            self.identity_tests[str(previous.argval)] = place_at(*at)
        elif operation == "STORE_SUBSCR":
            self.item_store = self.item_store or place_at(*at)
        elif operation == "LOAD_GLOBAL":
            table = frame.f_globals
            if name not in table and name in self.shims:
                table[name] = self.shims[name]
                self.shimmed.append((table, name))
            elif name not in table or table[name] is not self.shims.get(name):
                self.tracker.read_global(table, name, at)
        elif instruction.opcode in dis.hasname:
            self.tracker.use(name, at, stores=operation == "STORE_ATTR")
            if operation == "STORE_ATTR":
                self.attribute_store = place_at(*at)

    def _admit_builtin(self, frame: FrameType, function: Any) -> None:
        name = function.__name__
        if name in _MUTATORS and id(function.__self__) in self.tracker.seen:
            self.mutation = self.mutation or place_of(spot(frame))
        self.asked_about_autocast |= "autocast" in name
        file = frame.f_code.co_filename
        if name == "warn" and owner_of(file) is not Owner.TORCH:
            raise Untraceable("it issues a warning", place_of(spot(frame)))
        if name in ("format", "format_map") and isinstance(function.__self__, str):
            for attribute in re.findall(r"\.(\w+)", function.__self__):
                self.tracker.use(attribute, None)
        if frame.f_code is Tensor.__hash__.__code__:
            self._admit_key(frame.f_locals["self"], frame.f_back)
        if is_pure_builtin(function):
            return
        if owner_of(file) is Owner.TORCH and (
            path_in_torch(file) == "_ops.py" or name in ("id", "hash", "vars")
        ):
            return
        raise Untraceable(f"it calls `{name}`", place_of(spot(frame)))

    def _admit_key(self, tensor: Tensor, caller: FrameType | None) -> None:
        """A set or a dict tells tensors apart by identity, which proxies do not keep."""
        if caller and not is_ours(caller.f_code.co_filename) and not is_trusted(caller.f_code):
            if is_proxy(tensor):
                raise Untraceable("it uses a tensor as a key", place_of(spot(caller)))
            self.tracker.pin(tensor)
