"""Find and repair the in-place writes that break PyTorch's backward pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import analyze, diagnose, make_autograd_safe
    from .core.errors import InplaceError, UsageError, VerificationError
    from .core.hazard import Cause, Hazard, Kind
    from .core.places import Place
    from .report.report import Report
    from .runtime.guard import copy_on_write
    from .verification import verify

__all__ = [
    "Cause",
    "Hazard",
    "InplaceError",
    "Kind",
    "Place",
    "Report",
    "UsageError",
    "VerificationError",
    "analyze",
    "copy_on_write",
    "diagnose",
    "make_autograd_safe",
    "verify",
]

_HOMES = ("core.errors", "core.hazard", "runtime.guard", "api", "verification")


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `fx-inplace-fix --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (import_module(f".{home}", __name__) for home in _HOMES)
    globals()[name] = next(getattr(home, name) for home in homes if hasattr(home, name))
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
