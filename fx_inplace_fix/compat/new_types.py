"""The built-in types that Python 3.15 has added. On an older Python, nothing has these types."""

from __future__ import annotations

import builtins
import sys
import types
from typing import Any

_Absent = type("Absent", (), {})

FrozenDict: Any = getattr(builtins, "frozendict", _Absent)
Sentinel: Any = getattr(builtins, "sentinel", _Absent)
LazyImport: Any = getattr(types, "LazyImportType", _Absent)


def is_imported(lazy: object) -> bool:
    """Whether a lazy import would run no module's code. Only its `repr` names its target."""
    target = repr(lazy).split("'")[1]
    parent, _, name = target.rpartition(".")
    return target in sys.modules or name in getattr(sys.modules.get(parent), "__dict__", ())
