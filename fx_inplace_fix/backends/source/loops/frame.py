"""Joins the source of a training loop with what a run has shown about it."""

from __future__ import annotations

import ast
from dataclasses import replace

from ....ir.loop import LoopEvidence, Role, Stack, Tensors, Variable
from ..fixes import CannotPatch, Edit
from ..source import Sources
from .statements import contains, dotted, method_calls, objects_used, owner_in, statement_at

_UNKNOWN = Variable(Role.OTHER)


class Frame:
    """The function, or the script, in which the loop's mistake is to be mended.

    Attributes:
        source: Its file.
        backward: Its statement that leads to the backward pass which failed.
        writes: Its statements that lead to the writes, such as `optimizer.step()`.
    """

    def __init__(self, loop: LoopEvidence, sources: Sources) -> None:
        self.loop, self.sources = loop, sources
        self.source = sources[loop.backward[loop.depth].file]
        self.backward = statement_at(self.source, loop.backward[loop.depth])
        self.writes = self._statements_of(loop.writes)
        self._passes = self._statements_of(loop.passes)

    def _statements_of(self, stacks: tuple[Stack, ...]) -> list[ast.stmt]:
        own = self.loop.backward[self.loop.depth]
        places = [
            place
            for stack in stacks
            for place in stack
            if (place.file, place.function) == (own.file, own.function)
        ]
        return list(dict.fromkeys(statement_at(self.source, place) for place in places))

    def variable(self, name: str) -> Variable:
        """What is known of a dotted name, or else of the nearest object that it belongs to."""
        while name and name not in self.loop.variables:
            name = owner_in(name)
        return self.loop.variables.get(name, _UNKNOWN)

    def held_by(self, *nodes: ast.AST) -> Tensors:
        """The tensors that this code can reach through the names that it uses."""
        names = {name for node in nodes for name in objects_used(node)}
        return frozenset().union(*(self.variable(name).holds for name in names))

    def role_of(self, node: ast.AST) -> Role:
        """What the object is that the expression `node` names."""
        return self.loop.variables.get(dotted(node) or "", _UNKNOWN).role

    def trains_only_written(self) -> bool:
        """Whether every weight that the failed pass reaches has been stepped."""
        return (self.loop.parameters or self.loop.reached) <= self.loop.written

    def runs_backward(self, node: ast.AST) -> bool:
        """Whether this code calls a backward pass, by itself or through other functions."""
        return contains(node, self._passes) or any(method_calls(node, "backward"))

    def backward_call(self) -> ast.Call:
        """The `.backward(...)` in this frame's statement."""
        calls = [call for call, _ in method_calls(self.backward, "backward", "manual_backward")]
        if len(calls) != 1:
            raise CannotPatch("the backward pass is not a plain call of `backward`")
        return calls[0]

    def innermost(self) -> Frame:
        """The frame that calls backward: this one, or a helper that serves this pass alone."""
        loop, call = self.loop, self.loop.backward[-1]
        if len({stack[loop.depth :] for stack in loop.passes if call in stack}) > 1:
            raise CannotPatch(f"`{call.function}` runs other backward passes too")
        inner = replace(loop, depth=len(loop.backward) - 1, variables=loop.innermost_variables)
        return Frame(inner, self.sources)

    def without_retain_graph(self) -> list[Edit]:
        """Drops the `retain_graph=True` of the failed pass, unless another pass may rely on it."""
        place = self.loop.backward[-1]
        source = self.sources[place.file]
        calls = [call for call, _ in method_calls(statement_at(source, place), "backward")]
        if len(calls) != 1 or not self.loop.is_only_pass:
            return []
        arguments = sorted([*calls[0].args, *calls[0].keywords], key=source.start)
        for position, argument in enumerate(arguments):
            if ast.unparse(argument) != "retain_graph=True":
                continue
            start, end = source.start(argument), source.end(argument)
            if arguments[position + 1 :]:
                end = source.start(arguments[position + 1])
            elif position:
                start = source.text.rindex(",", 0, start)
            else:
                start, end = source.text.rindex("(", 0, start) + 1, source.end(calls[0]) - 1
            return [Edit(source.file, start, end, "")]
        return []
