"""Takes the call stack of each op of a run, in one short walk over the frames."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import NamedTuple

from ...ir.site import Instruction, Owner, Spot, call_model, owner_of, spot
from ..holders import model_frames

_CALL_MODEL = call_model.__code__
_MODEL_CODE = Owner.USER, Owner.PACKAGE


class Stack(NamedTuple):
    """Where a call was made."""

    frames: tuple[Instruction, ...]
    """Where each frame of the model's code is, innermost first."""
    spot: Spot


class Stacks:
    """The frames above a running module's call stand still, so their part of the stack is reused.

    An op's spot depends only on its innermost instructions, and is worked out once for them.
    """

    def __init__(self) -> None:
        self._spots: dict[tuple[int, ...], tuple[Spot, object]] = {}
        self._owners: dict[str, Owner] = {}
        # The frames around the block, such as a test runner's, hold none of its tensors.
        outer = model_frames(sys._getframe(1))[1:2]
        self._beyond = (id(outer[0]), outer[0].f_code) if outer else None

    def frames(self) -> list[FrameType]:
        return model_frames(sys._getframe(1), self._beyond)

    def take(self, frame: FrameType | None, above: tuple[FrameType, Stack] | None) -> Stack:
        """The stack from `frame` outwards. `above` is an outer frame whose stack is known."""
        end, outer = above or (None, None)
        owners, beyond = self._owners, self._beyond
        frames: list[Instruction] = []
        inner: list[CodeType] = []
        key: list[int] = []
        while frame is not None and frame is not end:
            code = frame.f_code
            owner = owners.get(code.co_filename) or self._owner_of(code)
            if owner in _MODEL_CODE:
                if beyond is not None and id(frame) == beyond[0] and code is beyond[1]:
                    break
                if not frames:
                    key += id(code), frame.f_lasti
                frames.append((code, frame.f_lasti))
            elif code is _CALL_MODEL:
                break
            elif not frames and owner is Owner.TORCH:
                inner.append(code)
                key += id(code), frame.f_lasti
            frame = frame.f_back
        stack = (*frames, *outer.frames) if outer is not None and frame is end else tuple(frames)
        if not frames or owners[frames[0][0].co_filename] is not Owner.USER:
            return Stack(stack, spot())  # It depends on frames further out.
        known = self._spots.get(site := tuple(key))
        if known is None:
            if len(self._spots) > 10_000:  # Code that is compiled anew in each step has no end.
                self._spots.clear()
            known = self._spots[site] = spot(), inner  # It keeps the code, and so its id.
        return Stack(stack, known[0])

    def _owner_of(self, code: CodeType) -> Owner:
        return self._owners.setdefault(code.co_filename, owner_of(code.co_filename))
