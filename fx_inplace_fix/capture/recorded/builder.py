"""Turns a stretch of a run's log into the same trace that the symbolic tracer makes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.hooks import BackwardHook

from ...effects import calls, table, twins
from ...effects.writes import MAKES_LEAF
from ...ir.site import place_of
from ...ir.trace import Alias, OpRecord, Origin, Passage, Site, Trace, Value, Variable
from .entries import Call, Entered, Form, Left, Result, Seen, Write
from .steps import TrainingStep

# What these return sees later writes to the tensor.
_LENDS_MEMORY = frozenset({"numpy", "__array__", "__dlpack__", "untyped_storage", "storage"})


@dataclass(eq=False, kw_only=True)
class RecordedTrace(Trace):
    """What really ran, with what the backward passes among it really read."""

    calls: dict[OpRecord, Call] = field(default_factory=dict)

    def was_read_after(self, saver: OpRecord, writer: OpRecord) -> bool:
        """Whether a backward pass read what `saver` saved, once `writer` had run."""
        return self.calls[saver].read_at >= self.calls[writer].time


def build_trace(steps: Sequence[TrainingStep]) -> RecordedTrace:
    """One trace for `steps`, which follow each other without a gap."""
    models = list({key: model for step in steps for key, model in step.models.items()}.values())
    has_gaps = any(step.has_gaps for step in steps)
    builder = _Builder(RecordedTrace([], [], [], models, shape_specialized=True, has_gaps=has_gaps))
    for step in steps:
        for entry in step.entries:
            builder.add(entry)
    return builder.finish(steps[-1].number)


@dataclass
class _OpenModule:
    """A module that has been entered and not yet left, with the values that it was given."""

    entry: Entered
    inputs: list[Value | None]
    first_op: int


class _Builder:
    """A real tensor is one object under all its names, so a read goes to its newest value."""

    def __init__(self, trace: RecordedTrace) -> None:
        self.trace = trace
        self.values: dict[Seen, Value] = {}
        self.first_in: dict[int, Value] = {}
        """The first value in each memory, by the id of its `MemoryId`."""
        self.open: list[_OpenModule] = []
        self.returned: dict[int, list[Value]] = {}
        """What the models have returned, by memory, as long as nothing has written to it."""
        self.shown: dict[int, list[OpRecord]] = {}
        """By memory, the ops whose result a forward hook gets before the calling line does."""
        self.twins: dict[object, bool] = {}

    def add(self, entry: Call | Entered | Left) -> None:
        if isinstance(entry, Call):
            self._add_call(entry)
        elif isinstance(entry, Entered):
            self._enter(entry)
        elif self.open:  # A stretch may begin inside a module.
            self._leave(self.open.pop(), entry)

    def finish(self, last_step: int) -> RecordedTrace:
        outputs = self.trace.outputs
        outputs += [value for values in self.returned.values() for value in values]
        outputs += [value for seen, value in self.values.items() if seen.last_step > last_step]
        return self.trace

    def _value(self, seen: Seen) -> Value:
        """A tensor that no op of the trace has made comes from before it, or from outside torch."""
        if seen not in self.values:
            twin = self.first_in.get(id(seen.memory)) if seen.memory else None
            value = self.values[seen] = Value(
                seen.name or "a tensor from earlier code",
                Origin.PARAMETER if seen.is_parameter else Origin.STATE,
                alias=Alias.DETACHED if twin else None,
                sources=(twin,) if twin else (),
                nbytes=seen.nbytes,
                dtype=seen.dtype,
                leaf=seen.is_leaf and seen.requires_grad,
                tracked=seen.requires_grad,
                is_parameter=seen.is_parameter,
            )
            self.first_in.setdefault(id(seen.memory), value)
        return self.values[seen]

    def _values(self, tensors: Iterable[Seen]) -> list[Value]:
        return [self._value(seen) for seen in tensors]

    def _leaf(self, leaf: object) -> object:
        return self._value(leaf) if isinstance(leaf, Seen) else leaf

    def _add_call(self, call: Call) -> None:
        op = self._new_op(call)
        before = {seen: self._value(seen) for seen in (*call.operands, *call.state)}
        if call.write is not None:
            self._add_write(op, call, call.write)
        made = {result.tensor: self._add_result(op, call, result) for result in call.results}
        for target in op.writes if op.differentiable and not call.results else ():
            target.identity.tracked = target.base.tracked = True  # As by item assignment.
        if op.name in MAKES_LEAF:
            self._require_grad(op, call)
        if op.name in _LENDS_MEMORY:
            self.trace.outputs += op.operands
        saved = (self._saved(call, *save, before, made) for save in call.saves)
        op.saves = list(dict.fromkeys(value for values in saved for value in values))

    def _new_op(self, call: Call) -> OpRecord:
        callee, name = self._callee_of(call)
        has_line = call.form is not Form.READ
        place = place_of(call.spot) if has_line else None
        code, offset = has_line and call.spot[0] or (None, 0)
        op = OpRecord(
            len(self.trace.ops),
            callee,
            name,
            calls.map_leaves(self._leaf, call.args),
            calls.map_leaves(self._leaf, call.kwargs),
            site=Site(code, offset, call.module),
            place=place,
            write_place=place,
            grad_enabled=call.grad_enabled,
            operands=self._values((*call.operands, *call.state)),
            stack=call.stack,
            is_method=call.form is Form.OP and calls.is_method(callee),
            autocast=call.autocast,
            fixed=self._values(call.state),
            differentiable=self._values(call.differentiable),
            hooked=call.hooked,
            saves_last=call.form is Form.FUNCTION and callee is calls.apply_of(call.callee),
        )
        self.trace.ops.append(op)
        self.trace.calls[op] = call
        return op

    def _callee_of(self, call: Call) -> tuple[Any, str]:
        if call.form is Form.OP:
            return call.callee, calls.short_name(call.callee)
        if call.form is Form.LAYER:
            return call.callee, type(call.callee).__name__
        if call.form is Form.READ:
            return None, call.callee
        if call.callee.__name__ != "BackwardHookFunction":
            return calls.apply_of(call.callee), call.callee.__name__
        is_first = bool(self.open) and self.open[-1].first_op == len(self.trace.ops)
        hook = BackwardHook.setup_input_hook if is_first else BackwardHook.setup_output_hook
        return hook, hook.__name__

    def _add_write(self, op: OpRecord, call: Call, write: Write) -> None:
        op.writes, op.statistics = self._values(write.targets), self._values(write.statistics)
        if call.form is Form.FUNCTION:
            op.write_place = place_of(write.spot)
        if isinstance(op.kwargs.get("out"), Value):
            op.out, op.resizes_out = op.kwargs["out"], write.resizes
        op.has_twin = op.out is None and self._has_twin(call, write)
        op.variables = [
            Variable(
                held.name, held.instruction, held.depth, self._values(held.tensors), held.is_tensor
            )
            for held in write.holders
        ]
        for target in write.targets:
            self.returned.pop(id(target.memory), None)
        if any(held.instruction is None for held in write.holders):
            # A hook may have kept the result, and a copy at the call would hide the write from it.
            for maker in self.shown.pop(id(write.targets[0].memory), ()):
                maker.passage = maker.passage and Passage(maker.passage.inputs, None)

    def _has_twin(self, call: Call, write: Write) -> bool:
        if call.form is Form.FUNCTION:
            return False
        slots = calls.slots_of(call.callee, call.args, call.kwargs)
        if call.form is Form.LAYER:  # The copy has the mode of the first call. Dropout writes.
            slots["training"] = True
        if not twins.gives_same_values(table.row(calls.key_of(call.callee, slots)), write.on_cpu):
            return False
        args, kwargs = calls.map_leaves(
            lambda leaf: write.layouts.get(leaf) if isinstance(leaf, Seen) else leaf,
            (call.args, call.kwargs),
        )
        key = id(call.callee), repr((args, kwargs))
        if key not in self.twins:
            self.twins[key] = twins.keeps_layout(call.callee, args, kwargs)
        return self.twins[key]

    def _add_result(self, op: OpRecord, call: Call, result: Result) -> Value:
        seen = result.tensor
        alias, source = _alias_of(op, call, result)
        old = source and self._value(source)
        value = Value(
            old.name if old and alias is Alias.SAME else _name_of(op, call),
            op=op,
            alias=alias,
            sources=(old,) if old else (),
            position=result.position,
            piece=result.position[-1] if alias is Alias.PIECE else None,
            nbytes=seen.nbytes,
            dtype=seen.dtype,
            leaf=source is None and seen.is_leaf and result.requires_grad,
            tracked=result.requires_grad,
        )
        op.results.append(value)
        if alias is not Alias.ITSELF:
            self.values[seen] = value
        if source and alias is Alias.SAME:
            self.values[source] = value
            if value.tracked and op.grad_enabled:
                value.identity.tracked = value.base.tracked = True
        self.first_in.setdefault(id(seen.memory), value)
        return value

    def _require_grad(self, op: OpRecord, call: Call) -> None:
        seen = call.operands[0]
        old, is_on = self._value(seen), all((*call.args[1:], *call.kwargs.values()))
        if is_on and not old.requires_grad:
            leaf = Value(old.name, op=op, alias=Alias.SAME, sources=(old,), leaf=True)
            leaf.nbytes, leaf.dtype = old.nbytes, old.dtype
            op.results, self.values[seen] = [leaf], leaf
            old.identity.tracked = True

    def _saved(
        self,
        call: Call,
        memory: object,
        seen: Seen | None,
        before: dict[Seen, Value],
        made: dict[Seen, Value],
    ) -> list[Value]:
        """The values that one saved tensor stands for. A kernel's own scratch space has none."""
        written = call.write.targets if call.write else []
        if seen in before and seen not in written:
            return [before[seen]]
        if memory is None:
            return []
        results = [value for each, value in made.items() if each.memory is memory]
        operands = [each for each in before if each.memory is memory]
        if not operands:
            return results[:1]
        unwritten = [before[each] for each in operands if each not in written]
        if seen not in written and unwritten:
            return unwritten
        if call.operands.count(operands[0]) > 1:  # As in `x.mul_(x)`.
            return [before[operands[0]]]
        return [v for v in made.values() if v.alias in (Alias.SAME, Alias.PASSED)][:1] or [
            before[operands[0]]
        ]

    def _enter(self, entry: Entered) -> None:
        for seen in entry.inputs if entry.is_outermost else ():
            value = seen and self._value(seen)
            # A copy where the loop makes its leaf would cut that leaf off from its gradient.
            if seen and value and value.leaf and value.op is not None:
                value = self.values[seen] = Value("argument", Origin.INPUT, leaf=True, tracked=True)
                value.nbytes, value.dtype = seen.nbytes, seen.dtype
                self.trace.inputs.append(value)
        inputs = [None if seen is None else self._value(seen) for seen in entry.inputs]
        self.open.append(_OpenModule(entry, inputs, len(self.trace.ops)))

    def _leave(self, module: _OpenModule, entry: Left) -> None:
        if module.entry.is_opaque:
            passage = Passage(
                module.inputs, None if entry.output is None else self._value(entry.output)
            )
            place = place_of(module.entry.spot)
            own = [op for op in self.trace.ops[module.first_op :] if op.place == place]
            for op in own:
                op.passage = passage
            for seen in entry.tensors if module.entry.has_forward_hooks else ():
                self.shown.setdefault(id(seen.memory), []).extend(own)
            if module.entry.layer is not None:
                _as_layer(module.entry.layer, [op for op in own if op.callee is not None])
        if module.entry.is_outermost:
            # Another caller may read whatever a model returns.
            for seen in entry.tensors:
                self.returned.setdefault(id(seen.memory), []).append(self._value(seen))
            self._add_read("return", self._values(entry.tensors))

    def _add_read(self, name: str, values: list[Value]) -> None:
        ops = self.trace.ops
        ops.append(OpRecord(len(ops), None, name, (), {}, Site(None, 0), None, None, False, values))


def _alias_of(op: OpRecord, call: Call, result: Result) -> tuple[Alias | None, Seen | None]:
    """How a result shares memory, and with which operand."""
    seen, written = result.tensor, call.write.targets if call.write else []
    operands = [*call.operands, *call.state]
    if call.form is Form.FUNCTION:
        if seen in operands:  # Only a tensor that is marked dirty comes back as itself.
            return (Alias.SAME if seen in written else Alias.ITSELF), seen
    elif seen in written or (written and not result.position and _hands_back(call, written)):
        # A repair may hand back a stand-in, where plain PyTorch hands back the tensor.
        return Alias.PASSED if call.hooked else Alias.SAME, seen if seen in written else written[0]
    elif seen in operands:
        return Alias.ITSELF, seen
    sharing = [each for each in operands if seen.memory and each.memory is seen.memory]
    source = next(iter(sharing), None)
    if call.form is Form.FUNCTION and result.position and source:
        same_place = call.args[result.position[0] :][:1]
        source = same_place[0] if same_place and same_place[0] in sharing else source
    if call.hooked or (call.form is Form.FUNCTION and result.view):
        return (Alias.PASSED if result.requires_grad else Alias.VIEW if source else None), source
    if source is None:
        return None, None
    return result.view or (Alias.DATA if op.name == "data" else Alias.DETACHED), source


def _hands_back(call: Call, written: list[Seen]) -> bool:
    """A norm's statistics and an embedding's weight are written, and never returned."""
    return written[0] is call.kwargs.get("out", call.operands[0])


def _name_of(op: OpRecord, call: Call) -> str:
    if op.callee is BackwardHook.setup_input_hook:
        return f"input of {call.module}"
    if op.is_layer or op.callee is BackwardHook.setup_output_hook:
        return f"output of {call.module}"
    return f"result of {op.name}"


def _as_layer(layer: nn.Module, ops: list[OpRecord]) -> None:
    """A layer with forward hooks is logged op by op. If it is one op, that stands for the layer."""
    on_state = Origin.PARAMETER, Origin.STATE
    main = [op for op in ops if not (op.writes and all(v.origin in on_state for v in op.operands))]
    if len(main) == 1 and main[0].operands:
        op = main[0]
        op.callee, op.name, op.is_method = layer, type(layer).__name__, False
        op.args, op.kwargs, op.fixed = (op.operands[0],), {}, op.operands[1:]
        for value in op.results:
            value.name = value.name if value.alias is Alias.SAME else f"output of {op.site.module}"
