"""Private torch names that the two kinds of trace need."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType

from torch import nn
from torch.nn.utils import parametrize

from .lookup import find
from .torch_private import count_modes, pop_mode, torch_function_switch

any_autocast: Callable[[], bool] = find("_C._is_any_autocast_enabled")
is_jit_tracing: Callable[[], bool] = find("_C._is_tracing")
PARAMETER_TEST = type(nn.Parameter).__instancecheck__.__code__  # type: ignore[attr-defined]
PARAMETRIZE_FILE = parametrize.__file__


def caches_parametrizations() -> bool:
    return bool(parametrize._cache_enabled)


def tags_new_modules(code: CodeType) -> bool:
    """Once anything has been compiled, torch notes each new module. That changes no result."""
    names = "install_generation_tagging_init.", "GenerationTracker.tag", "ExactWeakKeyDictionary."
    return code.co_qualname.lstrip("_").startswith(names)


def mode_snapshot() -> Callable[[], None]:
    """Gives a function that puts this thread's torch function modes back as they are now."""
    depth = count_modes()
    restore_switch = torch_function_switch()

    def restore() -> None:
        restore_switch()
        while count_modes() > depth:
            pop_mode()

    return restore
