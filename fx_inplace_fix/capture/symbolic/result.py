"""How a symbolic trace ends: with a graph, or with the reason why there is none."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import fx, nn

from ...ir.hazard import Obstacle
from ...ir.site import Place, place_of, spot
from ...ir.trace import OpRecord, Trace, Value
from .preconditions import Location, Preconditions


class Untraceable(BaseException):
    """Stops a trace. It is no `Exception`, so that the model's own `except` cannot swallow it."""

    def __init__(self, reason: str, place: Place | None = None) -> None:
        self.reason, self.place, self.spot = reason, place, spot()

    @property
    def obstacle(self) -> Obstacle:
        return Obstacle(self.reason, self.place or place_of(self.spot))


class OurFault(BaseException):
    """Carries a TypeError of ours past torch's operators, which turn one into `NotImplemented`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(eq=False, kw_only=True)
class SymbolicTrace(Trace):
    """A trace, with the graph that can stand in for the forward while its preconditions hold."""

    graph: fx.Graph
    nodes: dict[Value | OpRecord, fx.Node]
    """The node of each op, and of each value that the graph names."""
    preconditions: Preconditions
    extras: nn.Module
    """Holds what the graph uses and the model does not own."""
    locations: dict[Value, Location] = field(default_factory=dict)
    """Where the model keeps each of its tensors that the trace used."""
    failed: bool = False
    """Whether a fault in this library ended it, so that it says nothing about the model."""

    @classmethod
    def after_fault(cls, stage: str, error: Exception, extras: nn.Module) -> SymbolicTrace:
        """The empty trace that takes the place of one that this library failed to make."""
        reason = f"fx_inplace_fix itself failed in {stage}, with {type(error).__name__}"
        return cls(
            ops=[],
            inputs=[],
            outputs=[],
            obstacle=Obstacle(reason),
            complete=False,
            graph=fx.Graph(),
            nodes={},
            preconditions=Preconditions(),
            extras=extras,
            failed=True,
        )
