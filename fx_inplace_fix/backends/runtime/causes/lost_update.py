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

from ....ir.causes import Cause
from ....ir.rules import Rule

RULE = Rule(
    Cause.LOST_UPDATE,
    headline="{writer} updates a leaf while autograd records, which PyTorch refuses",
    by_hand=(
        "This looks like an update of a leaf, which cannot be written while autograd records. To "
        "change the leaf itself, write under `torch.no_grad()`. To differentiate through the "
        "update, make a new tensor (`w = w - lr * grad`), and use that from here on."
    ),
)
_written_by_loop = WeakIdKeyDictionary()


def is_lost(leaf: Tensor, is_own: bool, is_differentiated: bool, in_model: bool) -> bool:
    """Whether the write that is about to go to a copy of `leaf` was meant for the leaf itself.

    1. The training loop writes to a leaf that has a gradient.
    2. The same scope has asked for the gradient of a leaf that the writing code has not made.
    3. The training loop writes to such a leaf again, and so expects the first write to be there.
    """
    if leaf.grad is not None and not in_model:
        return True
    if is_own:
        return False
    if is_differentiated or in_model:
        return is_differentiated
    is_repeated = leaf in _written_by_loop
    _written_by_loop[leaf] = True
    return is_repeated
