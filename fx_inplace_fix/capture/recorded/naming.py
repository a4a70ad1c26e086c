"""What to call the tensors, ops and models of a recorded run, in the user's own words."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType

from torch import Tensor, nn

from ...effects.calls import short_name
from ...ir.causes import Cause
from ...ir.hazard import Layer
from ..models import is_leaf_layer, is_stock
from .autograd_graph import number_of
from .events import ModuleCall, Save, Stack
from .variables import Named, named_values, users_frames

_TARGETS = {
    Cause.SPLIT_OUTPUT: "an output of split, chunk or unbind",
    Cause.PASSED_THROUGH: "a tensor that a backward hook or custom Function passed through",
    Cause.NO_GRAD_VIEW: "a view that was taken under no_grad",
    Cause.LEAF: "a leaf that requires grad",
    Cause.PARAMETER: "a parameter",
    Cause.SHARED_GRADIENT: "the incoming gradient",
    Cause.OUT_ARGUMENT: "the `out=` argument",
}


def op_name(function: Callable[..., object] | str | None, within: ModuleCall | None) -> str:
    """The op's name, or the class of the layer of torch's that runs it."""
    if isinstance(function, str):
        return function
    if function is None:
        return "a custom Function"
    if within and is_leaf_layer(within.module):
        return type(within.module).__name__
    return short_name(function)


class _ModelIndex:
    """The paths of one model's submodules and state, for naming many of them in linear time."""

    def __init__(self, model: nn.Module) -> None:
        self.paths = {id(module): path for path, module in model.named_modules()}
        named: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
        for path, module in model.named_modules():
            prefix = f"{path}." if path else ""
            # An attribute with a graph is an activation that the model has kept.
            tensors = ((n, t) for n, t in vars(module).items() if isinstance(t, Tensor))
            named += [(prefix + name, tensor) for name, tensor in tensors if tensor.is_leaf]
        self.state: dict[int, list[tuple[str, Tensor]]] = {}
        for name, tensor in named:
            self.state.setdefault(number_of(tensor), []).append((name, tensor))

    def name_of(self, tensor: Tensor) -> str | None:
        """The path of the parameter, buffer or attribute that has the memory of `tensor`."""
        sharing = self.state.get(number_of(tensor), [])
        if len(sharing) > 1:  # An RNN may keep all its weights in one storage.
            exact = [
                item for item in sharing if item[1].storage_offset() == tensor.storage_offset()
            ]
            sharing = exact or sharing
        return sharing[0][0] if sharing else None


class _Known(threading.local):
    """What `Names` has looked up for the backward pass that this thread is reporting."""

    indexes: dict[int, _ModelIndex] | None = None
    modules: list[Named] | None = None


class Names:
    """Names tensors after the models that have run, and the variables that hold those."""

    def __init__(self) -> None:
        self.roots: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        """The outermost modules that have been called."""
        self.thread = threading.get_ident()  # Backward may run on another.
        self._known = _Known()
        self._variables: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._convertible: dict[tuple[Stack, Stack | None], str | None] = {}

    @contextmanager
    def indexed(self) -> Iterator[None]:
        """Looks each model up only once in this block, during which none may change."""
        self._known.indexes = {}
        try:
            yield
        finally:
            self._known.indexes = self._known.modules = None

    def of_saved(self, saved: Save) -> str:
        """Such as `critic.2.weight`, `output of features.3` or `result of exp in head`."""
        known = None if saved.tensor is None else self.of_state(saved.tensor, saved.within)
        if known is not None:
            return known
        within = saved.within
        path = self._path(within) if within else None
        if within and is_leaf_layer(within.module):
            return f"{'output' if saved.is_result else 'input'} of {path}"
        role = "result" if saved.is_result else "operand"
        return f"{role} of {op_name(saved.function, None)}" + (f" in {path}" if path else "")

    def of_target(self, tensor: Tensor | None, cause: Cause, within: ModuleCall | None) -> str:
        """The name of a tensor whose write is a hazard by itself."""
        known = None if tensor is None else self.of_state(tensor, within)
        return known or _TARGETS.get(cause, "the written tensor")

    def of_state(self, tensor: Tensor, within: ModuleCall | None) -> str | None:
        """The name of the model's state that `tensor` is or views. None for any other tensor."""
        for root in [*([within.root] if within else []), *self.roots]:
            if path := self._index(root).name_of(tensor):
                return self._qualified(root, path)
        return None

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether `tensor` has the memory of a parameter that is being trained."""
        indexes = (self._index(root) for root in list(self.roots))
        sharing = (item for index in indexes for item in index.state.get(number_of(tensor), []))
        return any(isinstance(state, nn.Parameter) and state.requires_grad for _, state in sharing)

    def layer(self, within: ModuleCall | None) -> Layer | None:
        """The layer that is running, if a `Sequential` has called it, and so no line names it."""
        if within is None or not is_leaf_layer(within.module):
            return None
        path = self._index(within.root).paths.get(id(within.module))
        if path and isinstance(within.root.get_submodule(path.rpartition(".")[0]), nn.Sequential):
            return Layer(path)
        return None

    def convertible(
        self, within: ModuleCall | None, stack: Stack, save: Save | None = None
    ) -> str | None:
        """What to convert so that the write at `stack`, and its `save`, are both inside it."""
        key = stack, save.stack if save else None
        if key not in self._convertible:  # A repaired run asks again in each iteration.
            self._convertible[key] = self._find_convertible(within, stack, save)
        return self._convertible[key]

    def _find_convertible(
        self, within: ModuleCall | None, stack: Stack, save: Save | None
    ) -> str | None:
        running = {code for code, _ in stack}
        if save is not None:
            running &= {code for code, _ in save.stack}
        kinds = {type(named.value) for named in self._models_in_reach()}
        if any(not running.isdisjoint(_methods_of(kind)) for kind in kinds):
            return "model"  # A converted model is safe through any of its own methods.
        if within is None or (save and (not save.within or save.within.root is not within.root)):
            return None
        # A submodule that is called directly stays unconverted when its owner is converted.
        named = self._holding(within.root)
        return named.expression if named and isinstance(named.owner, nn.Module) else "model"

    def _index(self, model: nn.Module) -> _ModelIndex:
        indexes = self._known.indexes
        if indexes is None:
            return _ModelIndex(model)
        if id(model) not in indexes:
            indexes[id(model)] = _ModelIndex(model)
        return indexes[id(model)]

    def _path(self, call: ModuleCall) -> str:
        path = self._index(call.root).paths.get(id(call.module), type(call.module).__name__)
        return self._qualified(call.root, path)

    def _qualified(self, root: nn.Module, path: str) -> str:
        """`2.weight` says too little, and so does any name where several models have run."""
        models = sum(next(model.parameters(), None) is not None for model in self.roots)
        if models < 2 and not is_stock(root):
            return path
        if root not in self._variables:
            named = self._holding(root)
            self._variables[root] = named.expression.removeprefix("self.") if named else ""
        return ".".join(filter(None, (self._variables[root], path))) or type(root).__name__

    def _holding(self, module: nn.Module) -> Named | None:
        holding = (named for named in self._models_in_reach() if named.value is module)
        return next((named for named in holding if named.expression != "self"), None)

    def _models_in_reach(self) -> list[Named]:
        """The modules that the user's running code can name, from its innermost frame outward."""
        modules = self._known.modules
        if modules is None:
            everything = (
                n
                for f in reversed(users_frames(self.thread))
                for n in named_values(f, all_globals=True)
            )
            modules = [named for named in everything if issubclass(type(named.value), nn.Module)]
            if self._known.indexes is not None:
                self._known.modules = modules
        return modules


def _methods_of(kind: type) -> Iterator[CodeType]:
    for base in kind.__mro__:
        if not base.__module__.startswith("torch."):
            functions = (each for each in vars(base).values() if isinstance(each, FunctionType))
            yield from (getattr(inspect.unwrap(f), "__code__", f.__code__) for f in functions)
