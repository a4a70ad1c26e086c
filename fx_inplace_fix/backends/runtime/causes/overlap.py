"""A write that reads memory which it is also writing.

`x[1] = x[1].T` has one meaning: the source is read before anything is written. So the write runs
again, with a copy of its source.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ....compat import messages
from ....effects.calls import Args, Kwargs, map_tensors
from ....effects.tensors import shares_memory
from ....ir.causes import Cause
from ....ir.rules import Rule
from .failed_op import FailedOp

RULE = Rule(
    Cause.OVERLAP,
    headline="{writer} writes to memory that it also reads, which PyTorch refuses",
    by_hand=(
        "The op reads memory that it is also writing. Clone what it reads (`x[1] = "
        "x[1].T.clone()`)."
    ),
    is_repaired=True,
)


def on_error(failed: FailedOp) -> bool:
    if not (messages.is_overlap_error(failed.error) and failed.written):
        return False
    failed.hazard = failed.state.found(RULE, failed.written[0], failed.function)
    if failed.may_repair:
        failed.retry = _with_sources_copied(failed.args, failed.kwargs, failed.written)
    return True


def _with_sources_copied(args: Args, kwargs: Kwargs, targets: list[Tensor]) -> Any:
    """The arguments of the write, with a clone for each one that it reads from its own target."""
    unclaimed = {id(target) for target in targets}

    def source(tensor: Tensor) -> Tensor:
        if id(tensor) in unclaimed:
            unclaimed.remove(id(tensor))
            return tensor
        return tensor.clone() if any(shares_memory(tensor, t) for t in targets) else tensor

    out = map_tensors(source, {key: item for key, item in kwargs.items() if key == "out"})
    rest = {key: item for key, item in kwargs.items() if key != "out"}
    return map_tensors(source, args), map_tensors(source, rest) | out
