"""Runs a script as `python` would."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ...ir.site import call_model, is_ours


@dataclass(frozen=True)
class Script:
    name: str
    arguments: tuple[str, ...]
    as_module: bool

    def run(self) -> Any:
        """Returns what `python` would exit with."""
        sys.argv = [self.name, *self.arguments]
        start = self._module() if self.as_module else self._file()
        try:
            call_model(start)
        except SystemExit as stop:
            return stop.code
        except Exception as error:
            _print_without_our_frames(error)
            return 1
        return 0

    def _module(self) -> Any:
        sys.path.insert(0, os.getcwd())
        try:
            found = importlib.util.find_spec(self.name)
        except (ImportError, ValueError):
            found = None
        if found is None:
            raise UsageError(f"There is no module `{self.name}`. Check the name, and the folder.")
        return lambda: runpy.run_module(self.name, run_name="__main__", alter_sys=True)

    def _file(self) -> Any:
        path = Path(self.name).absolute()
        if not path.is_file():
            raise UsageError(f"There is no file `{self.name}`. Check the path, or use `-m MODULE`.")
        sys.path.insert(0, str(path.resolve().parent))
        # Unlike runpy's, this module stays `__main__` for threads that outlive the script.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = str(path)
        return lambda: exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _print_without_our_frames(error: Exception) -> None:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [f for f in shown.stack if not (is_ours(f.filename) or "runpy" in f.filename)]
    sys.stderr.write("".join(shown.format()))
