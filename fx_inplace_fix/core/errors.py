"""The errors that the library raises."""


class UsageError(TypeError, ValueError):
    """An argument cannot be used. The message says what to pass instead."""


class InplaceError(RuntimeError):
    """A write has no single right meaning. The message names it, and the choices."""


class VerificationError(AssertionError):
    """A repaired model differs from the original, or its gradient is not the true one."""


def is_refusal(error: BaseException) -> bool:
    """Whether this is PyTorch's error for a write that it refuses in forward."""
    phrases = "in an in-place operation", "modified inplace", "out=... arguments"
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
