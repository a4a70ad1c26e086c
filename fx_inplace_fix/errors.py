"""The errors that the library raises."""

import traceback
import warnings


class UsageError(TypeError, ValueError):
    """An argument cannot be used. The message says what to pass instead."""


class InplaceError(RuntimeError):
    """A write has no single right meaning. The message names it, and the choices."""


class VerificationError(AssertionError):
    """A repaired model differs from the original, or its gradient is not the true one."""


class InternalError(RuntimeWarning):
    """A fault in this library. It is issued as a warning, and the model runs without that part."""


def report_internal_error(stage: str, error: Exception) -> None:
    """Warns of a fault in our own `stage`. The tests turn this warning into an error."""
    details = "".join(traceback.format_exception(error))
    message = f"fx_inplace_fix failed in {stage}. This is not a fault of your model.\n{details}"
    warnings.warn(InternalError(message), stacklevel=2)
