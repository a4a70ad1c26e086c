"""What the model's code holds in place of its tensors during a trace."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...compat.torch_private import TENSOR_TABLES
from ...effects.tensors import is_parameter, storage_of, strided_copy
from ...ir.trace import Alias, OpRecord, Origin, Value
from .preconditions import Location, Preconditions
from .result import Untraceable
from .state_tracker import StateTracker

EXTRAS = "fx_extras"
_TRACED = "_fx_traced"


@dataclass(eq=False)
class Example:
    """A real value for a tensor, where one is known. In-place ops keep and update it."""

    tensor: Tensor | None = None
    dynamic: bool = False
    """Whether its shape depends on data, so that it says nothing about the next call."""


@dataclass(eq=False)
class Traced:
    """What a proxy, or a tensor from before the call, stands for in the trace."""

    value: Value
    example: Example
    real: Tensor | None = None
    """The tensor itself, if it existed before the call."""
    location: Location | None = None


def is_proxy(value: Any) -> bool:
    return isinstance(value, Tensor) and _TRACED in vars(value)


def has_attributes(proxy: Tensor) -> bool:
    """Whether the model's code has set an attribute on it, which a copy would lack."""
    return len(vars(proxy)) > 1


def may_be_parameter(value: Any) -> bool:
    """Whether a proxy may stand for a parameter itself, as `weight.float()` may."""
    return is_proxy(value) and vars(value)[_TRACED].value.base.is_parameter


class Proxies:
    """A new tensor is an empty meta tensor with a tag. An existing one stands for itself."""

    def __init__(
        self,
        model: nn.Module,
        graph: fx.Graph,
        extras: nn.Module,
        tracker: StateTracker,
        shape_specialized: bool,
    ) -> None:
        self.shape_specialized = shape_specialized
        self.graph, self.extras, self.tracker = graph, extras, tracker
        self.paths = {id(module): path for path, module in model.named_modules()}
        self.names = {
            id(t): name for name, t in (*model.named_buffers(), *model.named_parameters())
        }
        self.on_cpu = all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
        self.existing: dict[int, Traced] = {}
        self.memories: dict[Any, Value] = {}
        self.consumed: set[Traced] = set()
        self.nodes: dict[Value | OpRecord, fx.Node] = {}
        self.hides_parameter = False
        """Whether a proxy, which is a plain tensor, may stand for a parameter itself."""
        self.made: list[weakref.ref[Tensor]] = []

    def new(self, value: Value, example: Example) -> Tensor:
        proxy = torch.empty(0, device="meta")
        vars(proxy)[_TRACED] = Traced(value, example)
        is_itself = value.op is None or value.alias is Alias.ITSELF
        self.hides_parameter |= is_itself and value.base.is_parameter
        self.made.append(weakref.ref(proxy))
        return proxy

    def alive(self) -> list[Tensor]:
        """The proxies that some Python object still holds."""
        return [proxy for reference in self.made if (proxy := reference()) is not None]

    def __getitem__(self, tensor: Tensor) -> Traced:
        traced = vars(tensor).get(_TRACED) or self.existing.get(id(tensor))
        if traced is not None:
            return traced
        if id(tensor) not in self.tracker.seen:
            raise Untraceable("forward makes a tensor in a way that a graph cannot repeat")
        return self._adopt(tensor, None)

    def state_of(self, layer: nn.Module, preconditions: Preconditions) -> None:
        """Takes in a layer's own tensors, which no traced code has to name."""
        for module in layer.modules():
            for table in (vars(module)[name] for name in TENSOR_TABLES):
                for key, tensor in table.items():
                    if tensor is None:
                        preconditions.identical.add(table.get, key)
                    elif not is_proxy(tensor):
                        if id(tensor) not in self.existing:
                            self._adopt(tensor, (table, key))
                        preconditions.tensor_at((table, key))

    def example_of(self, traced: Traced, copy: bool = True) -> Tensor | None:
        if traced.real is None:
            return traced.example.tensor
        self.consumed.add(traced)
        if traced.example.tensor is not None:
            return traced.example.tensor
        # A copy is not kept, so that no second set of weights builds up.
        return strided_copy(traced.real) if copy else traced.real.detach()

    def has_example(self, traced: Traced) -> bool:
        return traced.real is not None or traced.example.tensor is not None

    def node_of(self, tensor: Tensor) -> fx.Node:
        value = self[tensor].value
        if value not in self.nodes:
            self.bind(value, self.graph.create_node("get_attr", self._target_of(tensor)))
        return self.nodes[value]

    def bind(self, value: Value, node: fx.Node) -> None:
        """Makes `node` the graph's name for `value`."""
        self.nodes[value], node.meta["value"] = node, value

    def path_of(self, module: nn.Module) -> str:
        if id(module) not in self.paths:
            self.paths[id(module)] = add_extra(self.extras, type(module).__name__.lower(), module)
        return self.paths[id(module)]

    def locations_of(self, traced: Traced) -> list[Location]:
        found = self.tracker.locations.get(id(traced.real), [])
        return found or [traced.location or ({0: traced.real}, 0)]

    def _target_of(self, tensor: Tensor) -> str:
        for table, key in self.locations_of(self[tensor]):
            if id(table) in self.tracker.owners:
                return f"{self.path_of(self.tracker.owners[id(table)])}.{key}".removeprefix(".")
        return add_extra(self.extras, "constant", tensor)

    def _adopt(self, tensor: Tensor, location: Location | None) -> Traced:
        storage = storage_of(tensor) if tensor.numel() else None
        twin = self.memories.get(storage)
        found = self.tracker.locations.get(id(tensor))
        value = Value(
            self.names.get(id(tensor), str(found[0][1]) if found else "a tensor kept by the model"),
            origin=Origin.PARAMETER if is_parameter(tensor) else Origin.STATE,
            alias=Alias.DETACHED if twin else None,
            sources=(twin,) if twin else (),
            nbytes=tensor.nbytes if storage else None,
            dtype=tensor.dtype,
            leaf=tensor.requires_grad and tensor.is_leaf,
            tracked=tensor.requires_grad,
            is_parameter=is_parameter(tensor),
        )
        if storage is not None:
            self.memories.setdefault(storage, value)
        traced = self.existing[id(tensor)] = Traced(value, Example(), tensor, location)
        return traced


def add_extra(extras: nn.Module, stem: str, value: Any, key: object = None) -> str:
    """Gives `value` a name that graphs can use, without making it a part of the model.

    Values with one `key` share the first one's name, so that the modes' graphs read alike.
    """
    state = vars(extras)
    names = state.setdefault("_names", {})
    name = names.setdefault(key or id(value), f"{stem}_{len(names)}")
    state.setdefault(name, value)
    return f"{EXTRAS}.{name}"
