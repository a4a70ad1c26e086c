"""The allow-list: code that is known to leave no trace outside the tensors it is given."""

from __future__ import annotations

import os
import types
from pathlib import Path

import torch
from torch import Tensor

from ...compat.new_types import FrozenDict
from ...compat.torch_private import is_native_function
from ...compat.tracing import tags_new_modules
from ...ir.site import Owner, owner_of, path_in_torch

_BUILTINS = frozenset(
    [
        "abs",
        "all",
        "any",
        "bin",
        "callable",
        "chr",
        "delattr",
        "divmod",
        "format",
        "getattr",
        "hasattr",
        "isinstance",
        "issubclass",
        "iter",
        "len",
        "max",
        "min",
        "next",
        "ord",
        "pow",
        "repr",
        "round",
        "setattr",
        "sorted",
        "sum",
    ]
)
_MODULES = frozenset({"math", "cmath", "_operator", "_functools", "_abc", "_typing", "_warnings"})
_OWNERS = (
    *(str, bytes, int, float, complex, tuple, frozenset, slice, range, list, dict, set),
    FrozenDict,
    types.MappingProxyType,
    types.GeneratorType,
)
# These change a tensor, or wrap foreign memory, without telling a torch function mode.
_UNSEEN_BY_MODES = frozenset({"set_", "as_subclass", "from_numpy", "frombuffer", "from_file"})
_IDENTITY_TESTS = frozenset({"is_", "is_not"})
# Questions about torch's global state. The tracer pins or models each answer.
_TORCH_QUERIES = (
    "_has_torch_function",
    "_get_tracing_state",
    "_is_tracing",
    "_is_torch_function",
    "_len_torch_function",
    "_get_function_stack_at",
    "_pop_torch_function_stack",
    "_push_on_torch_function_stack",
    "_are_functorch_transforms_active",
    "_log_api_usage_once",
    "_set_grad_enabled",
    "is_grad_enabled",
    "get_default_dtype",
    "is_autocast",
    "get_autocast",
    "_is_autocast",
    "_is_any_autocast",
    "_get_privateuse1_backend_name",
)
_TORCH_FILES = (
    *("nn/modules/", "nn/functional.py", "nn/parameter.py", "nn/_reduction.py"),
    *("nn/utils/parametrize.py", "nn/utils/parametrizations.py", "backends/mha/"),
    *("__init__.py", "functional.py", "_tensor.py", "overrides.py", "_VF.py", "_ops.py"),
    *("_jit_internal.py", "utils/_contextlib.py", "autograd/grad_mode.py", "amp/autocast_mode.py"),
    *("cpu/amp/", "cuda/amp/autocast_mode.py", "_utils_internal.py"),
)
_TORCH_FUNCTIONS = frozenset(
    {"is_tracing", "is_compiling", "is_dynamo_compiling", "is_exporting", "is_in_onnx_export"}
    | {
        "is_fx_tracing",
        "is_fx_symbolic_tracing",
        "_get_is_fx_tracing",
        "in_onnx_export",
        "annotate",
    }
)
_PYTHON_FILES = frozenset(
    {"typing.py", "enum.py", "functools.py", "contextlib.py", "types.py", "numbers.py"}
    | {"<frozen abc>", "<frozen _collections_abc>", "collections"}
)


_LIBRARY = Path(__file__).parents[2]
_TRACER_FOLDERS = tuple(str(_LIBRARY / name) for name in ("capture", "compat", "effects", "ir"))


def is_pure_builtin(function: types.BuiltinFunctionType) -> bool:
    """Whether a function written in C may run. What it does to containers is checked apart."""
    name, owner = function.__name__, function.__self__
    if name in _UNSEEN_BY_MODES or name in _IDENTITY_TESTS:
        return False
    if isinstance(owner, (*_OWNERS, Tensor)) or name in ("__instancecheck__", "__subclasscheck__"):
        return True
    if isinstance(owner, type) and owner.__module__ in ("builtins", "collections"):
        return True
    home = owner.__name__ if isinstance(owner, types.ModuleType) else function.__module__ or ""
    if home.partition(".")[0] == torch.__name__:
        return is_native_function(function) or name.startswith(_TORCH_QUERIES)
    return name in _BUILTINS if home == "builtins" else home in _MODULES


def is_part_of_tracer(code: types.CodeType) -> bool:
    """Whether code of this library serves the trace, and is no guard or converted model."""
    return code.co_filename.startswith(_TRACER_FOLDERS)


def is_trusted(code: types.CodeType) -> bool:
    """Whether `code` is a part of torch or Python whose globals need no watching."""
    file = code.co_filename
    if owner_of(file) is Owner.TORCH:
        if code.co_qualname.startswith("inference_mode."):
            return False
        if tags_new_modules(code):
            return True
        return path_in_torch(file).startswith(_TORCH_FILES) or code.co_name in _TORCH_FUNCTIONS
    if code.co_qualname.startswith("suppress."):
        return False
    return owner_of(file) is Owner.PLUMBING and bool(_PYTHON_FILES & set(file.split(os.sep)[-2:]))
