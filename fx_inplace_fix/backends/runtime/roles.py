"""Sorts the functions that a torch function mode is shown, by what a scope must do about them."""

from __future__ import annotations

from enum import Enum
from functools import cache

import torch
from torch import Tensor

from ...effects.calls import Op, name_of, short_name, slots_of
from ...effects.questions import AUTOGRAD_STATE, QUESTIONS
from ...effects.writes import MAKES_LEAF, SPLITS, finder_for

_BACKWARD = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_EXPORTS = frozenset({"numpy", "__array__", "__dlpack__"})


class Role(Enum):
    """What a function may do to tensors, apart from writing to an `out=` argument."""

    QUESTION = "asks about a tensor, and reads no values"
    PLAIN = "only reads its operands"
    IN_PLACE = "writes to its first operand"
    SWITCHED = "does so if it is given `inplace=True`"
    WRITER = "may write to some"
    SOURCE = "makes tensors that may refuse a write"
    EXPORT = "hands memory to code that no mode sees"
    SET_DATA = "gives a tensor other memory"
    BACKWARD = "starts a backward pass"


# Each op is compared with these, and a global is found faster than a member of an enum.
QUESTION, PLAIN, IN_PLACE, SWITCHED = Role.QUESTION, Role.PLAIN, Role.IN_PLACE, Role.SWITCHED


@cache
def role_of(function: Op) -> Role:
    name = short_name(function)
    if function in _BACKWARD:
        return Role.BACKWARD
    if name in QUESTIONS | AUTOGRAD_STATE:
        return Role.QUESTION
    if name in SPLITS | MAKES_LEAF:
        return Role.SOURCE
    if name in _EXPORTS:
        return Role.EXPORT
    if name == "data =":
        return Role.SET_DATA
    if finder_for(function) is None:
        return Role.PLAIN
    if name_of(function).startswith("Tensor."):
        return Role.IN_PLACE
    return Role.SWITCHED if "inplace" in slots_of(function, (), {}) else Role.WRITER
