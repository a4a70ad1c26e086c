"""Makes Python read patched text in place of some source files, which stay as they are on disk.

This is the "patched copy". A real copy of the project would break its relative and absolute paths,
and might hold a data set.
"""

from __future__ import annotations

import io
import linecache
import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import CodeType
from typing import IO

# Runs the script as `python SCRIPT` does, but reads it through `io.open_code`.
_LAUNCHER = """\
def launch():
    import io, os, sys
    del sys.argv[0], globals()["launch"]
    path = globals()["__file__"] = os.path.abspath(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    exec(compile(io.open_code(path).read(), path, "exec"), globals())
launch()
"""


def install(patched: Mapping[str, bytes]) -> None:
    """From now on, this process imports and runs the `patched` text. It is keyed by real path."""
    get_code, open_code, updatecache = (
        SourceFileLoader.get_code,
        io.open_code,
        linecache.updatecache,
    )

    def patched_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        text = patched.get(os.path.realpath(loader.path))
        # Cached bytecode is neither read nor written for a patched file.
        return get_code(loader, name) if text is None else loader.source_to_code(text, loader.path)

    def patched_file(path: str) -> IO[bytes]:
        text = patched.get(os.path.realpath(path))
        return open_code(path) if text is None else io.BytesIO(text)

    def patched_lines(path: str, module_globals: dict[str, object] | None = None) -> list[str]:
        text = patched.get(os.path.realpath(path))
        if text is None:
            return updatecache(path, module_globals)
        return io.StringIO(decode_source(text)).readlines()

    SourceFileLoader.get_code = patched_code  # type: ignore[assignment, method-assign]
    io.open_code = patched_file  # type: ignore[assignment]  # `spawn` loads the script with it.
    linecache.updatecache = patched_lines  # type: ignore[assignment]  # For tracebacks and `inspect`.


def restart_if_script_is_in(patched: Mapping[str, bytes]) -> None:
    """`python SCRIPT` reads its file in C, past any hook, so it is restarted as `python -c`."""
    if os.path.realpath(sys.argv[0]) in patched:
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, "-c", _LAUNCHER, *sys.argv])
