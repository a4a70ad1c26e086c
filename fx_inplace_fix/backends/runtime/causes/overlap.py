"""A write whose source or target overlaps itself.

`x[1] = x[1].T` has one meaning: the source is read before anything is written. So it gets a copy
of its source. A write to an expanded tensor has none, because several elements share one place.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ....effects.calls import Args, Kwargs, map_tensors
from ....effects.tensors import shares_memory


def with_sources_copied(args: Args, kwargs: Kwargs, targets: list[Tensor]) -> Any:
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
