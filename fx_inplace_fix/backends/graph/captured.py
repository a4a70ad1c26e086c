"""Repairs a graph that `torch.compile` has captured from a model that has no graph of ours.

Dynamo's fake tensors show which nodes share memory, and the table of effects shows what each op
may save. The only repair is a copy for the saver, which leaves every write and alias as it is:

    relu = x.relu()             relu = x.relu()
                          ->    clone = relu.clone()
    relu *= 1.5                 clone *= 1.5

A needless copy is harmless, and a compiler that functionalizes the graph drops them all again.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, UntypedStorage, fx

from ...compat.dynamo import example_of, set_example
from ...effects import table
from ...effects.calls import Op, slots_of, tensors_in
from ...effects.facts import RESULT
from ...effects.tensors import storages_of
from ...effects.writes import unread_by, written_by
from .ops import copy_to_save, copy_to_write

_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "mod": "remainder"}
_METHODS = _OPERATORS | {f"i{name}": f"{method}_" for name, method in _OPERATORS.items()}
_METHODS |= {"ipow": "pow_", "ifloordiv": "floor_divide_", "neg": "neg", "matmul": "matmul"}


def obstacle_of(graph: fx.Graph, regions: list[fx.Graph]) -> str | None:
    """Why copies in `graph` are not enough, if they are not.

    1. A region is one node here, so its writes are hidden from the nodes around it.
    2. A write to an argument or a buffer may reach what another call has saved.
    3. A function with several results may save an alias of one that is not among them.
    """
    if any(call.written for region in regions for call in _calls_in(region)):
        return "a checkpoint or a custom Function in it writes in place"
    calls = _calls_in(graph)
    inputs = _memory_of([example_of(node) for node in graph.find_nodes(op="placeholder")])
    written = _memory_of([call.written for call in calls])
    if inputs & _memory_of([call.overwritten() for call in calls]):
        return "it writes to an argument or a buffer"
    for call in calls:
        result = example_of(call.node)
        is_fresh = _memory_of(result) - _memory_of((call.args, call.kwargs))
        if not isinstance(result, Tensor) and is_fresh & written and call.is_recorded():
            return "it writes to one of several results of an op"
    return None


def repair_captured(module: fx.GraphModule) -> None:
    if _Repair(module.graph).run():
        module.graph.lint()
        module.recompile()


def _calls_in(graph: fx.Graph) -> list[_Call]:
    return [_Call(node) for node in graph.nodes if node.op in ("call_function", "call_method")]


class _Call:
    """One node, as the call that a torch function mode would see."""

    def __init__(self, node: fx.Node) -> None:
        self.node, self.function = node, _function_of(node)
        self.args, self.kwargs = fx.map_arg((node.args, node.kwargs), example_of)
        self.written = written_by(self.function, self.args, self.kwargs)

    def overwritten(self) -> list[Tensor]:
        """What it writes, apart from the running statistics and step counters of norms."""
        unread = {id(tensor) for tensor in unread_by(self.function, self.args, self.kwargs)}
        counters = {id(t) for t in self.written if t.ndim == 0 and not t.is_floating_point()}
        return [tensor for tensor in self.written if id(tensor) not in unread | counters]

    def is_recorded(self) -> bool:
        return any(tensor.requires_grad for tensor in tensors_in((self.args, self.kwargs)))

    def saved(self) -> tuple[list[Tensor], bool]:
        """The operands that it may save, and whether it may save a result."""
        slots = slots_of(self.function, self.args, self.kwargs)
        operands = {slot: found for slot in slots if (found := [*tensors_in(slots[slot])])}
        needs = {slot for slot in operands if any(t.requires_grad for t in operands[slot])}
        effects = table.look_up(self.function, slots, frozenset(operands))
        if effects is None:
            saved = {*operands, RESULT} if needs else set()
        else:
            saved = {slot for slot, need in effects.saves if need in needs}
        unread = {id(tensor) for tensor in unread_by(self.function, self.args, self.kwargs)}
        tensors = [t for slot in saved & operands.keys() for t in operands[slot]]
        saves_result = any(slot.startswith(RESULT) for slot in saved)
        return [tensor for tensor in tensors if id(tensor) not in unread], saves_result


class _Repair:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.calls = _calls_in(graph)
        self.last_write = {
            storage: position
            for position, call in enumerate(self.calls)
            for storage in _memory_of(call.written)
        }
        # What is filled in and handed on may be a cache, which the next call fills further.
        outputs = fx.map_arg(graph.find_nodes(op="output")[0].args, example_of)
        for storage in _memory_of(outputs) & self.last_write.keys():
            self.last_write[storage] = len(self.calls)
        self.has_changed = False

    def run(self) -> bool:
        for position, call in enumerate(self.calls):
            touched = _memory_of((call.args, call.kwargs, example_of(call.node)))
            if any(self.last_write.get(storage, -1) >= position for storage in touched):
                self._repair(call, position)
        return self.has_changed

    def _repair(self, call: _Call, position: int) -> None:
        def is_written(value: Any, from_position: int) -> bool:
            return any(self.last_write.get(s, -1) >= from_position for s in _memory_of(value))

        node, (operands, saves_result) = call.node, call.saved()
        result = example_of(node)
        is_view = not call.written and _memory_of(result) & _memory_of((call.args, call.kwargs))
        if is_view:  # It saves nothing, and a copy would cut its alias.
            return
        at_risk = {id(tensor) for tensor in operands if is_written(tensor, position)}
        targets = {id(tensor) for tensor in call.written}

        def operand(argument: fx.Node) -> fx.Node:
            key = id(example_of(argument))
            if key in targets:  # Autograd copies a target that it saves.
                targets.remove(key)
                return argument
            return self._add(copy_to_save, argument) if key in at_risk else argument

        with self.graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), operand)
        if saves_result and is_written(result, position + 1):
            if not call.written and isinstance(result, Tensor):
                self._copy_result(node)
            elif len(call.written) == 1 and node.args and call.args[0] is call.written[0]:
                self._write_via_copy(node)

    def _copy_result(self, node: fx.Node) -> None:
        with self.graph.inserting_after(node):
            copy = self._add(copy_to_write, node)
        node.replace_all_uses_with(copy, lambda user: user is not copy)

    def _write_via_copy(self, node: fx.Node) -> None:
        """`y.copy_(y.clone().relu_())`, for an in-place op that saves its result."""
        target: Any = node.args[0]
        with self.graph.inserting_before(node):
            node.update_arg(0, self._add(copy_to_write, target))
        with self.graph.inserting_after(node):
            written_back = self._add(Tensor.copy_, target, node)
        node.replace_all_uses_with(written_back, lambda user: user is not written_back)

    def _add(self, function: Op, source: fx.Node, *others: fx.Node) -> fx.Node:
        self.has_changed = True
        if function is Tensor.copy_:
            node = self.graph.call_method("copy_", (source, *others))
        else:
            node = self.graph.call_function(function, (source,))
        set_example(node, example_of(source))
        return node


def _function_of(node: fx.Node) -> Any:
    """Dynamo records `x += y` as `operator.iadd`, where a mode sees `Tensor.add_`."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), len)  # `len` stands for a method of a non-tensor.
    if getattr(node.target, "__module__", None) != "_operator":
        return node.target
    name = node.target.__name__.strip("_")  # type: ignore[union-attr]
    if not isinstance(fx.map_arg(node.args[0], example_of), Tensor):
        return node.target
    return getattr(Tensor, _METHODS.get(name, f"__{name}__"), node.target)


def _memory_of(value: Any) -> set[UntypedStorage]:
    return {storage for tensor in tensors_in(value) for storage in storages_of(tensor)}
