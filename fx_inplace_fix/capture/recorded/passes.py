"""Follows the backward passes of a run, and explains one that fails in terms of the user's loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType

from torch import Tensor, nn

from ...compat.torch_private import next_node_number, node_number
from ...compat.variables import is_in_loop
from ...ir.hazard import Carried
from ...ir.loop import Carrier, LoopEvidence, Remedy, Role, Stack, Tensors, Variable
from ...ir.site import Instruction, Owner, Place, owner_of, place_at
from .autograd_graph import AutogradGraph, GraphTooDeep, leaves_behind, numbers_of
from .carried import Holder, Holders, carrying, holders_in, origin_of
from .variables import describe_variables, users_frames

# State is carried from the second iteration on, or once a few gradients have been accumulated.
# Searching the variables in later passes would cost time, and tell nothing new.
_SEARCHED_PASSES = 8

Call = tuple[Instruction, ...]  # Where each of the user's frames stands, outermost first.


@dataclass(frozen=True)
class _Run:
    """One backward pass."""

    call: Call
    repeats: int
    """How many earlier passes had the same call."""
    moment: int
    """The number that the next autograd node had when it began."""
    holders: Holders


@dataclass(frozen=True)
class Explanation:
    """What the loop has to do with a pass that needed values which were gone."""

    loop: LoopEvidence | None = None
    is_carried: bool = False
    """Whether the pass runs on into the graph of an earlier iteration."""
    carried: Carried | None = None
    stored_at: Place | None = None
    """The line that assigns the carried tensor."""
    is_in_loop: bool = False
    """Whether a loop statement repeats a pass that is not carried."""


@dataclass
class Passes:
    """The history of a run's backward passes. It keeps no tensor and no frame."""

    runs: dict[Call, _Run] = field(default_factory=dict)
    """The last pass of each call."""
    latest: _Run | None = None
    explained: dict[object, Explanation] = field(default_factory=dict)

    def begin(self, roots: Sequence[object]) -> RunningPass:
        """Notes the pass that the calling code is about to run from `roots`."""
        frames = users_frames()
        call = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        last_time, previous = self.runs.get(call), self.latest
        repeats = last_time.repeats + 1 if last_time else 0
        holders = holders_in(frames) if repeats < _SEARCHED_PASSES else {}
        run = self.runs[call] = self.latest = _Run(call, repeats, next_node_number(), holders)
        return RunningPass(self, list(roots), frames, run, last_time, previous)


@dataclass
class RunningPass:
    """A backward pass that has begun. It holds frames and tensors, so drop it when it ends."""

    history: Passes
    roots: Sequence[object]
    frames: list[FrameType]
    run: _Run
    last_time: _Run | None
    """The last pass with the same call."""
    previous: _Run | None
    """The last pass of all."""

    def place(self, loop: LoopEvidence | None) -> Place | None:
        """The call of backward. If a helper makes it, `caller` is the loop's call of the helper."""
        places = _places(self.run.call)
        if loop is None or loop.depth == len(places) - 1:
            return places[-1] if places else None
        return replace(places[-1], caller=places[loop.depth])

    def explain_writes(
        self, writes: Iterable[Sequence[Instruction]], written: list[Tensor]
    ) -> Explanation:
        """Explains that the pass needs the `written` tensors. Each write is a stack."""
        calls = tuple(dict.fromkeys(_users_part(stack) for stack in writes))
        explained, key = self.history.explained, (self.run.call, frozenset(calls))
        if key not in explained:  # A repaired run meets the same mistake in each iteration.
            explained[key] = self._explain(calls, numbers_of(written), self.last_time)
        return explained[key]

    def explain_freed_graph(self) -> Explanation:
        """Explains that the pass has run into a graph which an earlier pass freed."""
        return self._explain((), None, self.last_time or self.previous)

    def _explain(
        self, writes: tuple[Call, ...], written: Tensors | None, earlier: _Run | None
    ) -> Explanation:
        """Looks for ways from this pass into the graph that the `earlier` pass ran through."""
        if not self.frames:
            return Explanation()
        try:
            graph = AutogradGraph(self.roots)
        except GraphTooDeep:
            return Explanation()
        in_pass = set(map(node_number, graph.nodes))
        stale = in_pass if written is None else graph.computed_from(written)
        entries = graph.entries_before(earlier.moment) if earlier else {}
        now = self.run.holders or holders_in(self.frames)
        old = [entry for entry in entries if entry.node in stale]
        if old and earlier is not None:  # Other state is as good as stale: its turn comes next.
            rebound = earlier.holders.keys() - now.keys()
            old = [entry for entry in entries if entry.node in stale or entry in rebound]
        holders = {}
        if old and earlier is not None and earlier is self.last_time:
            holders = carrying(old, earlier.holders, now, self.frames)

        depths = [holder.depth for found in holders.values() for holder in found]
        depth = depths[0] if depths else _parting_depth(self.run.call, writes)
        loop = LoopEvidence(
            backward=_places(self.run.call),
            depth=depth,
            variables=describe_variables(self.frames[depth], in_pass, stale),
            writes=tuple(map(_places, writes)),
            written=written or frozenset(),
            reached=numbers_of(graph.leaves),
            parameters=numbers_of(t for t in graph.leaves if isinstance(t, nn.Parameter)),
            passes=tuple(map(_places, list(self.history.runs))),
            accepts_inputs=not any("CheckpointFunction" in node.name() for node in graph.nodes),
            is_only_pass=self.previous is self.last_time and len(old) == len(entries),
        )
        if earlier is None or not old:
            return Explanation(loop, is_in_loop=any(is_in_loop(*step) for step in self.run.call))
        if not holders:
            return self._without_remedy(loop, now.get(old[0], []))

        fresh = graph.leaves_since(earlier.moment)
        remedies = {}
        for entry, found in holders.items():
            behind = leaves_behind(entries[entry])
            for holder in found:
                remedies[holder] = _remedy(holder in now.get(entry, []), behind, fresh, loop)
        known = {holder: remedy for holder, remedy in remedies.items() if remedy is not None}
        if len(known) < len(remedies):
            return self._without_remedy(
                loop, [holder for holder in remedies if holder not in known]
            )
        return self._with_remedies(loop, known)

    def _with_remedies(self, loop: LoopEvidence, remedies: Mapping[Holder, Remedy]) -> Explanation:
        carriers = tuple(Carrier(h.expression, h.nesting, remedies[h]) for h in remedies)
        # Where a variable and an attribute hold the same tensor, the attribute is what carries it.
        holder = min(remedies, key=lambda holder: holder.owner is None)
        name, stored_at = origin_of(holder, self.frames[holder.depth])
        detach_at = {
            Remedy.DETACH_AFTER_BACKWARD: loop.backward[loop.depth],
            Remedy.DETACH_BEFORE_LOOP: stored_at,
            Remedy.RECOMPUTE: None,
        }[remedies[holder]]
        carried = Carried(name, detach_at, holder.expression, remedies[holder] is Remedy.RECOMPUTE)
        return Explanation(replace(loop, carriers=carriers), True, carried, stored_at)

    def _without_remedy(self, loop: LoopEvidence, holders: list[Holder]) -> Explanation:
        if not holders:
            return Explanation(loop, is_carried=True)
        holder = max(holders, key=lambda holder: holder.depth)
        name, stored_at = origin_of(holder, self.frames[holder.depth])
        return Explanation(loop, True, Carried(name, None, holder.expression), stored_at)


def _remedy(
    is_constant: bool, behind: Tensors, fresh: Tensors, loop: LoopEvidence
) -> Remedy | None:
    """What to do with a carrier, given the leaves `behind` it and those reached without it."""
    variables = loop.variables.values()
    optimized = _trained_by(v for v in variables if v.role is Role.OPTIMIZER) | loop.written
    cut_off = (behind & optimized) - fresh
    if not is_constant:
        # A learned initial state is cut off too, and the first iteration has trained it.
        return Remedy.DETACH_AFTER_BACKWARD if behind & fresh or not cut_off else None
    if not behind <= _trained_by(variables):
        return None  # As for `w = torch.randn(3, requires_grad=True) * 0.1`, meant to be a leaf.
    if not cut_off:
        return Remedy.DETACH_BEFORE_LOOP if behind & fresh else Remedy.RECOMPUTE
    # With another pass in the loop, that one may be what is meant to train these weights.
    return Remedy.RECOMPUTE if loop.is_only_pass else None


def _trained_by(variables: Iterable[Variable]) -> Tensors:
    return frozenset().union(*(variable.trains for variable in variables))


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
