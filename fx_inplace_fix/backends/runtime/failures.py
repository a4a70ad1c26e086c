"""What happens when PyTorch rejects an op: it runs again with a repair, or the error gains a line.

These errors come before the kernel runs, so a second try repeats no work and no random draw.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...capture.recorded.blame import lines_of
from ...capture.recorded.saved import memories_of
from ...compat import messages
from ...effects.calls import Args, Kwargs, Op, short_name, tensors_in
from ...effects.tensors import refusal, special_view
from ...effects.writes import written_by
from ...ir.hazard import REFUSED, Cause, Hazard
from ...ir.site import Spot, is_model_code, place_of, spot
from .causes import inference_tensor, overlap
from .policy import ScopeState

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_EXPLAINED = "\n  written "


def second_try(
    state: ScopeState, error: RuntimeError, function: Op, args: Args, kwargs: Kwargs
) -> Arguments | None:
    """The arguments with which the op will succeed, or None if `error` is to be raised."""
    if _EXPLAINED in str(error):  # An inner call has dealt with it.
        return None
    operands = list(tensors_in((args, kwargs)))
    # A Function that marks an input dirty is given as its class.
    written = operands if isinstance(function, type) else written_by(function, args, kwargs)
    may_repair, hazard = state.policy.may_repair and not isinstance(function, type), None
    if messages.is_inference_error(error):
        tensor = next((operand for operand in operands if operand.is_inference()), None)
        hazard = None if tensor is None else inference_tensor.found(state, tensor, function)
        if may_repair and tensor is not None and not any(t.is_inference() for t in written):
            return inference_tensor.made_savable((args, kwargs))
    elif messages.is_overlap_error(error) and written:
        hazard = state.found(Cause.OVERLAP, written[0], function)
        if may_repair:
            return overlap.with_sources_copied(args, kwargs, written)
    elif messages.is_expanded_error(error) and written:
        hazard = _unrepairable(state, Cause.EXPANDED, written[0], function, spot())
    elif messages.is_transform_refusal(error) and written:
        hazard = _unrepairable(state, Cause.TRANSFORM, written[0], function, spot())
    elif messages.is_dirty_view_error(error) and operands:
        hazard = state.found(Cause.PASSED_THROUGH, operands[0], function)
    elif messages.is_refusal(error) and state.policy.monitors:
        hazard = _refusal(state, error, function, written, operands, kwargs.get("out"))
    _add_lines(error, hazard)
    return None


def explain_escaped(state: ScopeState, error: BaseException) -> None:
    """No mode sees inside TorchScript, so its error is explained as it leaves the scope."""
    if not messages.is_torchscript_refusal(error) or _EXPLAINED in str(error):
        return
    at: Spot = None, None, None
    entry = error.__traceback__
    while entry is not None:
        if is_model_code(entry.tb_frame.f_code.co_filename):
            at = (entry.tb_frame.f_code, entry.tb_lasti), None, None
        entry = entry.tb_next
    _add_lines(error, _unrepairable(state, Cause.TORCHSCRIPT, None, "scripted code", at))


def _unrepairable(
    state: ScopeState, cause: Cause, target: Tensor | None, function: Op | str, at: Spot
) -> Hazard:
    """The user gets the line and the choices even where no monitor is watching."""
    writer = function if isinstance(function, str) else short_name(function)
    unreported = Hazard(REFUSED[cause], cause, "the written tensor", writer, place_of(at))
    return state.found(cause, target, function, at) or unreported


def _refusal(
    state: ScopeState,
    error: RuntimeError,
    function: Op,
    written: list[Tensor],
    operands: list[Tensor],
    out: Any,
) -> Hazard | None:
    """Finds the write that autograd has refused with `error`."""
    suspects: list[tuple[Cause | None, Tensor, Any, Spot | None]]
    suspects = [(refusal(tensor), tensor, function, None) for tensor in written]
    if out is not None:
        suspects.append((Cause.OUT_ARGUMENT, next(tensors_in(out)), function, None))
    # A view that a write to its base has made stale is refused at its next use.
    for view in filter(special_view, operands):
        writes = (memory.last_write for memory in memories_of(view))
        suspects += [(special_view(view), view, w.function, w.spot) for w in writes if w]
    for cause, tensor, writer, at in suspects:
        if cause is not None:
            cause = Cause.PASSED_THROUGH if messages.is_about_backward_hook(error) else cause
            return [m.report_write(cause, tensor, writer, at) for m in state.policy.monitors][0]
    return None


def _add_lines(error: BaseException, hazard: Hazard | None) -> None:
    if hazard is not None:
        error.args = (f"{error}{lines_of(hazard)}",)
