"""Follows the backward passes of a run, so that one which fails can be compared with the last."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

from ...compat.torch_private import next_node_number
from ...ir.site import Instruction
from .carried import Holders, holders_in
from .variables import users_frames

# State is carried from the second iteration on, or once a few gradients have been accumulated.
# Searching the variables in later passes would cost time, and tell nothing new.
_SEARCHED_PASSES = 8

Call = tuple[Instruction, ...]  # Where each of the user's frames stands, outermost first.


@dataclass(frozen=True)
class PassRecord:
    """What is kept of one backward pass."""

    call: Call
    repeats: int
    """How many earlier passes had the same call."""
    moment: int
    """The number that the next autograd node had when the pass began."""
    holders: Holders
    """The variables that held tensors with a graph then, if they were searched."""


@dataclass(frozen=True)
class RunningPass:
    """A backward pass that has begun. It holds frames and tensors, so drop it when it ends."""

    history: Passes
    roots: Sequence[object]
    frames: list[FrameType]
    """The user's own frames, outermost first."""
    innermost: FrameType
    """The frame that began the pass, whoever's code it runs."""
    record: PassRecord
    last_time: PassRecord | None
    """The last pass with the same call."""
    previous: PassRecord | None
    """The last pass of all."""


class Passes:
    """The history of a run's backward passes. It keeps no tensor and no frame."""

    def __init__(self) -> None:
        self.records: dict[Call, PassRecord] = {}
        """The last pass of each call."""
        self._latest: PassRecord | None = None

    def begin(self, roots: Sequence[object], healthy_steps: int) -> RunningPass:
        """Notes the pass that is about to run from `roots`, after `healthy_steps` like this one."""
        frames = users_frames()
        call = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        last_time, previous = self.records.get(call), self._latest
        repeats = last_time.repeats + 1 if last_time else 0
        holders = holders_in(frames) if max(repeats, healthy_steps) < _SEARCHED_PASSES else {}
        record = PassRecord(call, repeats, next_node_number(), holders)
        self.records[call] = self._latest = record
        return RunningPass(self, list(roots), frames, sys._getframe(1), record, last_time, previous)
