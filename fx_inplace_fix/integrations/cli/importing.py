"""Imports the file or module that a target names, as its own project would."""

from __future__ import annotations

import ast
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from ...errors import UsageError
from ...ir.site import Owner, owner_of, shown_path


def import_target(where: str) -> ModuleType:
    """`where` is `path/file.py` or `package.module`."""
    if not (where.endswith(".py") or os.sep in where):
        sys.path.insert(0, os.getcwd())
        with explained(f"Importing `{where}`"):
            return importlib.import_module(where)
    path = Path(os.path.abspath(where))
    if not path.is_file():
        raise UsageError(f"There is no file `{where}`. Check the path.")
    with explained(f"Importing `{where}`"):
        root = _root_of(path)
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        sys.path[:0] = [str(root), os.getcwd()]
        if root == path.parent:
            return _import_file(name, path)
        module = importlib.import_module(name)
    if not path.samefile(module.__file__ or path):
        raise UsageError(
            f"The name `{name}` leads to {module.__file__}, and not to `{where}`. Put an "
            "`__init__.py` into each folder of your package, or rename it."
        )
    return module


def _root_of(path: Path) -> Path:
    """The folder to import `path` from, so that its relative imports work."""
    depth = next(
        n for n, folder in enumerate(path.parents) if not (folder / "__init__.py").exists()
    )
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    needed = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    if needed <= depth:
        return path.parents[depth]
    # It lies in a package without `__init__.py`. Such a project is run from its top folder.
    above = path.parents[min(needed, len(path.parents) - 1) :]
    if Path.cwd() in above and all(
        map(str.isidentifier, path.parent.relative_to(Path.cwd()).parts)
    ):
        return Path.cwd()
    return above[0]


def _import_file(name: str, path: Path) -> ModuleType:
    name = f"{name}_target" if name in sys.modules else name  # A `types.py` is the user's own.
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    # The stubs still ask for `load_module`, which Python 3.15 has removed.
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)  # type: ignore[arg-type]
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


@contextmanager
def explained(doing: str, hint_for_type_error: str = "") -> Iterator[None]:
    """Turns a failure of the user's code into one message, with their own last line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if owner_of(frame.filename) is Owner.USER]
        at = f" at {shown_path(own[-1].filename)}:{own[-1].lineno}" if own else ""
        hint = hint_for_type_error if isinstance(error, TypeError) else ""
        if isinstance(error, SystemExit):
            hint = (
                " If it needs its own arguments, use `fx-inplace-fix run SCRIPT ARGS`. Or keep "
                'code that runs a script under `if __name__ == "__main__":`.'
            )
        raise UsageError(f"{doing} failed{at}: {type(error).__name__}: {error}.{hint}") from None
