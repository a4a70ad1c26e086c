"""Every private torch name that the library uses, so that a new release is checked here alone."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import attrgetter, call
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import BackwardHook, RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .lookup import exists, find

_autograd = find("_C._autograd")

# Nested containers.
tree_leaves = find("utils._pytree.tree_leaves")
tree_map = find("utils._pytree.tree_map")
tree_map_only = find("utils._pytree.tree_map_only")
tree_flatten_with_path = find("utils._pytree.tree_flatten_with_path")
keystr = find("utils._pytree.keystr")

# Tensors and their memory.
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
is_alias: Callable[[Tensor, Tensor], bool] = find("_C._is_alias_of")
negated_view: Callable[[Tensor], Tensor] = find("_neg_view")
versions_kept = find("autograd._unsafe_preserve_version_counter")
torch_function_off = find("_C.DisableTorchFunction")
_storage_users = find("_C._storage_Use_Count")
_is_wrapper = find("utils._python_dispatch.is_traceable_wrapper_subclass")


def tensors_using(storage: torch.UntypedStorage) -> int:
    return _storage_users(storage._cdata) - 1  # The Python object counts too.


references_to: Callable[[Tensor], int] = find("_C.TensorBase._use_count")
"""How often C++ code holds a tensor. All of Python's references count as one."""


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The tensors that hold the values of a sparse or wrapped tensor. None for any other."""
    if is_transformed(tensor):
        return [untransformed(tensor)]
    if tensor.layout is torch.sparse_coo:
        return [tensor._values()]
    if tensor.layout in _COMPRESSED:
        return [tensor.detach().values()]
    if _is_wrapper(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return [part for part in parts if isinstance(part, Tensor)]
    return None


_COMPRESSED = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc


# Why autograd may refuse a write to a view.
ViewOrigin = find("_C._autograd.CreationMeta")
view_origin = find("_C._autograd._get_creation_meta")
set_view_origin = find("_C._autograd._set_creation_meta")

# Saved-tensor hooks.
PUSH_HOOKS = _autograd, "_push_saved_tensors_default_hooks"
push_hooks = find("_C._autograd._push_saved_tensors_default_hooks")
pop_hooks = find("_C._autograd._pop_saved_tensors_default_hooks")
why_hooks_are_forbidden = find("_C._autograd._saved_tensors_hooks_get_disabled_error_message")
allow_hooks = find("_C._autograd._saved_tensors_hooks_enable")
forbid_hooks = find("_C._autograd._saved_tensors_hooks_disable")
in_func_transform: Callable[[], bool] = find("_C._are_functorch_transforms_active")
_top_hooks = find("_C._autograd._top_saved_tensors_default_hooks")


def top_hooks() -> Any:
    return _top_hooks(False)


def saves_plainly() -> bool:
    """Whether no hook, ban, transform or tangent has a part in what autograd saves now."""
    is_hooked = top_hooks() is not None or why_hooks_are_forbidden() is not None
    return not (is_hooked or in_func_transform() or in_forward_mode())


def is_ban_of_transforms(message: str) -> bool:
    """Whether it is `torch.func` that has forbidden saved-tensor hooks with this message."""
    return message.startswith("torch.func")


FORBID_HOOKS = _autograd, "_saved_tensors_hooks_disable"
is_transformed: Callable[[Tensor], bool] = find("_C._functorch.is_functorch_wrapped_tensor")


transforms_off = find("_C._DisableFuncTorch")
_unwrapped = find("_C._functorch.get_unwrapped")


def untransformed(tensor: Tensor) -> Tensor:
    """The ordinary tensor inside the wrappers of `torch.func`."""
    while is_transformed(tensor):
        tensor = _unwrapped(tensor)
    return tensor


# The autograd engine.
next_node_number: Callable[[], int] = find("_C._autograd._get_sequence_nr")
backward_id: Callable[[], int] = find("_C._current_graph_task_id")
backward_keeps_graph: Callable[[], bool] = find("_C._autograd._get_current_graph_task_keep_graph")
backward_will_run = find("_C._will_engine_execute_node")
running_node = find("_C._current_autograd_node")
SET_GRAD_ENABLED = find("_C._set_grad_enabled")
RUN_BACKWARD = torch.autograd, "_engine_run_backward"
_records_tangents = find("_C._is_fwd_grad_enabled")


def function_of(context: Any) -> Any:
    """The custom Function that `context` is the `ctx` of."""
    return context._forward_cls


def node_number(node: Any) -> int:
    """Grows with each node that a thread records. The node of a leaf has the largest value."""
    return node._sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_function_forward() -> bool:
    """Whether the `forward` of a custom autograd Function is running."""
    return not (_records_tangents() or torch.is_inference_mode_enabled())


# Checkpointing.
_checkpoint: Any = torch.utils.checkpoint
_generator = "_checkpoint_without_reentrant_generator"
CHECKPOINT_STEPS = (
    _checkpoint,
    f"{_generator}_impl" if hasattr(_checkpoint, f"{_generator}_impl") else _generator,
)


def checkpoint_inputs(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The checkpointed function's own arguments, among those of `CHECKPOINT_STEPS` after it."""
    return args[0] if CHECKPOINT_STEPS[1].endswith("_impl") else args[5:]


def is_checkpoint_first_pass(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")


def hide_from_checkpoints(pack: Callable[..., Any], users_hooks: object) -> None:
    """A selective checkpoint looks past such a hook for the user's, and 2.16 refuses any other."""
    vars(pack).update(_checkpoint_internal=True, _user_hooks=users_hooks)


def is_checkpoint_recomputation(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__qualname__", "").startswith("_recomputation_hook.")


# Torch function modes.
modes_active: Callable[[], bool] = find("_C._is_torch_function_mode_enabled")
count_modes = find("_C._len_torch_function_stack")
pop_mode = find("_C._pop_torch_function_stack")
_push_mode = find("_C._push_on_torch_function_stack")
_mode_at = find("_C._get_function_stack_at")
_count_dispatch_modes = find("_C._len_torch_dispatch_stack")
_without_dispatch_modes = find("utils._python_dispatch._disable_current_modes")
_device_constructors = find("utils._device._device_constructors")
if exists(_device_constructors):
    _device_constructors()  # Fills a cache now, which would otherwise keep a patched `torch.zeros`.


def torch_function_switch() -> Callable[[], object]:
    """Gives a function that undoes any `torch_function_off` block which has begun since.

    From Python 3.14 on, an interrupt can leave such a block without its `__exit__`.
    """
    switch = torch_function_off()
    state = None, None, None
    # It remembers the state that it found, and each `__exit__` sets that again.
    list(map(call, (switch.__enter__, partial(switch.__exit__, *state))))
    return partial(switch.__exit__, *state)


def add_mode(mode: TorchFunctionMode) -> None:
    """Slips `mode` under the active ones, so that their `with` blocks still pop their own."""
    stack = active_modes()
    # The default device insists on the bottom. `with torch.device(...)` is an ordinary block.
    has_default = stack and hasattr(stack[0], "old_device")
    stack.insert(1 if has_default else 0, mode)
    _set_modes(stack)


def remove_mode(mode: TorchFunctionMode) -> None:
    _set_modes([other for other in active_modes() if other is not mode])


def replace_mode(old: TorchFunctionMode, new: TorchFunctionMode) -> None:
    _set_modes([new if mode is old else mode for mode in active_modes()])


def active_modes() -> list[TorchFunctionMode]:
    return [_mode_at(i) for i in range(count_modes())]


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    # One loop in C pops and pushes, so that no interrupt finds the user's modes off the stack.
    pops = [pop_mode] * count_modes()
    pushes = [partial(_push_mode, mode) for mode in modes]
    list(map(call, pops + pushes))


def is_unusual_dispatch() -> bool:
    """Whether a plain `clone()` would be seen, wrapped or turned into an inference tensor."""
    is_watched = _count_dispatch_modes() or count_modes()
    return bool(is_watched or in_func_transform() or torch.is_inference_mode_enabled())


def dispatch_modes_off() -> Any:
    any_on = _count_dispatch_modes()
    return _without_dispatch_modes() if any_on else nullcontext()


# Operators.
OPERATORS = type(torch.ops.aten.add.Tensor), type(torch.ops.aten.add)
ASSERT = find("_assert")
enter_autocast = find("amp._enter_autocast")
exit_autocast = find("amp._exit_autocast")
_disable_compiler = find("_disable_dynamo")  # Unlike the public one, imports nothing until called.
_set_strategy = find("_C._dynamo.eval_frame.set_code_exec_strategy")
_strategy = find("_C._dynamo.eval_frame._FrameExecStrategy")
_skip = find("_C._dynamo.eval_frame._FrameAction.SKIP")
_SKIP = _strategy(_skip, _skip) if exists(_set_strategy, _strategy, _skip) else None


def compiler_off(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, in a form that compiled code calls eagerly."""
    return _disable_compiler(function) if exists(_disable_compiler) else _disable_compiler


def never_compile(*functions: Any) -> None:
    """Keeps `torch.compile` out of code that runs while a compiled model does, at no cost."""
    for function in functions if _SKIP is not None else ():
        _set_strategy(function.__code__, _SKIP)


def schemas_of(operator: Any) -> list[Any]:
    return [operator._schema] if hasattr(operator, "_schema") else [*operator._schemas.values()]


_native_functions = find("_C._VariableFunctions")


def is_native_function(function: Any) -> bool:
    return getattr(_native_functions, function.__name__, None) is function or (
        function.__module__ in {f"torch._C._{part}" for part in ("nn", "linalg", "fft", "special")}
    )


def autocast_arguments(region: Any) -> tuple[Any, ...]:
    return region.device, region.fast_dtype, region._enabled, region._cache_enabled


# Modules.
MODULE_CALL = nn.Module, "_call_impl"
COMPILED_CALL = "_compiled_call_impl"
CHILDREN = "_modules"
TENSOR_TABLES = "_parameters", "_buffers"
FORWARD_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS = "_backward_hooks", "_backward_pre_hooks"
GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global{name}") for name in (*FORWARD_HOOKS, *BACKWARD_HOOKS)
]


parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")


def has_parts(module: nn.Module) -> bool:
    """Whether it has a child or a parameter."""
    return bool(module._modules or module._parameters)


def has_forward_hooks(module: nn.Module) -> bool:
    state = vars(module)
    return any(state.get(name) for name in FORWARD_HOOKS) or any(GLOBAL_HOOKS[:2])


_own_hooks = 0


def add_prehook(node: Any, hook: Callable[[Any], None]) -> None:
    """Registers a hook of our own on an autograd node, which `hooks_registered` leaves out."""
    global _own_hooks
    node.register_prehook(hook)
    _own_hooks += 1


def hooks_registered() -> int:
    """A number that changes whenever other code registers any hook."""
    return RemovableHandle.next_id - _own_hooks


def backward_hooks_of(module: nn.Module) -> tuple[list[Any], list[Any], list[Any]]:
    """The full hooks, the pre-hooks and the deprecated non-full hooks of `module`."""
    full, non_full = module._get_backward_hooks()
    return full, module._get_backward_pre_hooks(), non_full


def open_backward_hooks(module: nn.Module) -> BackwardHook:
    """What `nn.Module.__call__` sets up for a module with full backward hooks."""
    full, before, _ = backward_hooks_of(module)
    return BackwardHook(module, full, before)


def is_compiled(module: nn.Module) -> bool:
    return vars(module).get(COMPILED_CALL) is not None or "_orig_mod" in module._modules


# Distributed training.
DDP_BROADCAST = nn.parallel.DistributedDataParallel, "_distributed_broadcast_coalesced"
_gathered = WeakIdKeyDictionary()


def may_be_sharded() -> bool:
    """Whether either kind of FSDP may be in use. Only `fully_shard` keeps a list of its modules."""
    has_wrapper = "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized()
    return has_wrapper or bool(_fully_sharded())


def _fully_sharded() -> dict[Any, Any]:
    states = sys.modules.get("torch.distributed._composable_state")
    return {} if states is None else states._module_state_mapping.data


def sharded_original(parameter: Tensor) -> Tensor | None:
    """The sharded parameter that FSDP gathered `parameter` from, if it did."""
    if getattr(parameter, "_is_flat_param", False):  # The wrapper swaps this one's `.data`.
        return parameter
    if type(parameter) is Tensor or not _fully_sharded():
        return None
    if parameter not in _gathered:
        _gathered[parameter] = None
        for reference in list(_fully_sharded().values()):
            state = reference()
            groups = getattr(state, "_fsdp_param_groups", None)
            for group in groups or [getattr(state, "_fsdp_param_group", None)]:
                for entry in getattr(group, "fsdp_params", ()):
                    if hasattr(entry, "_unsharded_param"):
                        _gathered[entry._unsharded_param] = entry.sharded_param
    return _gathered[parameter]


def is_sharded(module: nn.Module) -> bool:
    sharded = ("FSDPModule", "FullyShardedDataParallel")
    return any(base.__name__ in sharded for base in type(module).__mro__)


# Generated code.
def node_positions(code: Any) -> dict[int, int]:
    """For each line of an fx graph's `PythonCode`, counted from its `def`, its node's position."""
    return {line: node for line, node in code._lineno_map.items() if node is not None}
