"""Tells a forward's own writes to its weights, which are repaired, from an optimizer's."""

from __future__ import annotations

import weakref

from torch import Tensor

from ..core.advice import OUTSIDE_WRITE_CHOICES, VERSION_ERROR
from ..core.errors import InplaceError
from ..core.torch_private import replay_view
from .snapshots import Seal, share


class Ward:
    """A weight that some graph has saved."""

    __slots__ = ("__weakref__", "retired", "seal", "weight")

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.retired = False
        """Whether it was written between calls, so that no later call may excuse the change."""
        self.renew()

    def renew(self) -> None:
        self.seal = Seal([self.weight], copy_if_needed=True)

    def keep(self, view: Tensor) -> Tensor | None:
        """The present values of a view of the weight, or None if it must not be copied."""
        if self.seal.copies[0] is None:
            return None
        shared = share(view)
        if shared is not None:
            return shared
        # One plain copy serves every step of a loop.
        if self.seal.broken():
            self.renew()
        copy = self.seal.copies[0]
        assert copy is not None
        same_view = copy if view is self.weight else replay_view(view, copy)
        return view.clone() if same_view is None else same_view


class Weights:
    """The wards of one converted model, for as long as a graph needs them."""

    def __init__(self) -> None:
        self.wards: weakref.WeakValueDictionary[int, Ward] = weakref.WeakValueDictionary()
        self.running = 0

    def ward_of(self, weight: Tensor) -> Ward:
        ward = self.wards.get(id(weight))
        if ward is None:
            ward = self.wards[id(weight)] = Ward(weight)
        return ward

    def begin_call(self) -> None:
        self.running += 1
        for key, ward in list(self.wards.items()) if self.running == 1 else ():
            if ward.seal.broken():
                ward.retired = True
                del self.wards[key]

    def end_call(self) -> None:
        self.running -= 1
        for ward in list(self.wards.values()) if self.running == 0 else ():
            if ward.seal.copies[0] is not None and ward.seal.broken():
                ward.renew()

    def was_overwritten(self, ward: Ward) -> bool:
        is_excused = self.running and not ward.retired and ward.seal.copies[0] is not None
        return not is_excused and bool(ward.seal.broken())


def outside_write_error(tensor: Tensor, lines: str = "") -> InplaceError:
    what = f"[{tensor.type()} {list(tensor.shape)}]"
    return InplaceError(f"{VERSION_ERROR}: the weight {what}. {OUTSIDE_WRITE_CHOICES}{lines}")
