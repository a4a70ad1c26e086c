"""The script that `run` names, as a command that starts it."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from ...errors import UsageError


@dataclass(frozen=True)
class Script:
    """A Python file, a module, or a launcher on PATH, such as `torchrun`."""

    name: str
    arguments: tuple[str, ...]
    as_module: bool

    def command(self) -> list[str]:
        """The command line that the user would run without us."""
        python = [sys.executable, *_interpreter_options()]
        if self.as_module:
            if not _is_module(self.name):
                raise UsageError(
                    f"There is no module `{self.name}`. Check the name, and the folder."
                )
            return [*python, "-m", self.name, *self.arguments]
        path = Path(self.name)
        if path.is_file() and path.suffix == ".ipynb":
            raise UsageError(
                f"`{self.name}` is a notebook. In it, run `%load_ext fx_inplace_fix`, and put "
                "`%%diagnose` at the top of the cell that trains."
            )
        if path.is_file() and path.suffix == ".sh":
            return ["bash", self.name, *self.arguments]
        if path.is_file() and _is_text(path):
            return [*python, self.name, *self.arguments]
        # A launcher of this environment comes first, even if the environment is not activated.
        search = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        if path.suffix != ".py" and (program := shutil.which(self.name, path=search)):
            return [program, *self.arguments]
        raise UsageError(f"There is no file `{self.name}`. Check the path, or use `-m MODULE`.")


def _interpreter_options() -> list[str]:
    """The options of `python -u -m fx_inplace_fix`, which are meant for the script."""
    given = sys.orig_argv[1 : -len(sys.argv)]
    options = given[:-1] if given[-1:] == ["-m"] else []
    # These three would keep the script's processes from finding us.
    return [option for option in options if option not in ("-I", "-E", "-S")]


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" not in file.read(1024)


def _is_module(name: str) -> bool:
    """Looks for it without importing its packages, whose code belongs in the script's process."""
    top, *below = name.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
    if spec is None and top.isidentifier():
        spec = importlib.util.find_spec(top)
    for part in below:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
    return spec is not None
