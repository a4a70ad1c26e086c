"""A rewritten graph, ready to run, with the test of whether it may."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn

from ..capture.symbolic.preconditions import Location
from ..capture.symbolic.proxies import EXTRAS
from ..capture.symbolic.regions import regions_in
from ..capture.symbolic.signature import Signature, input_signature
from ..compat.torch_private import BACKWARD_HOOKS
from ..effects.tensors import refusal, storage_of
from ..ir.plan import CopyResult
from ..ir.trace import Origin, Value
from ..pipeline import Analysis


class Specialization:
    def __init__(self, model: nn.Module, analysis: Analysis, signature: Signature) -> None:
        trace, findings, flow = analysis.trace, analysis.findings, analysis.flow
        self.shape_specialized, self.preconditions = analysis.shape_specialized, trace.preconditions
        self.input_signature = input_signature(
            signature.bind(analysis.call.args, analysis.call.kwargs), self.shape_specialized, []
        )
        self.regions = regions_in(analysis.repaired)
        self.model, self.extras = model, trace.extras
        self.use(analysis.repaired)

        def positions(values: Any) -> list[int]:
            return [i for i, value in enumerate(trace.inputs) if value in values]

        copied = {r.value for r in analysis.plan.repairs if isinstance(r, CopyResult)}
        written = set(findings.written) - copied
        memories = {flow.memory[save.value] for save in findings.exposed}
        exposed: set[Value] = {value for memory in memories for value in memory.values}
        self.written_inputs, self.saved_inputs = positions(written), positions(exposed)
        self.written_state = [at for value, at in trace.locations.items() if value in written]
        self.saved_state = [at for value, at in trace.locations.items() if value in exposed]
        if self.written_state:
            self.preconditions.apart(self.written_state + self.saved_state)
        self.saves_output = any(v in exposed and v.origin is Origin.LOCAL for v in trace.outputs)
        self.needs_guard = bool(self.written_inputs and (self.saved_inputs or self.saves_output))
        """Whether a later call, which this graph knows nothing of, may overwrite what it saves."""

    def use(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.run: Callable[..., Any] = _compile(graph)
        self.mirror = _mirror(self.model, self.extras, graph)

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """The graph takes what it writes for ordinary memory that no other input shares."""
        if self.written_state:
            given = set(map(storage_of, tensors))
            if not given.isdisjoint(map(storage_of, _at(self.written_state))):
                return False
        if not self.written_inputs:
            return True
        users = Counter(map(storage_of, (*tensors, *_at(self.saved_state))))
        written = (tensors[position] for position in self.written_inputs)
        return all(users[storage_of(tensor)] == 1 and not refusal(tensor) for tensor in written)

    def saved_tensors(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        kept = [inputs[position] for position in self.saved_inputs]
        kept += outputs if self.saves_output else ()
        return [*_at(self.saved_state), *(tensor.detach() for tensor in kept)]


def specializations_of(
    model: nn.Module, analyses: list[Analysis], signature: Signature
) -> list[Specialization]:
    general = [analysis for analysis in analyses if not analysis.shape_specialized]
    # A graph for any shape serves as well as an exact one that makes the same repairs.
    needed = [a for a in analyses if not (a.shape_specialized and any(map(a.repairs_as, general)))]
    specializations = [Specialization(model, a, signature) for a in needed if a.obstacle is None]
    written = {
        (id(table), key)
        for specialization in specializations
        for table, key in specialization.written_state
    }
    for (
        specialization
    ) in specializations:  # As a train call moves the statistics that an eval call saved.
        specialization.needs_guard |= any(
            (id(table), key) in written for table, key in specialization.saved_state
        )
    return specializations


def _at(locations: list[Location]) -> list[Tensor]:
    return [table[key] for table, key in locations]


def _compile(graph: fx.Graph) -> Callable[..., Any]:
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<eval_with_key>.repaired", "exec"), namespace)
    return namespace.pop("forward")


class _Mirror:
    """Stands for a module in the graph's code, and finds its layers faster than the module does."""

    def __init__(self, module: nn.Module) -> None:
        self._mirrored = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mirrored, name)


def _mirror(model: nn.Module, extras: nn.Module, graph: fx.Graph) -> _Mirror:
    """The preconditions say that no layer was replaced or hooked, so `forward` can be bound now."""
    root = _Mirror(model)
    vars(root)[EXTRAS] = extras
    paths = {
        tuple(str(node.target).split(".")): node.op
        for node in graph.nodes
        if node.op in ("get_attr", "call_module")
    }
    parents = {path[:length] for path in paths for length in range(1, len(path))}
    for path, op in paths.items():
        nested = path in parents or any(path[:length] in paths for length in range(len(path)))
        if op == "get_attr" or nested:
            continue
        owner = root
        for part in path[:-1]:
            if not isinstance(getattr(owner, part), _Mirror):
                vars(owner)[part] = _Mirror(getattr(owner, part))
            owner = getattr(owner, part)
        layer = getattr(owner, path[-1])
        hooked = any(vars(layer)[name] for name in BACKWARD_HOOKS)
        vars(owner)[path[-1]] = layer if hooked else layer.forward
    return root
