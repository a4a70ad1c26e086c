"""The calls that each source line serves. A line's edit must be right for every one of them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, TypeVar

from ...ir.site import Instruction, Owner, Place, owner_of, place_at
from ...ir.trace import OpRecord, Value
from ...pipeline import PlannedTrace
from .constructors import Constructors
from .fixes import CannotPatch
from .source import Source, Sources
from .static.program import Program
from .static.project import Project

T = TypeVar("T")


class Frame(NamedTuple):
    """One frame of an op's stack."""

    op: OpRecord
    depth: int


class Lines:
    """What all the traces of a report, and the user's files, show about each line."""

    def __init__(
        self, traces: Sequence[PlannedTrace], sources: Sources, built_in: str | None
    ) -> None:
        self.traces, self.sources = traces, sources
        self.trace_of = {op: planned for planned in traces for op in planned.trace.ops}
        self.at_place: dict[Place | None, list[OpRecord]] = defaultdict(list)
        self._frames: dict[tuple[int, int], list[Frame]] = defaultdict(list)
        self._instructions: dict[tuple[int, int], Instruction] = {}
        for op in self.trace_of:
            self.at_place[op.place].append(op)
            for depth, (code, offset) in enumerate(op.stack):
                # Code objects from different files can compare equal, so they go by id.
                self._frames[id(code), offset].append(Frame(op, depth))
                self._instructions[id(code), offset] = code, offset
        files = [code.co_filename for code, _ in self._instructions.values()]
        files = [f for f in dict.fromkeys([*files, built_in]) if f and owner_of(f) is Owner.USER]  # type: ignore[list-item]
        self.program = Program(Project(sources, files), self.has_run)
        models = [model for planned in traces for model in planned.trace.models]
        self.constructors = Constructors(models, self.program.callers)
        self._outcomes: dict[tuple[Hashable, ...], object] = {}

    def once(self, work: Callable[..., T], *key: Hashable) -> T:
        """What `work(self, *key)` gives or raises, worked out once for all the calls of a line."""
        if (work, *key) not in self._outcomes:
            try:
                self._outcomes[work, *key] = work(self, *key)
            except CannotPatch as reason:
                self._outcomes[work, *key] = reason
        outcome = self._outcomes[work, *key]
        if isinstance(outcome, CannotPatch):
            raise CannotPatch(*outcome.args)
        return outcome  # type: ignore[return-value]

    def node_of(self, op: OpRecord, depth: int) -> tuple[Source, ast.AST]:
        """The expression that is running in one frame of the stack of `op`."""
        return self.sources.at(place_at(*op.stack[depth]))

    def has_run(self, source: Source, node: ast.AST) -> bool:
        """Whether some traced op ran at `node`, or in the call that it makes."""
        return node in self._frames_at

    def frames_in(self, node: ast.AST) -> list[Frame]:
        """The ops that ran anywhere inside `node`, each with the frame that was there."""
        return [frame for part in ast.walk(node) for frame in self._frames_at.get(part, ())]

    def starts(self, node: ast.AST) -> dict[OpRecord, int]:
        """For each op that ran inside `node`, the index at which that run of `node` began.

        Runs that follow each other with no op between them count as one.
        """
        return self.once(_starts, node)

    def count_runs(self, node: ast.AST) -> int:
        return len({(self.trace_of[op], start) for op, start in self.starts(node).items()})

    def last_reader(self, op: OpRecord, value: Value) -> OpRecord | None:
        """The last op from `op` on that reads this tensor object. None if it outlives the trace."""
        planned = self.trace_of[op]
        index = max(planned.flow.last_use(value), op.index)
        return planned.trace.ops[int(index)] if index < len(planned.trace.ops) else None

    def count_calls(self, place: Place | None) -> int:
        """How often the expression at `place` ran. A container's call runs many ops."""
        return self.once(_count_calls, place)

    @cached_property
    def _frames_at(self) -> dict[ast.AST, list[Frame]]:
        found: dict[ast.AST, list[Frame]] = defaultdict(list)
        for key, instruction in self._instructions.items():
            with suppress(CannotPatch):
                found[self.sources.at(place_at(*instruction))[1]] += self._frames[key]
        return found


def _count_calls(lines: Lines, place: Place | None) -> int:
    return len({id(op.passage or op) for op in lines.at_place[place]})


def _starts(lines: Lines, node: ast.AST) -> dict[OpRecord, int]:
    starts: dict[OpRecord, int] = {}
    for op in sorted({frame.op for frame in lines.frames_in(node)}, key=lambda op: op.index):
        ops, index = lines.trace_of[op].trace.ops, op.index - 1
        while index >= 0 and not ops[index].stack:  # Such as the mark of a model's return.
            index -= 1
        starts[op] = starts.get(ops[index], op.index) if index >= 0 else op.index
    return starts
