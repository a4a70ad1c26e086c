"""Accounts for code that looks at objects through `getattr`, `hasattr`, `isinstance` or `type`.

`getattr` reads state under a name that the bytecode does not list, and the other three can tell a
stand-in from the real value. The builtins themselves are left alone, because other threads use
them too. What the profile function cannot see of such a call stops the trace.
"""

from __future__ import annotations

from types import FrameType

from torch import Tensor, nn

from ...compat.bytecode import UNREADABLE, Operation, arguments_of_call
from ...ir.hazard import Obstacle
from ...ir.site import Place, place_at, place_of, spot
from .kinds import LEGACY_TYPES
from .proxies import is_proxy, may_be_parameter
from .result import Untraceable
from .state_tracker import StateTracker
from .symbols import Symbol

REFLECTIVE = frozenset({"getattr", "hasattr", "isinstance", "type"})


class Reflection:
    """Is told of each use of the four builtins, and judges them when the trace ends."""

    def __init__(self, tracker: StateTracker) -> None:
        self.tracker = tracker
        self.type_call: Place | None = None
        """A use of `type`. Python reports no call of a class, so its argument is never known."""
        self.instance_test: Place | None = None

    def names_builtin(self, frame: FrameType, step: Operation, following: list[Operation]) -> None:
        """The frame's code names one of `REFLECTIVE` at `step`."""
        place = place_at(frame.f_code, step.offset)
        if step.argument == "type":
            is_of_self = following[0].argument == "self" and "CALL" in following[1].name
            self.type_call = self.type_call if is_of_self else place
        elif not step.loads_callee:  # As in `map(getattr, ...)`, whose calls go unreported.
            raise Untraceable(f"forward passes `{step.argument}` to other code", place)

    def looks_up_attribute(self, frame: FrameType) -> None:
        """The frame is about to call `getattr` or `hasattr`."""
        owner, name, *_ = *arguments_of_call(frame), UNREADABLE, UNREADABLE
        place = place_of(spot(frame))
        if isinstance(owner, Symbol):
            owner.force()
        if name is UNREADABLE and isinstance(owner, nn.Module):
            self.tracker.probe_all(owner)
        elif owner is UNREADABLE or not isinstance(name, str):
            raise Untraceable("forward looks up an attribute that cannot be followed", place)
        elif is_proxy(owner) and not hasattr(Tensor, name):
            raise Untraceable(f"forward looks for `{name}` on a tensor", place)
        else:
            self.tracker.probe(owner, name)

    def tests_instance(self, frame: FrameType) -> None:
        self.instance_test = self.instance_test or place_of(spot(frame))

    def tests_for_parameter(self, frame: FrameType) -> None:
        """`frame` is torch's own answer to `isinstance(instance, nn.Parameter)`."""
        if may_be_parameter(frame.f_locals["instance"]):
            place = place_of(spot(frame))
            raise Untraceable("forward asks whether a tensor is a parameter", place)

    def conclude(self, has_disguises: bool) -> Obstacle | None:
        """`has_disguises` says whether some stand-in had another class than its real value."""
        if self.type_call and has_disguises:
            return Obstacle("forward may ask for the `type` of a size or a tensor", self.type_call)
        seen = (*self.tracker.used, *(v.__name__ for v in self.tracker.legacy_types))
        # These tests read dtype and device without telling a torch function mode.
        if self.instance_test and not LEGACY_TYPES.isdisjoint(seen):
            reason = "forward may test for a type such as `torch.FloatTensor`"
            return Obstacle(reason, self.instance_test)
        if self.type_call or self.instance_test:
            self.tracker.pin_classes()
        return None
