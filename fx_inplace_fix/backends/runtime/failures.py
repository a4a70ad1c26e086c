"""What happens when PyTorch rejects an op: it runs again with a repair, or the error gains a line.

These errors come before the kernel runs, so a second try repeats no work and no random draw.
"""

from __future__ import annotations

from torch import Tensor

from ...capture.recorded.blame import lines_of
from ...capture.recorded.saved import memories_of
from ...compat import messages
from ...effects.calls import Args, Kwargs, Op, tensors_in
from ...effects.tensors import refusal, special_view
from ...effects.writes import written_by
from ...ir.causes import Cause
from ...ir.hazard import Hazard
from ...ir.rules import RULES
from ...ir.site import Spot
from .causes import expanded, inference_tensor, overlap, torchscript, transform
from .causes.failed_op import FailedOp
from .policy import ScopeState

_EXPLAINED = "\n  written "


def second_try(
    state: ScopeState, error: RuntimeError, function: Op, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    """The arguments with which the op will succeed, or None if `error` is to be raised."""
    if _EXPLAINED in str(error):  # An inner call has dealt with it.
        return None
    operands = list(tensors_in((args, kwargs)))
    is_function = isinstance(function, type)  # One that marks an input dirty is given as its class.
    written = operands if is_function else written_by(function, args, kwargs)
    may_repair = state.policy.may_repair and not is_function
    failed = FailedOp(state, error, function, args, kwargs, operands, written, may_repair)
    if not any(
        cause.on_error(failed) for cause in (inference_tensor, overlap, expanded, transform)
    ):
        failed.hazard = _refusal(failed)
    if failed.retry is None:
        _add_lines(error, failed.hazard)
    return failed.retry


def explain_escaped(state: ScopeState, error: BaseException) -> None:
    """Adds the lines to an error that no mode has seen, as it leaves the scope."""
    if isinstance(error, RuntimeError) and _EXPLAINED not in str(error):
        _add_lines(error, torchscript.hazard_of(state, error))


def _refusal(failed: FailedOp) -> Hazard | None:
    """Finds the write that autograd has refused."""
    error, function, monitors = failed.error, failed.function, failed.state.policy.monitors
    if messages.is_dirty_view_error(error) and failed.operands:
        return failed.state.found(RULES[Cause.PASSED_THROUGH], failed.operands[0], function)
    if not (messages.is_refusal(error) and monitors):
        return None
    suspects: list[tuple[Cause | None, Tensor, Op | str, Spot | None]]
    suspects = [(refusal(tensor), tensor, function, None) for tensor in failed.written]
    if (out := failed.kwargs.get("out")) is not None:
        suspects.append((Cause.OUT_ARGUMENT, next(tensors_in(out)), function, None))
    # A view that a write to its base has made stale is refused at its next use.
    for view in filter(special_view, failed.operands):
        writes = (memory.last_write for memory in memories_of(view))
        suspects += [(special_view(view), view, w.function, w.spot) for w in writes if w]
    for cause, tensor, writer, at in suspects:
        if cause is not None:
            cause = Cause.PASSED_THROUGH if messages.is_about_backward_hook(error) else cause
            return [m.report_write(RULES[cause], tensor, writer, at) for m in monitors][0]
    return None


def _add_lines(error: BaseException, hazard: Hazard | None) -> None:
    if hazard is not None:
        error.args = (f"{error}{lines_of(hazard)}",)
