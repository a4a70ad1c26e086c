"""A recorded write to a caller's leaf that is meant to last, as in a descent without `no_grad`.

    for _ in range(steps):
        (slope,) = torch.autograd.grad(loss_of(w), w)
        w -= rate * slope

A caller's leaf is never written: the write goes to a copy. That is right for a model that works on
its input in place. Here it would drop every update in silence, so it is an error.
"""

from __future__ import annotations

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_written_by_loop = WeakIdKeyDictionary()


def is_lost(leaf: Tensor, is_differentiated: bool, in_model: bool) -> bool:
    """Whether the write that is about to go to a copy of `leaf` was meant for the leaf itself.

    1. The same scope has asked for its gradient.
    2. The training loop writes to it again, and so expects the first write to be there.
    """
    if is_differentiated or in_model:
        return is_differentiated
    is_repeated = leaf in _written_by_loop
    _written_by_loop[leaf] = True
    return is_repeated
