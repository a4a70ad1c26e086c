"""Explains a backward pass that needs values which are gone, in terms of the user's loop.

The question is whether the pass enters the graph of an earlier iteration. If it does, some variable
has carried that graph over, and the weights that lie behind it decide what to do about that.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

from torch import Tensor, nn

from ...compat.torch_private import node_number
from ...compat.variables import is_in_loop
from ...ir.hazard import Carried
from ...ir.loop import Carrier, LoopEvidence, Remedy, Role, Stack, Tensors, Variable
from ...ir.site import Instruction, Owner, Place, is_model_code, owner_of, place_at
from .autograd_graph import AutogradGraph, GraphTooDeep, Output, leaves_behind, numbers_of
from .carried import Holder, Holders, carrying, holders_in, origin_of
from .passes import Call, PassRecord, RunningPass
from .variables import describe_variables, named_values


@dataclass(frozen=True)
class Explanation:
    """What the loop has to do with one failed pass."""

    backward_at: Place | None = None
    """The call of backward. If a helper makes it, `caller` is the loop's call of that helper."""
    loop: LoopEvidence | None = None
    is_in_loop: bool = False
    """Whether a loop statement can repeat the pass."""
    is_carried: bool = False
    """Whether the pass runs on into the graph of an earlier iteration."""
    carried: Carried | None = None
    stored_at: Place | None = None
    """The line that assigns the carried tensor."""


class Explainer:
    """Explains each mistake once, because a repaired run meets it again in every iteration."""

    def __init__(self) -> None:
        self._known: dict[tuple[Call, frozenset[Call]], Explanation] = {}

    def of_writes(
        self, running: RunningPass, writes: Iterable[Sequence[Instruction]], written: list[Tensor]
    ) -> Explanation:
        """Explains that the pass needs the `written` tensors. Each write is given as its stack."""
        calls = tuple(dict.fromkeys(map(_users_part, writes)))
        key = running.record.call, frozenset(calls)
        if key not in self._known:
            self._known[key] = _explain(running, running.last_time, calls, numbers_of(written))
        return self._known[key]

    def of_freed_graph(self, running: RunningPass) -> Explanation:
        """Explains that the pass has run into a graph which an earlier pass freed."""
        return _explain(running, running.last_time or running.previous, (), None)


def _explain(
    running: RunningPass,
    earlier: PassRecord | None,
    writes: tuple[Call, ...],
    written: Tensors | None,
) -> Explanation:
    if not running.frames:
        return Explanation()
    with suppress(GraphTooDeep):
        return _Comparison(running, earlier, written).explanation(writes)
    return Explanation(place_at(*running.record.call[-1]))


class _Comparison:
    """Sets the graph of the failed pass beside an `earlier` pass.

    Attributes:
        stale: The nodes that depend on the `written` weights. Without a write, all of them.
        entries: The outputs from before the earlier pass that newer nodes use.
        old: Those of them that a fix has to deal with.
        carriers: The variables that have carried each of those, if all have one.
    """

    def __init__(
        self, running: RunningPass, earlier: PassRecord | None, written: Tensors | None
    ) -> None:
        self.running, self.written = running, written or frozenset()
        self.moment = earlier.moment if earlier else 0
        self.then = earlier.holders if earlier else {}
        self.now = running.record.holders or holders_in(running.frames)
        self.graph = AutogradGraph(running.roots)
        self.nodes = set(map(node_number, self.graph.nodes))
        self.stale = self.nodes if written is None else self.graph.computed_from(written)
        self.entries = self.graph.entries_before(self.moment)
        self.old = [entry for entry in self.entries if entry.node in self.stale]
        if self.old:  # Any other state that is carried along would fail next.
            rebound = self.then.keys() - self.now.keys()
            self.old = [each for each in self.entries if each.node in self.stale or each in rebound]
        self.carriers: Holders = {}
        if self.old and earlier is running.last_time:
            self.carriers = carrying(self.old, self.then, self.now, running.frames)

    def explanation(self, writes: tuple[Call, ...]) -> Explanation:
        """All that is known of the pass. `writes` are the calls that overwrote what it needs."""
        call = self.running.record.call
        holders = self.carriers[self.old[0]] if self.carriers else []
        loop = self._evidence(holders[0].depth if holders else _parting_depth(call, writes), writes)
        backward_at = loop.backward[-1]
        if loop.depth < len(call) - 1:
            backward_at = replace(backward_at, caller=loop.backward[loop.depth])
        is_repeatable = any(is_in_loop(*step) for step in call)
        found = Explanation(backward_at, loop, is_repeatable, is_carried=bool(self.old))
        if not self.old:
            return found
        if not holders or self._has_loop_inside(loop.depth):
            return self._with_name(found, holders or self.now.get(self.old[0], []))
        remedies = self._remedies(loop)
        known = {holder: remedy for holder, remedy in remedies.items() if remedy is not None}
        if undecided := [holder for holder in remedies if holder not in known]:
            return self._with_name(found, undecided)
        return self._with_remedies(found, loop, known)

    def _evidence(self, depth: int, writes: tuple[Call, ...]) -> LoopEvidence:
        running, graph = self.running, self.graph
        variables = {
            frame: describe_variables(frame, self.nodes, self.stale)
            for frame in {running.frames[depth], running.frames[-1]}
        }
        is_alone = running.previous is running.last_time
        return LoopEvidence(
            backward=_places(running.record.call),
            depth=depth,
            variables=variables[running.frames[depth]],
            innermost_variables=variables[running.frames[-1]],
            writes=tuple(map(_places, writes)),
            written=self.written,
            reached=numbers_of(graph.leaves),
            parameters=numbers_of(leaf for leaf in graph.leaves if isinstance(leaf, nn.Parameter)),
            passes=tuple(map(_places, list(running.history.records))),
            accepts_inputs=not graph.has_reentrant_checkpoint(),
            is_only_pass=is_alone and len(self.old) == len(self.entries),
        )

    def _has_loop_inside(self, depth: int) -> bool:
        """Whether the loop is in what that frame has called, as it is for `trainer.fit(model)`."""
        frames = (frame for frame, _ in traceback.walk_stack(self.running.innermost))
        inside = takewhile(lambda frame: frame is not self.running.frames[depth], frames)
        running = (frame for frame in inside if is_model_code(frame.f_code.co_filename))
        return any(is_in_loop(frame.f_code, frame.f_lasti) for frame in running)

    def _remedies(self, loop: LoopEvidence) -> dict[Holder, Remedy | None]:
        fresh = self.graph.leaves_since(self.moment)
        if not loop.is_only_pass:  # Another loss may train them, as a critic's does in PPO.
            values = [named.value for named in named_values(self.running.frames[loop.depth])]
            fresh |= AutogradGraph(values).leaves_since(self.moment)
        remedies: dict[Holder, Remedy | None] = {}
        for entry, holders in self.carriers.items():
            behind = leaves_behind(self.entries[entry])
            for holder in holders:
                if holder not in self.now.get(entry, []):
                    remedies[holder] = _remedy_for_state(behind, fresh, loop)
                elif holder in remedies or _held(holder, self.now) == _held(holder, self.then):
                    remedy = _remedy_for_constant(behind, fresh, loop)
                    remedies[holder] = remedy if remedies.get(holder, remedy) is remedy else None
                else:  # A list that grows, as of log-probabilities, may only need clearing.
                    remedies[holder] = None
        return remedies

    def _with_name(self, found: Explanation, holders: list[Holder]) -> Explanation:
        if not holders:
            return found
        holder = max(holders, key=lambda holder: holder.depth)
        name, stored_at = origin_of(holder, self.running.frames[holder.depth])
        return replace(found, carried=Carried(name, None, holder.expression), stored_at=stored_at)

    def _with_remedies(
        self, found: Explanation, loop: LoopEvidence, remedies: Mapping[Holder, Remedy]
    ) -> Explanation:
        carriers = tuple(
            Carrier(each.expression, each.nesting, remedies[each]) for each in remedies
        )
        # Where a variable and an attribute hold the same tensor, the attribute is what carries it.
        holder = min(remedies, key=lambda holder: holder.owner is None)
        name, stored_at = origin_of(holder, self.running.frames[holder.depth])
        detach_at = {
            Remedy.DETACH_AFTER_BACKWARD: loop.backward[loop.depth],
            Remedy.DETACH_BEFORE_LOOP: stored_at,
            Remedy.RECOMPUTE: None,
        }[remedies[holder]]
        carried = Carried(name, detach_at, holder.expression, remedies[holder] is Remedy.RECOMPUTE)
        loop = replace(loop, carriers=carriers)
        return replace(found, loop=loop, carried=carried, stored_at=stored_at)


def _remedy_for_state(behind: Tensors, fresh: Tensors, loop: LoopEvidence) -> Remedy | None:
    """For a variable that each iteration assigns anew.

    Args:
        behind: The leaves that it was computed from.
        fresh: The leaves that this iteration has reached without it.
        loop: The rest of the evidence.
    """
    # It is enough that some weights go on training. A learned initial state is cut off rightly.
    if behind & fresh or not behind & _optimized(loop):
        return Remedy.DETACH_AFTER_BACKWARD
    return None


def _remedy_for_constant(behind: Tensors, fresh: Tensors, loop: LoopEvidence) -> Remedy | None:
    """For a variable that was computed ahead of the loop."""
    if not behind <= _trained_by(loop.variables.values()):
        return None  # As for `w = torch.randn(3, requires_grad=True) * 0.1`, meant to be a leaf.
    if behind & _optimized(loop) <= fresh:
        return Remedy.DETACH_BEFORE_LOOP if behind & fresh else Remedy.RECOMPUTE
    # With another pass in the loop, that one may be what is meant to train these weights.
    return Remedy.RECOMPUTE if loop.is_only_pass else None


def _optimized(loop: LoopEvidence) -> Tensors:
    optimizers = (each for each in loop.variables.values() if each.role is Role.OPTIMIZER)
    return _trained_by(optimizers) | loop.written


def _trained_by(variables: Iterable[Variable]) -> Tensors:
    return frozenset().union(*(variable.trains for variable in variables))


def _held(holder: Holder, holders: Holders) -> set[Output]:
    return {output for output, found in holders.items() if holder in found}


def _users_part(stack: Sequence[Instruction]) -> Call:
    return tuple(step for step in reversed(stack) if owner_of(step[0].co_filename) is Owner.USER)


def _parting_depth(backward: Call, writes: Iterable[Call]) -> int:
    """The outermost frame in which a write and the backward pass are at different places."""
    depth = len(backward) - 1
    for write in writes:
        parted = (i for i, (own, other) in enumerate(zip(backward, write)) if own != other)
        depth = min(depth, next(parted, depth))
    return depth


def _places(call: Call) -> Stack:
    return tuple(place_at(*step) for step in call)
