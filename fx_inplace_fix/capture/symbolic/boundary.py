"""The two ends of a trace: placeholders for the arguments, and the output."""

from __future__ import annotations

import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from ...effects.calls import rebuild_sequence, tensors_in
from ...effects.tensors import is_ordinary, is_parameter, strided_copy
from ...ir.trace import Origin, Value
from .proxies import Example
from .recorder import Recorder
from .result import Untraceable
from .signature import CONSTANTS, Call, Signature, is_plain_sequence
from .symbols import Symbol
from .watch import for_model


def expect_argument(value: Any, traced: Any) -> None:
    """Keeps the bare graph from ignoring an argument that the trace took as a constant."""
    if isinstance(value, Tensor) or value != traced:
        raise ValueError(f"this graph was traced for the argument {traced!r}, and got {value!r}")


class Inputs:
    """Makes the placeholders, and the arguments to call the forward with."""

    def __init__(self, recorder: Recorder, signature: Signature, call: Call) -> None:
        self.recorder, self.graph = recorder, recorder.graph
        self.values: list[Value] = []
        self.proxies: dict[int, Tensor] = {}
        bound = for_model(signature.bind, call.args, call.kwargs)
        defaults = dict(zip(signature.names, signature.defaults))
        given = {id(value) for value in (*call.args, *call.kwargs.values())}
        nodes: dict[str, fx.Node] = {}
        optional = False
        for name, value in bound.items():
            is_constant = type(defaults.get(name, self)) in CONSTANTS
            optional = optional or is_constant or id(value) not in given
            default = (defaults[name] if is_constant else None,) if optional else ()
            target = name if name.isidentifier() else f"argument_{len(nodes)}"
            nodes[name] = self.graph.create_node("placeholder", target, default)
        for name, value in bound.items():
            if id(value) in given or type(value) in CONSTANTS:
                self._unpack(value, nodes[name], name)
            elif next(tensors_in(value), None) is not None:
                raise Untraceable(f"the default of `{name}` is a tensor")
        self.args, self.kwargs = self._with_proxies((call.args, dict(call.kwargs)))

    def _unpack(self, value: Any, node: fx.Node, name: str) -> None:
        if isinstance(value, Tensor):
            if id(value) not in self.proxies:
                self.proxies[id(value)] = self._proxy(value, node, name)
        elif type(value) in CONSTANTS:
            self.graph.call_function(expect_argument, (node, value))
        elif is_plain_sequence(value) or type(value) is dict:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                part = self.graph.call_function(operator.getitem, (node, key))
                self._unpack(item, part, f"{name}[{key!r}]")
        else:
            raise Untraceable(f"the argument `{name}` is a {type(value).__name__}")

    def _proxy(self, tensor: Tensor, node: fx.Node, name: str) -> Tensor:
        shape_specialized = self.recorder.shape_specialized
        if not is_ordinary(tensor):
            raise Untraceable(f"the argument `{name}` is a sparse, nested or subclassed tensor")
        value = Value(
            f"argument {name}",
            Origin.INPUT,
            nbytes=tensor.nbytes if shape_specialized else None,
            dtype=tensor.dtype if shape_specialized else None,
            leaf=shape_specialized and tensor.requires_grad and tensor.is_leaf,
            tracked=tensor.requires_grad or not shape_specialized,
            is_parameter=is_parameter(tensor),
        )
        self.recorder.proxies.bind(value, node)
        self.values.append(value)
        return self.recorder.proxies.new(
            value, Example(strided_copy(tensor) if shape_specialized else None)
        )

    def _with_proxies(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            items = [self._with_proxies(item) for item in value]
            return rebuild_sequence(type(value), items, getattr(value, "__dict__", {}))
        if type(value) is dict:
            return {key: self._with_proxies(item) for key, item in value.items()}
        return self.proxies.get(id(value), value)


def add_output(recorder: Recorder, output: Any, existed: Callable[[Any], bool]) -> list[Value]:
    """Ends the graph. Returns the values in the output."""
    graph, values = recorder.graph, []

    def argument(value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            values.append(recorder.proxies[value].value)
            return recorder.argument(value)
        if isinstance(value, Symbol) or kind in CONSTANTS:
            return recorder.argument(value)
        if existed(value) and not isinstance(value, tuple):
            raise Untraceable(f"forward returns a {kind.__name__} that outlives the call")
        if kind in (list, tuple):
            return kind(map(argument, value))
        if kind is dict and all(type(key) in CONSTANTS for key in value):
            return {key: argument(item) for key, item in value.items()}
        if isinstance(value, tuple):
            parts = list(value), {**getattr(value, "__dict__", {})}
            return graph.call_function(_builder(kind), argument(parts))
        if dataclasses.is_dataclass(value) or kind in (OrderedDict, SimpleNamespace):
            items = dict(value) if isinstance(value, dict) else {}
            return graph.call_function(_builder(kind), (argument(items), argument({**vars(value)})))
        raise Untraceable(f"forward returns a {kind.__name__}")

    graph.output(argument(output))
    return values


def _builder(kind: Any) -> Callable[..., Any]:
    """Makes an object from its contents. Its constructor ran in the trace, and is in the graph."""

    def build(items: Any, attributes: dict[str, Any]) -> Any:
        if issubclass(kind, tuple):
            return rebuild_sequence(kind, items, attributes)
        made = kind.__new__(kind)
        for key, item in items.items():
            (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, item)
        vars(made).update(attributes)
        return made

    build.__name__ = build.__qualname__ = kind.__name__
    build.__module__ = "build"
    return build
