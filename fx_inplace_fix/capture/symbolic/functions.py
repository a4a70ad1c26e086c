"""Records a custom autograd Function as one node, so that its backward is kept."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ...effects.calls import Args, apply_of, tensors_in
from ...ir.trace import Alias, OpRecord, Origin, Value
from .outcome import result_name, written_in_place
from .proxies import Example
from .recorder import Recorder
from .result import Untraceable
from .watch import for_model, paused


class _Context:
    """Takes the place of `ctx`, and notes what the Function declares."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.declared: dict[str, tuple[Any, ...]] = {"saved": (), "dirty": (), "constant": ()}

    def save_for_backward(self, *tensors: Any) -> None:
        self.declared["saved"] = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.declared["dirty"] = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.declared["constant"] = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward-mode derivatives read these at once, before any write."""

    def set_materialize_grads(self, value: bool) -> None:
        """Concerns backward alone."""


def record_function(recorder: Recorder, function: type[torch.autograd.Function], args: Args) -> Any:
    """Traces the Function's forward to learn its effects, and keeps only the call."""
    proxies = recorder.proxies
    with paused():
        arguments = recorder.argument(args)
        recording = torch.is_grad_enabled()
        needs = [isinstance(a, Tensor) and proxies[a].value.requires_grad for a in args]
        context = _Context(tuple(recording and need for need in needs))
        first, last_node = len(recorder.ops), next(iter(reversed(recorder.graph.nodes)))
        torch.set_grad_enabled(False)
    if function.setup_context is torch.autograd.Function.setup_context:
        output = for_model(function.forward, context, *args)
    else:
        output = for_model(function.forward, *args)
        for_model(function.setup_context, context, args, output)
    with paused():
        torch.set_grad_enabled(recording)
        inner = recorder.ops[first:]
        del recorder.ops[first:]
        _erase_after(recorder.graph, last_node)
        target = apply_of(function)
        op = recorder.add_op(target, recorder.graph.call_function(target, arguments), args, {})
        op.differentiable = [proxies[a].value for a, n in zip(args, context.needs_input_grad) if n]
        op.saves_last, op.variables = True, recorder.variables()
        return _Summary(recorder, op, inner, context).proxies(output, args)


def _erase_after(graph: fx.Graph, last: fx.Node) -> None:
    for node in reversed(graph.nodes):
        if node is last:
            return
        if node.op != "get_attr":
            graph.erase_node(node)


class _Summary:
    """Says what the ops inside a Function did, in terms of the values outside it."""

    def __init__(
        self, recorder: Recorder, op: OpRecord, inner: list[OpRecord], context: _Context
    ) -> None:
        self.recorder, self.op, self.inner = recorder, op, set(inner)
        value_of = {
            name: [recorder.proxies[t].value for t in tensors_in(tensors)]
            for name, tensors in context.declared.items()
        }
        self.dirty = {value.identity for value in value_of["dirty"]}
        self.constant = {value.identity for value in value_of["constant"]}
        # Autograd checks no tensor that is kept as an attribute, but backward reads it too.
        kept = [value for name, value in vars(context).items() if name != "declared"]
        saved = value_of["saved"] + [recorder.proxies[t].value for t in tensors_in(kept)]
        self.saved = {self._source(value) for value in saved} if op.differentiable else set()
        for inside in inner:
            for written in map(self._source, inside.writes):
                if written.op not in self.inner and written not in op.writes:
                    op.write_place = op.write_place if op.writes else inside.write_place
                    op.writes.append(written)
        outer = [v for v in self.saved if v.op not in self.inner and v.identity not in self.dirty]
        op.saves = sorted(outer, key=lambda value: value.name)
        used = (self._source(value) for inside in inner for value in inside.operands)
        op.fixed = [v for v in used if v.op not in self.inner and v not in op.operands]
        op.operands += op.fixed

    def proxies(self, output: Any, args: Args) -> Any:
        whole = self.recorder.proxies.nodes[self.op]
        if not isinstance(output, tuple):
            return self._proxy(output, whole, (), args)
        graph = self.recorder.graph
        return tuple(
            self._proxy(item, graph.call_function(operator.getitem, (whole, i)), (i,), args)
            for i, item in enumerate(output)
        )

    def _source(self, value: Value) -> Value:
        """The value outside that `value` aliases, or else the one inside that owns its memory."""
        while value.op in self.inner and value.sources:
            value = value.sources[0]
        return value

    def _proxy(self, item: Any, node: fx.Node, position: tuple[int, ...], args: Args) -> Any:
        if item is None:
            return None
        if not isinstance(item, Tensor):
            raise Untraceable(f"`{self.op.name}` returns something other than tensors")
        proxies = self.recorder.proxies
        made, source = proxies[item], self._source(proxies[item].value)
        if made.value.identity in self.dirty:
            argument = next(a for a in tensors_in(args) if proxies[a].value is source)
            proxy, value = written_in_place(proxies, argument, self.op, node)
        else:
            outside = source.op not in self.inner
            value = Value(
                result_name(self.op),
                Origin.LOCAL,
                self.op,
                Alias.PASSED if outside or made.value.identity.alias is Alias.VIEW else None,
                (source,) if outside else (),
                nbytes=made.value.nbytes,
                dtype=made.value.dtype,
            )
            proxy = proxies.new(value, Example(proxies.example_of(made), made.example.dynamic))
        value.position = position
        proxies.bind(value, node)
        if self.op.differentiable and made.value.identity not in self.constant:
            value.tracked = value.identity.tracked = value.base.tracked = True
        self.op.results.append(value)
        if source in self.saved and source not in self.op.saves:
            self.op.saves.append(value)
        return proxy
