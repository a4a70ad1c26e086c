"""Looks at each Python frame before it runs, and stops at what a graph could not repeat."""

from __future__ import annotations

import re
import sys
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

from torch import Tensor

from ...compat import tracing
from ...compat.bytecode import KNOWN_INSTRUCTIONS, Operation, steps_of
from ...compat.torch_private import torch_function_off
from ...effects.calls import Op
from ...ir.hazard import Obstacle
from ...ir.site import (
    Owner,
    Place,
    is_model_code,
    is_ours,
    owner_of,
    path_in_torch,
    place_at,
    place_of,
    spot,
)
from .allowed import is_part_of_tracer, is_pure_builtin, is_trusted
from .proxies import is_proxy
from .reflection import REFLECTIVE, Reflection
from .result import Untraceable
from .shims import PrivateGlobals
from .state_tracker import StateTracker
from .watch import Watch

_FORBIDDEN = {
    "STORE_GLOBAL": "forward sets a global",
    "DELETE_GLOBAL": "forward deletes a global",
    "IMPORT_NAME": "forward imports a module",
    "MATCH_CLASS": "forward matches on a type",
    "MATCH_SEQUENCE": "forward matches on a sequence",
}
_CATCHES = "forward handles exceptions"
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


_COMPILER_QUESTIONS = frozenset({"is_compiling", "is_dynamo_compiling", "is_exporting"})


class SideEffectCheck(Watch):
    """Admits each function on its first call, and tells the state tracker what its code names."""

    def __init__(self, tracker: StateTracker, private_globals: PrivateGlobals) -> None:
        super().__init__()
        self.tracker, self.globals = tracker, private_globals
        self.reflection = Reflection(tracker)
        self.admitted: dict[tuple[int, int], CodeType] = {}
        self.identity_tests: dict[str, Place | None] = {}
        """By the name on the right of `is`."""
        self.mutation: Place | None = None
        self.item_store: Place | None = None
        self.attribute_store: Place | None = None
        self.asked_about_autocast = False
        self.compiler_question: Obstacle | None = None

    def __exit__(self, *error: object) -> None:
        # Python drops a profile function that raises, even if the model then catches the error.
        was_dropped = sys.getprofile() != self.on_event
        super().__exit__()
        if was_dropped and error[0] is None:
            raise Untraceable("forward catches every exception, or runs a profiler")

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        super().on_event(frame, event, function)
        code = frame.f_code
        if event == "call":
            if (id(code), id(frame.f_globals)) not in self.admitted:
                self.admitted[id(code), id(frame.f_globals)] = code
                with torch_function_off():
                    self._admit(frame)
            if code.co_name in _COMPILER_QUESTIONS or code is tracing.PARAMETER_TEST:
                self._admit_question(frame)
        elif event == "c_call" and not is_ours(code.co_filename):
            self._admit_builtin(frame, function)
        elif function is isinstance and is_model_code(code.co_filename):
            self.testing_type = False

    def _admit(self, frame: FrameType) -> None:
        """Follows all that the frame's code names."""
        code = frame.f_code
        if is_ours(code.co_filename):
            if not is_part_of_tracer(code):
                reason = "forward calls converted code, which runs its own repairs"
                raise Untraceable(reason, place_of(spot(frame)))
            return
        self.tracker.enter(code)
        if is_trusted(code):
            self._admit_trusted(frame)
            return
        if owner_of(code.co_filename) in (Owner.TORCH, Owner.PLUMBING):
            raise Untraceable(f"forward uses `{_public_name(frame)}`", place_of(spot(frame)))
        if code.co_name == "__exit__":
            raise Untraceable(_CATCHES, place_of(spot(frame)))
        steps = steps_of(code)
        for position in range(1, len(steps)):
            self._admit_step(frame, steps, position)

    def _admit_trusted(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_filename == tracing.PARAMETRIZE_FILE and tracing.caches_parametrizations():
            raise Untraceable("forward runs under `parametrize.cached()`", place_of(spot(frame)))
        self.tracker.read_switches(frame.f_globals, code)
        for name in () if code.co_qualname in _LOOKUPS else code.co_names:
            self.tracker.use(name, None)

    def _admit_question(self, frame: FrameType) -> None:
        """Torch's own code may ask these too, and then gives the same results either way."""
        caller = frame.f_back
        if caller is None or not is_model_code(caller.f_code.co_filename):
            return
        if frame.f_code is tracing.PARAMETER_TEST:
            with torch_function_off():
                self.reflection.tests_for_parameter(frame)
        elif owner_of(frame.f_code.co_filename) is Owner.TORCH:
            # No precondition can hold the answer: the compiler folds the call into a constant.
            reason = f"forward asks `{frame.f_code.co_name}()`, which a graph would answer for good"
            self.compiler_question = Obstacle(reason, place_of(spot(frame)))

    def _admit_step(self, frame: FrameType, steps: list[Operation], position: int) -> None:
        previous, step = steps[position - 1 : position + 1]
        operation, name = step.name, str(step.argument) if step.takes_name else ""
        at = frame.f_code, step.offset
        if operation in _FORBIDDEN:
            raise Untraceable(_FORBIDDEN[operation], place_at(*at))
        if previous.name == "PUSH_EXC_INFO" and operation != "WITH_EXCEPT_START":
            raise Untraceable(_CATCHES, place_at(*at))  # Any `except` or `finally`.
        if operation not in KNOWN_INSTRUCTIONS:
            reason = f"forward uses Python syntax that the tracer does not follow ({operation})"
            raise Untraceable(reason, place_at(*at))
        if name in _UNNAMED_READS:
            raise Untraceable(f"forward reads attributes through `{name}`", place_at(*at))
        if operation == "IS_OP" and previous.raw.argrepr != "None":
            self._admit_identity_test(previous, place_at(*at))
        elif operation in ("STORE_SUBSCR", "STORE_SLICE"):
            self.item_store = self.item_store or place_at(*at)
        elif operation == "LOAD_GLOBAL":
            table = self.globals.original_of(frame.f_globals)
            if name in REFLECTIVE and name not in table:
                self.reflection.names_builtin(frame, step, steps[position + 1 : position + 3])
            self.tracker.read_global(table, name, at)
        elif name:
            self.tracker.use(name, at, stores=operation == "STORE_ATTR")
            if operation == "STORE_ATTR":
                self.attribute_store = place_at(*at)

    def _admit_identity_test(self, right: Operation, place: Place) -> None:
        """Two proxies may stand for one tensor, as after a `contiguous()` that did nothing."""
        if right.name == "LOAD_COMMON_CONSTANT":  # Python 3.14 checks for the real `any` or `all`.
            return
        if right.name not in ("LOAD_CONST", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF"):
            raise Untraceable("forward tests whether two values are one object", place)
        self.identity_tests[str(right.argument)] = place

    def _admit_builtin(self, frame: FrameType, function: BuiltinFunctionType) -> None:
        name = function.__name__
        if name in _MUTATORS and id(function.__self__) in self.tracker.seen:
            self.mutation = self.mutation or place_of(spot(frame))
        self.asked_about_autocast |= "autocast" in name
        if function is tracing.is_jit_tracing:
            self.tracker.depend_on(function)
        file = frame.f_code.co_filename
        if is_model_code(file):
            self._admit_reflection(frame, function)
        if name == "warn" and owner_of(file) is not Owner.TORCH:
            raise Untraceable("forward issues a warning", place_of(spot(frame)))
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
        raise Untraceable(f"forward calls `{name}`", place_of(spot(frame)))

    def _admit_reflection(self, frame: FrameType, function: Op) -> None:
        if function is isinstance:
            self.reflection.tests_instance(frame)
            self.testing_type = True
        elif function is getattr or function is hasattr:
            with torch_function_off():
                self.reflection.looks_up_attribute(frame)

    def _admit_key(self, tensor: Tensor, caller: FrameType | None) -> None:
        """A set or a dict tells tensors apart by identity, which proxies do not keep."""
        if caller and not is_ours(caller.f_code.co_filename) and not is_trusted(caller.f_code):
            if is_proxy(tensor):
                raise Untraceable("forward uses a tensor as a key", place_of(spot(caller)))
            self.tracker.pin(tensor)


def _public_name(frame: FrameType) -> str:
    """`warnings.catch_warnings` for a frame of its `__init__`, and likewise past a decorator."""
    wrapped = frame.f_locals.get("fn") or frame.f_locals.get("func")
    module = getattr(wrapped, "__module__", None) or frame.f_globals.get("__name__", "")
    name = getattr(wrapped, "__qualname__", frame.f_code.co_qualname)
    return f"{module}.{re.sub(r'[.]__[a-z]+__$', '', name)}"
