"""Notes in the log which tensors a call has returned, and which of them are views."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs, short_name
from ...effects.writes import SPLITS
from ...ir.trace import Alias
from .entries import Call, Form, Result
from .tensors import KnownTensors


def add_results(
    call: Call, known: KnownTensors, arguments: tuple[Args, Kwargs], result: object
) -> None:
    """Completes `call`, which has turned the real `arguments` into `result`."""
    for position, tensor in _placed(result, ()):
        # An id may be that of a freed view of the same memory, so only the object counts.
        seen = known.get(tensor) if _is_among(tensor, *arguments) else None
        seen = seen or known.add(tensor)
        view = None if private.base_of(tensor) is None else _view_kind(call, tensor, position)
        call.results.append(Result(seen, position, view, tensor.requires_grad))
        if call.write is not None and "out" in call.kwargs:
            before = call.write.layouts.get(call.write.targets[-1])
            call.write.resizes = before is None or before.shape != tensor.shape


def _is_among(tensor: Tensor, args: Args, kwargs: Kwargs) -> bool:
    for argument in args:
        if argument is tensor:
            return True
        if type(argument) in (list, tuple) and _is_among(tensor, argument, {}):
            return True
    return bool(kwargs) and _is_among(tensor, tuple(kwargs.values()), {})


def _placed(result: object, position: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    if isinstance(result, Tensor):
        yield position, result
    elif isinstance(result, list | tuple) and not (result and type(result[0]) in (int, float)):
        for index, item in enumerate(result):
            yield from _placed(item, (*position, index))


def _view_kind(call: Call, view: Tensor, position: tuple[int, ...]) -> Alias:
    if not position or call.form is not Form.OP:
        return Alias.VIEW
    is_piece = private.view_origin(view) == private.ViewOrigin.MULTI_OUTPUT_NODE
    return Alias.PIECE if is_piece or short_name(call.callee) in SPLITS else Alias.VIEW
