"""The converted model: a `GraphModule` that shares the original's state, and is of its class."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import fx, nn

from ..capture.models import FunctionModel
from ..capture.symbolic.signature import Call
from ..compat import torch_private as private
from ..effects.calls import Args, Kwargs
from ..errors import UsageError
from . import pickling
from .compiling import Status, call_compiling, graph_for_export
from .dispatch import Dispatcher
from .methods import bind_as_method, guarded_method, own_methods


class _FxField:
    """One of fx's attributes, unless the model has its own of that name."""

    def __init__(self, get: Callable[[Any], Any]) -> None:
        self.get = get

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, fixed: Any, owner: type) -> Any:
        if fixed is None:
            return self
        model = fixed._fx.model
        is_fx = isinstance(model, fx.GraphModule) and self.name != "meta"
        return (
            self.get(fixed) if is_fx or not hasattr(model, self.name) else getattr(model, self.name)
        )

    def __set__(self, fixed: Any, value: Any) -> None:
        specialization = fixed._fx.current()
        if isinstance(value, fx.Graph) and specialization is not None:
            specialization.edit(value)
        else:
            setattr(fixed._fx.model, self.name, value)


class _OwnForward:
    """Guards a `forward` that is set on the instance, as accelerate does, and hides the class's."""

    def __init__(self, inherited: Any) -> None:
        self.inherited = inherited

    def __get__(self, fixed: Any, owner: type) -> Any:
        own = None if fixed is None else vars(fixed).get("forward")
        if own is None:
            return self.inherited.__get__(fixed, owner)
        return functools.wraps(own)(
            lambda *args, **kwargs: fixed._fx.call_guarded(own, args, kwargs)
        )

    def __set__(self, fixed: Any, forward: Any) -> None:
        vars(fixed)["forward"] = forward

    def __delete__(self, fixed: Any) -> None:
        del vars(fixed)["forward"]


def _guard_own_forward(fixed: Any) -> None:
    """Only where needed, because `torch.compile` cannot see through the descriptor."""
    cls = type(fixed)
    if not isinstance(inspect.getattr_static(cls, "forward"), _OwnForward):
        subclass = _subclass(cls, (cls,), {"forward": _OwnForward(cls.forward)})
        object.__setattr__(fixed, "__class__", subclass)


def _graph_of(fixed: Any) -> fx.Graph:
    specialization = fixed._fx.current()
    graph = graph_for_export(fixed) or (specialization and specialization.graph)
    graph = graph or _guard_graph(fixed._fx)
    graph.owning_module = fixed
    return graph


def _guard_graph(dispatcher: Dispatcher) -> fx.Graph:
    """The graph of a model that runs guarded: one call."""

    def guarded_forward(args: Args, kwargs: Kwargs) -> Any:
        # `fx.Interpreter` has no keywords, and passes an empty list for them.
        return dispatcher.call_guarded(dispatcher.model.forward, args, dict(kwargs))

    graph = fx.Graph()
    arguments = graph.placeholder("*args"), graph.placeholder("**kwargs")
    graph.output(graph.call_function(guarded_forward, arguments))
    return graph


def _code_of(fixed: Any) -> str:
    return _graph_of(fixed).python_code("self").src


class _Shell(fx.GraphModule):
    """Holds what belongs to the converted model alone. Its `__dict__` is the original's."""

    __slots__ = ("_fx", "_fx_status", private.COMPILED_CALL)
    _fx: Dispatcher
    shape_env = _lineno_map = _prologue_start = None  # type: ignore[assignment]
    _replace_hooks = _create_node_hooks = _erase_node_hooks = _deepcopy_hooks = ()  # type: ignore[assignment]

    # fx's own versions would trace again, or print the graph. A model's own come first.
    __str__ = object.__str__

    def __setstate__(self, state: Any) -> None:
        model, examples, outside_writes = pickling.unpack(state)
        _dress(self, model, examples, outside_writes)._fx.convert(
            pickling.with_zeros(examples, model)
        )


class Converted:
    """What comes before the model's own class."""

    __slots__ = ()
    _fx: Dispatcher
    _fx_status: Status

    graph, _graph = _FxField(_graph_of), _FxField(_graph_of)
    code, _code = _FxField(_code_of), _FxField(_code_of)
    meta = _FxField(lambda fixed: fixed._fx.meta)
    fx_extras = property(lambda self: self._fx.extras)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # `type(self)(...)`, as in a slice of a Sequential, builds an ordinary model.
        return cls.__mro__[cls.__mro__.index(Converted) + 1](*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keeps this class out of the model's own registries of subclasses."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The state follows the empty object, so that the model may refer back to it.
        return blank, (), pickling.pack(self._fx.model, self._fx.examples, self._fx.outside_writes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = blank()
        twin.__setstate__(copy.deepcopy(self.__reduce_ex__(0)[2], memo))
        return twin

    def __copy__(self) -> Any:
        twin = blank()
        twin.__setstate__(self.__reduce_ex__(0)[2] | {"model": copy.copy(self._fx.model)})
        return twin

    def __prepare_scriptable__(self) -> None:
        raise UsageError(
            "TorchScript cannot compile a converted model. For inference, script the original, "
            "which has the same weights. To train a scripted model, apply `analyze(model).patch()`."
        )

    def _replicate_for_data_parallel(self) -> Any:
        replica = _take_class(blank(), self._fx.model._replicate_for_data_parallel())
        replica._fx, replica._fx_status = self._fx, self._fx_status
        return replica

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" in self.__dict__:
            _guard_own_forward(self)
        return super()._call_impl(*args, **kwargs)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[misc]
        self._fx.follow_cast()
        return self

    def recompile(self) -> None:
        """Takes up edits of `graph`."""
        for specialization in self._fx.specializations:
            specialization.edit(specialization.graph)


def blank() -> Any:
    """An empty converted model, for pickle to fill."""
    return object.__new__(_Shell)


blank.__module__ = "fx_inplace_fix.dropin.module"  # The path that stored models name.


def convert(model: nn.Module, examples: Call | None, outside_writes: bool) -> Any:
    """The converted model, with no graphs yet."""
    if isinstance(model, nn.modules.lazy.LazyModuleMixin):
        raise UsageError(
            f"A {type(model).__name__} changes its own class in its first call, which would undo "
            "the conversion. Run one batch through it first, or wrap it in an `nn.Sequential`."
        )
    if _has_state_outside_dict(type(model)):
        raise UsageError(
            f"`{type(model).__name__}` keeps state outside its `__dict__`, which cannot be shared. "
            "Wrap it in another module, such as an `nn.Sequential`, and convert that."
        )
    return _dress(blank(), model, examples, outside_writes)


def _has_state_outside_dict(cls: type) -> bool:
    slots = (vars(base).get("__slots__", ()) for base in cls.__mro__)
    names = {name for each in slots for name in ([each] if isinstance(each, str) else each)}
    return bool(names - {"__dict__", "__weakref__"}) or cls.__basicsize__ > nn.Module.__basicsize__


def original_of(model: Any) -> Any:
    return model._fx.model if isinstance(model, Converted) else model


def _dress(shell: Any, model: nn.Module, examples: Call | None, outside_writes: bool) -> Any:
    object.__setattr__(shell, "_fx", Dispatcher(model, examples, outside_writes))
    object.__setattr__(shell, "_fx_status", Status(shell._fx))
    return _take_class(shell, model)


def _take_class(shell: Any, model: nn.Module) -> Any:
    object.__setattr__(shell, private.COMPILED_CALL, None)
    object.__setattr__(shell, "__dict__", vars(model))
    object.__setattr__(shell, "__class__", _class_for(type(model)))
    if "forward" in vars(model):
        _guard_own_forward(shell)
    return shell


_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _class_for(cls: Any) -> type:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = cls.forward if is_static else functools.partial(cls.forward, self)
        if torch.compiler.is_compiling():
            return call_compiling(self, own, args, kwargs, type(self) is converted)
        return self._fx.call(own, args, kwargs, _objection_to_traces(self, converted, members))

    is_static = isinstance(inspect.getattr_static(cls, "forward"), staticmethod | classmethod)
    known = _classes.get(cls)
    if known is not None:
        return known
    methods = {
        name: guarded_method(cls, name) for name in own_methods(cls) - vars(Converted).keys()
    }
    if issubclass(cls, FunctionModel):
        methods["__get__"] = bind_as_method
    methods["forward"] = functools.wraps(cls.forward)(forward)
    converted = _classes[cls] = _subclass(cls, (Converted, cls, _Shell), methods)
    members = dict(vars(converted))
    return converted


def _objection_to_traces(fixed: Any, converted: type, members: dict[str, Any]) -> str | None:
    """The traces are of the original, and know nothing of what is done to the converted model."""
    if vars(fixed) is not vars(fixed._fx.model):
        return "it is a replica, with other layers"
    now = vars(converted)
    is_same = len(now) == len(members) and all(map(is_, now.values(), members.values()))
    # Python adds special names of its own, such as `__annotations__`, on first use.
    is_patched = not is_same and any(
        now[name] is not members.get(name) for name in now if not name.startswith("__")
    )
    return "its class was changed" if is_patched or type(fixed) is not converted else None


def _subclass(cls: Any, bases: tuple[type, ...], methods: dict[str, Any]) -> type:
    """Named as the model's class is, because libraries look models up by that name."""
    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members[private.COMPILED_CALL] = inspect.getattr_static(_Shell, private.COMPILED_CALL)
    return type(cls)(cls.__name__, bases, members | methods)
