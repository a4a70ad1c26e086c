"""Carries out a plan on a copy of the graph. Rewriting decides nothing."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import fx, nn

from ...capture.symbolic.proxies import add_extra
from ...capture.symbolic.recorder import add_call
from ...capture.symbolic.result import SymbolicTrace
from ...effects.calls import Args, Kwargs, Op, out_of_place
from ...ir.plan import (
    DIM_POSITION,
    ComputeThenCopy,
    CopyOperand,
    CopyResult,
    OutOfPlace,
    Plan,
    Repair,
    SeparateViews,
    WriteViaCopy,
)
from ...ir.trace import OpRecord, Value
from . import ops


def rewrite(trace: SymbolicTrace, plan: Plan) -> fx.Graph:
    """A new graph with the repairs of `plan`. The trace keeps its own."""
    return _Rewriter(trace, plan).run()


class _Rewriter:
    """Copies the nodes in order. Each one that has a repair becomes the nodes of that repair."""

    def __init__(self, trace: SymbolicTrace, plan: Plan) -> None:
        self.trace, self.graph = trace, fx.Graph()
        self.copied = {repair.value for repair in plan.repairs if isinstance(repair, CopyResult)}
        self.repairs: dict[OpRecord, list[Repair]] = defaultdict(list)
        for repair in plan.repairs:
            if not isinstance(repair, CopyResult):
                self.repairs[repair.op].append(repair)
        self.nodes: dict[fx.Node, fx.Node] = {}
        self.replaced: dict[Value, fx.Node] = {}
        """The node that now stands for a tensor object, under any of its old names."""

    def run(self) -> fx.Graph:
        placeholders = self.trace.graph.find_nodes(op="placeholder")
        for node in placeholders:
            self.nodes[node] = self._emit(node, node.args, {}, node.name)
            self._name_line(node)
        for node in self.trace.graph.nodes:
            op, value = node.meta.get("op"), node.meta.get("value")
            if op in self.repairs:
                self.nodes[node] = self._repair(op)
            elif node.op != "placeholder":
                self.nodes[node] = self._emit(node, *self._arguments(node), node.name)
            if value is not None and value.identity in self.replaced:
                self.replaced[value.identity] = self.nodes[node]
            if value in self.copied:
                self.replaced[value.identity] = self._copy(self.nodes[node], ops.copy_to_write)
            self._name_line(node)
        self.graph.lint()
        return self.graph

    def _name_line(self, original: fx.Node) -> None:
        """The nodes that were just added, repairs included, stand for the line of `original`."""
        self.nodes[original].stack_trace = original.stack_trace
        for node in reversed(self.graph.nodes):
            if node.stack_trace and node is not self.nodes[original]:
                return
            node.stack_trace = original.stack_trace

    def _current(self, node: fx.Node) -> fx.Node:
        value = node.meta.get("value")
        return (value and self.replaced.get(value.identity)) or self.nodes[node]

    def _arguments(
        self, node: fx.Node, first: dict[Any, fx.Node] | None = None, rest: Any = None
    ) -> tuple[Any, Any]:
        """The node's arguments. A value in `first` is swapped once, one in `rest` after that."""
        first, rest = dict(first or {}), rest or {}

        def current(argument: fx.Node) -> fx.Node:
            value = argument.meta.get("value")
            return first.pop(value, None) or rest.get(value) or self._current(argument)

        return fx.map_arg(node.args, current), dict(fx.map_arg(node.kwargs, current))

    def _emit(self, node: fx.Node, args: Args, kwargs: Kwargs, name: str) -> fx.Node:
        return self.graph.create_node(node.op, node.target, args, kwargs, name)

    def _helper(self, function: Op, args: Args, name: str) -> fx.Node:
        return self.graph.create_node("call_function", function, args, name=name)

    def _copy(self, node: fx.Node, function: Op) -> fx.Node:
        return self._helper(function, (node,), f"{node.name.rstrip('_')}_copy")

    def _repair(self, op: OpRecord) -> fx.Node:
        node, repairs = self.trace.nodes[op], {type(repair): repair for repair in self.repairs[op]}
        # The repaired call keeps the old name, so that the diff shows nothing else.
        name, inner_name = node.name, f"{node.name.rstrip('_')}_new"
        operands = {arg.meta.get("value"): self._current(arg) for arg in node.all_input_nodes}
        saved = [repair.value for repair in self.repairs[op] if isinstance(repair, CopyOperand)]
        copies = {value: self._copy(operands[value], ops.copy_to_save) for value in saved}
        written = {value: operands[value] for value in op.writes if value in operands}
        if ComputeThenCopy in repairs:
            args, kwargs = self._arguments(node, rest=copies)
            del kwargs["out"]
            result = self._emit(node, args, kwargs, inner_name)
            return self._helper(ops.write_out, (operands[op.out], result), name)
        args, kwargs = self._arguments(node, written if op.out is None else {}, copies)
        if SeparateViews in repairs:
            position = DIM_POSITION[op.name]
            by_name = kwargs.get("dim", kwargs.get("axis", 0))  # Torch takes NumPy's name too.
            dim = args[position] if len(args) > position else by_name
            pieces = self._emit(node, args, kwargs, inner_name)
            return self._helper(ops.separate_views, (pieces, operands[op.operands[0]], dim), name)
        if OutOfPlace not in repairs and WriteViaCopy not in repairs:
            return self._emit(node, args, kwargs, name)

        ((target, old),) = written.items()
        if OutOfPlace in repairs and op.has_twin:
            is_activation = op.is_layer or "inplace" in kwargs
            if is_activation and (not target.identity.sources or op.hooked):
                result = self._twin(op, args, kwargs, name)
            else:
                result = self._helper(
                    ops.like, (self._twin(op, args, kwargs, inner_name), old), name
                )
            self.replaced[target.identity] = result
            return result
        copy = self._copy(old, ops.copy_to_write)
        arguments = self._arguments(node, {target: copy}, copies)
        if OutOfPlace in repairs:
            self.replaced[target.identity] = copy
            return self._emit(node, *arguments, name)
        result = self._emit(node, *arguments, inner_name)
        written_back = self.graph.create_node("call_method", "copy_", (old, copy), name=name)
        if not op.results[0].position:
            return written_back
        # A Function with several outputs hands back the written tensor among them.
        return self._helper(ops.swapped, (result, copy, written_back), f"{inner_name}s")

    def _twin(self, op: OpRecord, args: Args, kwargs: Kwargs, name: str) -> fx.Node:
        if isinstance(op.callee, nn.Module):
            twin, key = (
                ops.OutOfPlaceLayer(op.callee, op.hooked),
                (id(op.callee), op.hooked),
            )
            path = add_extra(self.trace.extras, f"out_of_place_{op.name.lower()}", twin, key)
            return self.graph.create_node("call_module", path, args, kwargs, name)
        function, kwargs = out_of_place(op.callee, kwargs)  # type: ignore[misc]
        return add_call(self.graph, function, args, kwargs, name)
