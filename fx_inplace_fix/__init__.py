"""Find and repair the in-place writes that break PyTorch's backward pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from .api import analyze, diagnose, make_autograd_safe
    from .backends.runtime.guard import copy_on_write
    from .errors import InplaceError, InternalError, UsageError, VerificationError
    from .examine.verification import verify
    from .ir.causes import Cause, Kind
    from .ir.hazard import Hazard
    from .ir.site import Place
    from .report.report import Report

__all__ = [
    "Cause",
    "Hazard",
    "InplaceError",
    "InternalError",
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

_HOMES = {
    "api": ("analyze", "diagnose", "make_autograd_safe"),
    "errors": ("InplaceError", "InternalError", "UsageError", "VerificationError"),
    "ir.causes": ("Cause", "Kind"),
    "ir.hazard": ("Hazard",),
    "ir.site": ("Place",),
    "examine.verification": ("verify",),
    "report.report": ("Report",),
    "backends.runtime.guard": ("copy_on_write",),
}


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Adds the `%%diagnose` cell magic. `%load_ext fx_inplace_fix` calls this."""
    from .integrations.ipython import DiagnoseMagics

    shell.register_magics(DiagnoseMagics)


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `fx-inplace-fix --help` does not wait for torch.
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
