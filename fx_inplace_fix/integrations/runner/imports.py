"""Calls a function as soon as a module has been imported."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_OWN_MODULES = __name__.partition(".")[0] + "."


class _ImportHook:
    """A finder that leaves the search to the others, and notices when their modules have run."""

    def __init__(self) -> None:
        self.waiting: list[tuple[str, Callable[[], None]]] = []
        self.thread = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # One of our own modules may be what imports torch. The callbacks import them too, so they
        # have to wait until that module is whole.
        awaited = [module for module, _ in self.waiting]
        if not (name in awaited or ("torch" in awaited and name.startswith(_OWN_MODULES))):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)  # type: ignore[method-assign]
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        is_nested = getattr(self.thread, "is_importing", False)
        self.thread.is_importing = True
        try:
            execute(module)
        finally:
            self.thread.is_importing = is_nested
        if not is_nested:
            due = [callback for name, callback in self.waiting if name in sys.modules]
            self.waiting = [entry for entry in self.waiting if entry[1] not in due]
            for callback in due:
                callback()


_HOOK = _ImportHook()


def after_import(module: str, callback: Callable[[], None]) -> None:
    """Calls `callback` once `module` is imported, which may be now, or never."""
    if module in sys.modules:
        callback()
        return
    _HOOK.waiting.append((module, callback))
    if _HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _HOOK)
