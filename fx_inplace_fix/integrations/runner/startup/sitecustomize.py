"""Python imports this at start-up in each process of a script that `run` has started."""

import importlib.machinery
import importlib.util
import os
import sys


def _join_run() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]

    # This file hides the environment's own `sitecustomize`, which must still run.
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)

    # The script may start tools that have an older Python of their own.
    if sys.version_info < (3, 11):  # noqa: UP036
        return
    # The package is loaded by its path, so that it is the very copy that the command runs.
    entry = os.path.normpath(os.path.join(here, "..", "..", "..", "__init__.py"))
    spec = importlib.util.spec_from_file_location("fx_inplace_fix", entry)
    if spec is not None and spec.loader is not None:
        package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        importlib.import_module("fx_inplace_fix.integrations.runner.member").join()


if __name__ == "sitecustomize":
    _join_run()
