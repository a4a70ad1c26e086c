"""Sorts a torch call into an op to record, a question to answer, or a reason to stop."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...compat import torch_private as private
from ...effects import calls
from ...effects.calls import Args, Kwargs, Op
from ...effects.questions import QUESTIONS, SHAPE
from ...effects.writes import MAKES_LEAF, is_collective
from ...ir.trace import Origin
from .outcome import written_in_place
from .preconditions import Preconditions
from .recorder import Recorder
from .result import Untraceable
from .symbols import Symbol
from .watch import for_model

# These hand a tensor, or its history, to code that a graph does not contain.
_ESCAPES = frozenset(
    ["backward", "grad", "register_hook", "retain_grad", "grad_fn", "detach_", "share_memory_"]
)
_READS_VALUES = frozenset(
    [
        "__bool__",
        "__int__",
        "__float__",
        "__index__",
        "__contains__",
        "__repr__",
        "__format__",
        "__array__",
        "tolist",
        "numpy",
        "equal",
        "allclose",
        "is_nonzero",
    ]
)


class Ops:
    """Handles each call that reaches the tracer's torch function mode."""

    def __init__(self, recorder: Recorder, preconditions: Preconditions) -> None:
        self.recorder, self.proxies, self.preconditions = recorder, recorder.proxies, preconditions

    def call(self, function: Op, args: Args, kwargs: Kwargs) -> Any:
        name = calls.short_name(function)
        if function is torch.device and not any(isinstance(arg, Symbol) for arg in args):
            return function(*args, **kwargs)  # It shares its name with a tensor's attribute.
        if name in QUESTIONS and next(calls.tensors_in((args, kwargs)), None) is not None:
            return self._metadata(function, name, (*args, *kwargs.values()))
        if name in MAKES_LEAF:
            return self._require_grad(args[0], *args[1:], **kwargs)
        if function is private.ASSERT:
            self.recorder.symbol(function, args, "nothing")
            return None
        if name == "item":
            self.recorder.hides_singleton = True
            return self.recorder.symbol(function, args, "the value of a tensor")
        if name in _ESCAPES or name.endswith("=") or is_collective(function):
            raise Untraceable(f"forward uses `{name}`, which a graph cannot stand in for")
        if name in _READS_VALUES:
            raise Untraceable("forward needs the value of a tensor")
        if not _is_operator(function):
            raise Untraceable(f"forward calls `{name}`")
        result = self.recorder.record(function, args, kwargs)
        if kwargs.get("requires_grad"):
            value = self.proxies[result].value
            value.leaf = value.tracked = True
        return result

    def _metadata(self, function: Op, name: str, args: Args) -> Any:
        traced = self.proxies[args[0]]
        example = traced.example
        varies = example.dynamic and (name in SHAPE or name == "is_contiguous")
        varies |= any(isinstance(dim, Tensor | Symbol) for dim in args[1:])
        if traced.real is not None and not varies:
            self.preconditions.layout_at(self.proxies.locations_of(traced)[0])
            return (
                traced.value.requires_grad
                if name == "requires_grad"
                else for_model(function, *args)
            )
        if example.tensor is not None and not varies:
            self.recorder.depends_on_layouts = True
            if name == "requires_grad":
                return traced.value.requires_grad
            return for_model(function, example.tensor, *args[1:])
        self.recorder.hides_singleton |= name not in SHAPE
        about = f"the `{name}` of a tensor, which " + (
            "depends on data" if self.recorder.shape_specialized else "example inputs would give"
        )
        return self.recorder.symbol(function, args, about)

    def _require_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        value = self.proxies[tensor].value
        if not requires_grad or value.identity.origin is not Origin.LOCAL:
            raise Untraceable("forward changes `requires_grad` of a tensor that it did not make")
        node = self.proxies.graph.call_method("requires_grad_", (self.proxies.node_of(tensor),))
        op = self.recorder.add_op(Tensor.requires_grad_, node, (tensor,), {})
        proxy, leaf = written_in_place(self.proxies, tensor, op, node)
        op.results.append(leaf)
        op.differentiable = [value] if value.requires_grad else []
        # Without examples, a tensor that may require grad may also be one that does not.
        leaf.leaf = not (value.requires_grad and self.recorder.shape_specialized)
        value.identity.tracked = True
        return proxy


def _is_operator(function: Op) -> bool:
    name = calls.name_of(function)
    if name.startswith("ops."):  # A profiler's or a collective's op is called for its side effect.
        return not name.startswith(("ops.profiler", "ops.c10d", "ops._c10d"))
    if calls.is_attribute(function):  # A private one, such as the base, differs for an example.
        return not name.startswith("Tensor._")
    if name.startswith(("Tensor.", "F.")):
        return True
    return private.is_native_function(function) or function.__module__ == "torch.functional"
