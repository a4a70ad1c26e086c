"""Turns one call into a node, an op and new proxies."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...compat.tracing import any_autocast
from ...effects import calls, table, twins
from ...effects.calls import Args, Kwargs, Op
from ...effects.devices import on_any_device
from ...effects.facts import Effects
from ...effects.layers import stand_in
from ...effects.measure import Sample, measure
from ...ir.site import place_of, spot
from ...ir.trace import UNKNOWN, OpRecord, Site, Variable
from ..holders import holders_in, model_frames
from ..sandbox import same_torch_stream
from .outcome import TENSOR, Operands, Outcome
from .proxies import Proxies, Traced, has_attributes, is_proxy
from .result import Untraceable
from .signature import CONSTANTS
from .symbols import COMPARISONS, Pieces, Symbol
from .watch import for_model

MAX_OPS = 100_000
_INFER_DTYPE = torch.tensor, torch.as_tensor, torch.asarray


class Recorder:
    """Keeps the graph and the list of ops in step, and finds out what each call does."""

    def __init__(self, proxies: Proxies) -> None:
        self.proxies, self.graph = proxies, proxies.graph
        self.shape_specialized = proxies.shape_specialized
        self.ops: list[OpRecord] = []
        self.depends_on_layouts = self.shape_specialized
        self.running = [""]
        """The paths of the modules that are running, innermost last."""
        self.executed_layers: list[nn.Module] = []
        self.has_symbols = False
        self.hides_singleton = False
        """Whether a symbol may stand for a bool or a dtype, which code compares with `is`."""

    def record(self, callee: Op, args: Sequence[Any], kwargs: Kwargs) -> Any:
        if callee not in _INFER_DTYPE:  # Plain numbers are faster, and compile better.
            args, kwargs = calls.map_leaves(_plain_number, (tuple(args), kwargs))
        out = kwargs.get("out")
        if out is not None and not isinstance(out, Tensor):
            raise Untraceable("forward passes several tensors as `out=`")
        given = kwargs if out is None else {k: v for k, v in kwargs.items() if k != "out"}
        slots = calls.slots_of(callee, tuple(args), given)
        state = calls.state_of(callee) if isinstance(callee, nn.Module) else {}
        operands = [
            (slot, self.proxies[tensor])
            for slot, value in (slots | state).items()
            for tensor in calls.tensors_in(value)
        ]
        known = table.look_up(callee, slots, frozenset(slot for slot, _ in operands))
        has_twin = twins.gives_same_values(known, self.proxies.on_cpu)
        if has_twin and self.shape_specialized:
            has_twin = twins.keeps_layout(callee, *calls.map_leaves(self._layout, (args, given)))
        result, effects = self._effects(callee, args, given, operands, known)
        self.has_symbols |= "*" in effects.returns and not self.shape_specialized

        if any(sum(slot == written for slot, _ in operands) > 1 for written in effects.writes):
            raise Untraceable("forward writes a list of tensors in one call")
        op = self.add_op(callee, self._node(callee, args, kwargs), args, kwargs)
        op.operands = [traced.value for _, traced in operands]
        op.fixed = [self.proxies[tensor].value for tensor in state.values()]
        op.has_twin = has_twin
        dynamic = self._has_dynamic_shape(callee, (args, given), operands, known)
        outcome = Outcome(self.proxies, op, effects, operands, dynamic)
        if out is not None or any(value not in op.fixed for value in op.writes):
            op.variables = self.variables()
        if out is not None:
            return outcome.into(out, result)
        return outcome.returned(result, [*calls.tensors_in([args, given])])

    def add_op(self, callee: Op, node: fx.Node, args: Sequence[Any], kwargs: Kwargs) -> OpRecord:
        """Starts the record of the call that `node` makes. The caller fills in its effects."""
        if len(self.ops) >= MAX_OPS:
            raise Untraceable(f"the graph would have over {MAX_OPS:,} ops")
        name = type(callee).__name__ if isinstance(callee, nn.Module) else calls.short_name(callee)
        taken = spot()
        place, (code, offset) = place_of(taken), taken[0] or (None, 0)
        op = OpRecord(
            len(self.ops),
            callee,
            name,
            calls.map_leaves(self._leaf_value, tuple(args)),
            calls.map_leaves(self._leaf_value, kwargs),
            site=Site(code, offset, self.running[-1]),
            place=place,
            write_place=place,
            grad_enabled=torch.is_grad_enabled(),
            operands=[self.proxies[tensor].value for tensor in calls.tensors_in((args, kwargs))],
            stack=tuple((frame.f_code, frame.f_lasti) for frame in model_frames(sys._getframe())),
            is_method=calls.is_method(callee),
            autocast=any_autocast(),
        )
        self.proxies.nodes[op] = node
        node.meta["op"] = op
        self.ops.append(op)
        return op

    def variables(self) -> list[Variable]:
        """Those of the model's running frames that hold proxies."""
        found = []
        for holder in holders_in(model_frames(sys._getframe()), is_proxy):
            values = [self.proxies[t].value for t in holder.tensors] if holder.is_all else None
            # An attribute of a tensor may be read anywhere, and a copy would lack it.
            at = None if any(map(has_attributes, holder.tensors)) else holder.instruction
            found.append(Variable(holder.name, at, holder.depth, values, holder.is_tensor))
        return found

    def symbol(self, function: Op, args: Sequence[Any], about: str) -> Symbol:
        """Records a call that gives a Python value."""
        self.has_symbols = True
        self.hides_singleton |= function in COMPARISONS
        node = self._node(function, args, {})
        example = None
        if self._executable([self.proxies[t] for t in calls.tensors_in(args)], args):
            example = for_model(function, *self.examples_in(args))
        return Symbol(self.symbol, node, about, example)

    def argument(self, value: Any) -> Any:
        """`value` as an argument of a node."""
        return calls.map_leaves(self._leaf_argument, value)

    def examples_in(self, value: Any) -> Any:
        def example(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return self.proxies.example_of(self.proxies[leaf])
            return leaf.example if isinstance(leaf, Symbol) else leaf

        return calls.map_leaves(example, value)

    def _leaf_value(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.proxies[leaf].value
        return UNKNOWN if isinstance(leaf, Symbol) else leaf

    def _leaf_argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.proxies.node_of(leaf)
        if isinstance(leaf, Pieces):
            leaf.force()
        if isinstance(leaf, Symbol):
            return leaf.node
        if type(leaf) in CONSTANTS:
            return leaf
        # These are made anew in each call: `x[range(2)]` is not `x[0, 1]`.
        if type(leaf) is range:
            return self.graph.call_function(range, (leaf.start, leaf.stop, leaf.step))
        if type(leaf) is torch.Size:
            return self.graph.call_function(torch.Size, (tuple(leaf),))
        if _is_numpy_number(leaf):
            return self.graph.call_function(type(leaf), (leaf.item(),))
        raise Untraceable(f"forward passes a {type(leaf).__name__} to an op")

    def _node(self, callee: Op, args: Sequence[Any], kwargs: Kwargs) -> fx.Node:
        args, kwargs = self.argument((tuple(args), kwargs))
        if isinstance(callee, nn.Module):
            return self.graph.create_node("call_module", self.proxies.path_of(callee), args, kwargs)
        return add_call(self.graph, callee, args, kwargs)

    def _executable(self, operands: list[Traced], arguments: Any) -> bool:
        return all(map(self.proxies.has_example, operands)) and all(
            symbol.example is not None for symbol in _symbols_in(arguments)
        )

    def _effects(
        self,
        callee: Op,
        args: Sequence[Any],
        kwargs: Kwargs,
        operands: Operands,
        known: Effects | None,
    ) -> tuple[Any, Effects]:
        """The result, real or only its structure, and what the call does."""
        if not self._executable([traced for _, traced in operands], (args, kwargs)):
            if (
                known is None
                or table.count_varies(callee)
                or len(known.returns) != 1
                and "*" not in known.returns
            ):
                name = calls.key_of(callee, {})
                raise Untraceable(f"what `{name}` does is not known without example inputs")
            for slot, traced in operands:
                if slot in known.writes and traced.real is None:
                    traced.example.tensor = None
            return _unknown_result(
                "*" if "*" in known.returns else next(iter(known.returns))
            ), known
        # A stock layer that only reads its operands can have the model's own, and no copies.
        only_reads = isinstance(callee, nn.Module) and known and not (known.writes or known.aliases)
        result, measured = self._execute(callee, args, kwargs, operands, copy=not only_reads)
        self.depends_on_layouts |= known is None or "*" in measured.returns
        if table.count_varies(callee) and any(t.example.dynamic for _, t in operands):
            raise Untraceable(f"the number of results of `{calls.name_of(callee)}` depends on data")
        if known is None:
            return result, measured
        if not self.shape_specialized:
            return result, known
        kept = Effects(writes=known.unseen, unseen=known.unseen)
        if any(traced.example.dynamic for _, traced in operands):
            kept |= Effects(aliases=known.aliases)  # Other shapes may give a view, not a copy.
        return result, measured | kept

    def _execute(
        self, callee: Op, args: Sequence[Any], kwargs: Kwargs, operands: Operands, copy: bool
    ) -> Any:
        examples: dict[Traced, Any] = {t: self.proxies.example_of(t, copy) for _, t in operands}
        samples = [Sample(slot, examples[t], t.value.requires_grad) for slot, t in operands]
        used: dict[Traced, Tensor] = {}

        def run(swap: Callable[[Tensor], Tensor]) -> Any:
            def real(leaf: Any) -> Any:
                if isinstance(leaf, Tensor):
                    return used.setdefault(self.proxies[leaf], swap(examples[self.proxies[leaf]]))
                return leaf.example if isinstance(leaf, Symbol) else leaf

            function = stand_in(callee, real).forward if isinstance(callee, nn.Module) else callee
            return for_model(
                function, *calls.map_leaves(real, args), **calls.map_leaves(real, kwargs)
            )

        if isinstance(callee, nn.Module):
            self.executed_layers.append(callee)
        with same_torch_stream():
            result, effects = measure(run, samples)
        effects = on_any_device(calls.key_of(callee, {}).partition(" ")[0], effects)
        for slot, traced in operands:
            if slot in effects.writes or any(slot == source for _, source, _ in effects.aliases):
                traced.example.tensor = used[traced].detach()
        return result, effects

    def _layout(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.example if isinstance(leaf, Symbol) else leaf
        traced = self.proxies[leaf]
        example = traced.real if traced.example.tensor is None else traced.example.tensor
        return None if example is None else twins.Layout.of(example)

    def _has_dynamic_shape(
        self, callee: Op, arguments: Any, operands: Operands, known: Effects | None
    ) -> bool:
        if known is None or _symbols_in(arguments) or any(t.example.dynamic for _, t in operands):
            return True
        given = ((slot, traced) for slot, traced in operands if not slot.startswith("."))
        examples = [(s, t.example.tensor if t.real is None else t.real) for s, t in given]
        others = [example for _, example in examples[1:] if example is not None]
        if (
            any(s not in known.operands and e is not None and e.numel() == 1 for s, e in examples)
            or any(other.ndim == 0 and not other.is_floating_point() for other in others)
            or ("*" in known.returns and others)
        ):
            return True  # A tensor may stand for a size.
        if callee is Tensor.__getitem__:
            return any(index.dtype in (torch.bool, torch.uint8) for index in others)
        return "dynamic shape" in known.traits


def add_call(
    graph: fx.Graph, function: Op, args: Args, kwargs: Kwargs, label: str | None = None
) -> fx.Node:
    """Adds the node that fx itself would use for this function, method or attribute."""
    name = calls.short_name(function)
    if calls.is_attribute(function):
        return graph.create_node("call_function", getattr, (args[0], name), name=name.lower())
    if name in ("__getitem__", "__setitem__"):
        return graph.call_function(getattr(operator, name), args)
    if calls.is_method(function):
        return graph.create_node("call_method", name, args, kwargs, label)
    return graph.create_node("call_function", function, args, kwargs, label)


def _unknown_result(structure: Any) -> Any:
    if isinstance(structure, str):
        return {"T": TENSOR, "N": None}.get(structure, structure)
    name, *items = structure
    kind = {"tuple": tuple, "list": list}.get(name) or getattr(torch.return_types, name)
    return kind([_unknown_result(item) for item in items])


def _is_numpy_number(value: Any) -> bool:
    is_number = type(value).__module__ == "numpy" and isinstance(value, Number)
    return is_number and type(value.item()) in CONSTANTS


def _plain_number(value: Any) -> Any:
    return value.item() if _is_numpy_number(value) else value


def _symbols_in(value: Any) -> list[Symbol]:
    return [leaf for leaf in calls.leaves_in(value) if isinstance(leaf, Symbol)]
