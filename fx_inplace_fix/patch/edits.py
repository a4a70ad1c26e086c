"""Turns one planned repair into edits. A line's edit must be right for every call that it serves."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any

from ..core.hazard import Cause
from ..dataflow.graph import is_partial
from ..dataflow.hazards import Conflict
from ..effects.facts import Alias
from ..pipeline import Analysis
from ..repair.plan import Finding
from ..repair.repairs import (
    ComputeThenCopy,
    CopyOperand,
    CopyResult,
    OutOfPlace,
    Repair,
    SeparateViews,
    WriteViaCopy,
)
from ..trace.records import Step, Value, Variable
from . import syntax
from .constructors import Constructors
from .liveness import is_read_later
from .source import CannotPatch, Edit, Source, Sources

_CASTS = frozenset({"to", "type", "double", "half", "bfloat16", "float", "long", "int"})


class Editor:
    def __init__(self, analyses: Sequence[Analysis], built_in: str | None) -> None:
        self.analyses, self.sources = analyses, Sources()
        self.constructors = Constructors(analyses[0].model, self.sources, built_in)
        self.analysis_of = {step: a for a in analyses for step in a.trace.steps}
        self.at_place: dict[object, list[Step]] = defaultdict(list)
        for step in self.analysis_of:
            self.at_place[step.place].append(step)
        self.findings_of: dict[Step, list[Finding]] = defaultdict(list)
        for analysis in analyses:
            for finding in (*analysis.findings.conflicts, *analysis.findings.refusals):
                self.findings_of[finding.writer].append(finding)
        self.once = cache(lambda method, *key: _outcome(method, *key))

    def edits_for(self, repair: Repair) -> list[Edit]:
        match repair:
            case OutOfPlace(step, _):
                return self._out_of_place(step)
            case CopyOperand(step, value):
                return self._copy_operand(step, value)
            case CopyResult(value):
                return self._copy_result(value)
            case WriteViaCopy(step, _):
                return self._copy_result(step.results[0])
            case SeparateViews(step):
                return self._separate_views(step)
            case ComputeThenCopy(step):
                return self._compute_then_copy(step)

    def _for_line(self, method: Any, *key: Any) -> Any:
        """What `method` gives or raises, worked out once for all the calls of a line."""
        result = self.once(method, *key)
        if isinstance(result, CannotPatch):
            raise result
        return result

    def _out_of_place(self, step: Step) -> list[Edit]:
        if syntax.is_layer(step):
            flag = self.constructors.flag_of(step.callee)
            if flag and self._for_line(self._all_may_leave_place, flag, type(step.callee)):
                return [flag[0].replace(flag[1], "False")]
            if step.passage is not None or step.hooked:
                raise CannotPatch(
                    "another use of this layer needs its write"
                    if flag
                    else "the line that makes this layer was not found"
                )
        return self._for_line(self._line_out_of_place, step.place)

    def _all_may_leave_place(self, flag: Any, kind: type) -> bool:
        writers = (s for s in self.analysis_of if type(s.callee) is kind and s.writes)
        return all(
            self._holders(step) == []
            for step in writers
            if self.constructors.flag_of(step.callee) in (flag, None)
        )

    def _line_out_of_place(self, place: Any) -> list[Edit]:
        source, node = self.sources.at(place)
        steps = [step for step in self.at_place[place] if step.writes]
        step = steps[0]
        if not all(syntax.is_own_call(s, node) and s.name == step.name for s in steps):
            raise CannotPatch("the line serves different ops")
        pairs = syntax.operands_by_expression(step, node)
        target = next((expression for expression, value in pairs if value in step.writes), None)
        name = getattr(target, "id", None)
        holders = [self._holders(s) for s in steps]
        if target is None or None in holders or (name and syntax.may_be_shared(source, node, name)):
            raise CannotPatch("other code reads the written tensor afterwards")
        has_twin = all(self._has_plain_twin(s) for s in steps) and not syntax.is_layer(step)
        statement = node if isinstance(node, ast.stmt) else source.parents[node]
        if not any(holders):  # Code goes on with the op's result alone.
            if has_twin:
                return _without_write(source, node, step)
            if isinstance(node, ast.Call):
                return syntax.cloned(source, target)
        elif not all(self._is_only(name, found) for found in holders):
            raise CannotPatch("other code reads the written tensor afterwards")
        elif has_twin and isinstance(statement, ast.Expr):
            return [*source.around(statement, f"{name} = ", ""), *_without_write(source, node, step)]
        if name is None or not isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign):
            raise CannotPatch("the write is a part of a larger expression")
        for step in steps:
            self._check_clone_before(statement, step, is_in_loop=len(steps) > len(self.analyses))
        return [source.before_statement(statement, f"{name} = {name}.clone()")]

    def _check_clone_before(self, statement: Any, step: Step, is_in_loop: bool) -> None:
        findings = self.findings_of[step]
        savers = [f.save.step.place for f in findings if isinstance(f, Conflict)]
        lines = range(statement.lineno, statement.end_lineno + 1)
        if any(p and step.place and p.file == step.place.file and p.line in lines for p in savers):
            raise CannotPatch("the statement saves the tensor that it writes")
        if is_in_loop and any(getattr(finding, "cause", None) is Cause.LEAF for finding in findings):
            raise CannotPatch("the leaf would be copied in each turn of a loop")

    def _holders(self, step: Step) -> list[Variable] | None:
        """The variables through which later code may see the write. None if anything else may."""
        analysis = self.analysis_of[step]
        if step not in analysis.plan.movable:
            return None
        target, flow = step.writes[0], analysis.flow
        if is_partial(target) and any(flow.memory[v] is flow.memory[target] for v in flow.trace.outputs):
            return None  # The caller would get other strides.
        holders = [
            variable
            for variable in step.variables
            if (variable.values is None or any(analysis.plan.overlap(v, target) for v in variable.values))
            and is_read_later(*variable.instruction, variable.name)
        ]
        # An old name may also wait on Python's stack, as the first `x` of `x + f(x)` does.
        is_read = flow.last_read[target] > step.index
        return None if is_read and not holders else holders

    def _is_only(self, name: str | None, holders: Any) -> bool:
        """Whether the write is seen through a local variable `name`, and in no other way."""
        code = holders[0].instruction[0] if holders else None
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        return name not in parameters and all(
            (v.name, v.depth, v.is_tensor) == (name, 0, True) for v in holders
        )

    def _has_plain_twin(self, step: Step) -> bool:
        """Source has no `like(...)`, so the twin must give the same dtype by itself."""
        analysis = self.analysis_of[step]
        is_certain = analysis.exact or len(step.operands) == 1
        return step.has_twin and (is_certain or not self._for_line(_mixes_dtypes, analysis))

    def _copy_operand(self, step: Step, value: Value) -> list[Edit]:
        source, node = self.sources.at(step.place)
        found = [e for e, v in syntax.operands_by_expression(step, node) if v is value]
        found = found[1:] if value in step.writes else found
        if not found or any(isinstance(getattr(e, "ctx", None), ast.Store) for e in found):
            raise CannotPatch("the saved tensor has no expression of its own")
        for expression in found:
            self._for_line(self._check_only_read, step.place, expression)
        return [edit for expression in found for edit in syntax.cloned(source, expression)]

    def _check_only_read(self, place: Any, expression: Any) -> None:
        node = self.sources.at(place)[1]
        for step in self.at_place[place]:
            pairs = syntax.operands_by_expression(step, node)
            for position, (candidate, value) in enumerate(pairs):
                is_target = value in step.writes and all(v is not value for _, v in pairs[:position])
                passes_on = any(value in r.sources and r.alias is not Alias.SAME for r in step.results)
                if candidate is expression and (is_target or passes_on):
                    raise CannotPatch("another call from this line writes that operand, or returns it")

    def _copy_result(self, value: Value) -> list[Edit]:
        step = value.step
        if step is None:
            raise CannotPatch("a copy of the argument would also hide the write from other callers")
        source, node = self.sources.at(step.place)
        if step.passage is not None:
            if step.passage.output is not value:
                raise CannotPatch("the tensor never leaves the torch container that makes it")
        elif not syntax.is_own_call(step, node):
            raise CannotPatch("the op runs inside torch, and has no expression of its own")
        self._for_line(self._check_fresh, step.place)
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            return [source.after_statement(node, f"{node.target.id} = {node.target.id}.clone()")]
        if isinstance(node, ast.expr) and (value.node is step.node or step.passage):
            return syntax.cloned(source, node)
        return _copy_unpacked(source, node, value)

    def _check_fresh(self, place: Any) -> None:
        """No call from this line may return memory that other code still reads or writes."""
        for step in self.at_place[place]:
            outputs = [step.passage.output] if step.passage else step.results
            for value in (v for v in outputs if v is not None and v.step is step and v.sources):
                is_flag = value.leaf and not step.writes
                if not is_flag and not (step.writes and self._holders(step) == []):
                    raise CannotPatch("a call from this line returns a tensor that other code holds")

    def _separate_views(self, step: Step) -> list[Edit]:
        source, node = self.sources.at(step.place)
        if isinstance(node, ast.Call) and syntax.is_own_call(step, node):
            given = [a for a in syntax.arguments_of(step, node).values() if isinstance(a, ast.expr)]
            if step.name == "unbind" and isinstance(given[0], ast.Name):
                name, dim = given[0].id, source.segment(given[1]) if given[1:] else "0"
                i = "i" if "i" not in (name, dim) else "index"
                text = f"tuple({name}.select({dim}, {i}) for {i} in range({name}.size({dim})))"
                return [source.replace(node, text)]
            sizes = node.args[step.node.op != "call_method" :][:1]
            if step.name == "split" and sizes:
                with suppress(ValueError, TypeError):
                    ends = list(accumulate(ast.literal_eval(sizes[0])))[:-1]
                    return [_renamed(source, node, "tensor_split"), source.replace(sizes[0], str(ends))]
        raise CannotPatch("the pieces need `narrow` or `select`, with sizes that the source does not give")

    def _compute_then_copy(self, step: Step) -> list[Edit]:
        source, node = self.sources.at(step.place)
        if not (isinstance(node, ast.Call) and syntax.is_own_call(step, node)):
            raise CannotPatch("the op runs inside torch, and has no expression of its own")
        ordered = sorted([*node.args, *node.keywords], key=source.start)
        out = ordered[-1]
        if getattr(out, "arg", None) != "out" or not self.analysis_of[step].exact or step.resizes_out:
            raise CannotPatch("`out=` may be resized here, which `copy_` would not do")
        before = source.text[: source.start(out)].rstrip()
        removal = Edit(source, len(before) - before.endswith(","), source.end(out), "")
        return [*source.around(node, f"{source.segment(out.value)}.copy_(", ")"), removal]


def _outcome(method: Any, *key: Any) -> Any:
    try:
        return method(*key)
    except CannotPatch as reason:
        return reason


def _mixes_dtypes(analysis: Analysis) -> bool:
    model = analysis.model
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    return (
        len({tensor.dtype for tensor in tensors}) > 1
        or any(step.name in _CASTS or "dtype" in step.node.kwargs for step in analysis.trace.steps)
        or any("autocast" in node.name for node in analysis.trace.graph.nodes)
    )


def _without_write(source: Source, node: Any, step: Step) -> list[Edit]:
    if isinstance(node, ast.AugAssign):
        if any(isinstance(part, ast.Call) for part in ast.walk(node.target)):
            raise CannotPatch("the assignment's target would be evaluated twice")
        between = source.text[source.end(node.target) : source.start(node.value)]
        symbol = between.partition("=")[0].strip(" \t\\\r\n)")
        start = source.end(node.target) + between.index(symbol)
        swap = Edit(source, start, start + len(symbol) + 1, f"= {source.segment(node.target)} {symbol}")
        probe = ast.unparse(ast.BinOp(ast.Name("_"), node.op, node.value))
        needs_brackets = probe != f"_ {symbol} {ast.unparse(node.value)}" and "(" not in between
        return [swap, *(source.around(node.value, "(", ")") if needs_brackets else ())]
    flag = syntax.arguments_of(step, node).get("inplace")
    if isinstance(flag, ast.expr):
        return [source.replace(flag, "False")]
    return [_renamed(source, node, step.name.removesuffix("_"))]


def _renamed(source: Source, call: ast.Call, name: str) -> Edit:
    if not isinstance(call.func, ast.Attribute):
        raise CannotPatch(f"`{name}` may not be imported here")
    end = source.end(call.func)
    return Edit(source, end - len(call.func.attr), end, name)


def _copy_unpacked(source: Source, node: Any, value: Value) -> list[Edit]:
    """`out, weights = attention(...)` gains a `weights = weights.clone()`."""
    statement = source.parents[node]
    assert value.node is not None and value.step is not None
    whole, position = value.node.args[:2]
    if isinstance(statement, ast.Assign) and whole is value.step.node and len(statement.targets) == 1:
        names = getattr(statement.targets[0], "elts", [])
        if names and not any(isinstance(name, ast.Starred) for name in names):
            if isinstance(name := names[position], ast.Name):  # type: ignore[index]
                return [source.after_statement(statement, f"{name.id} = {name.id}.clone()")]
    raise CannotPatch("the saved tensor is one of several results, and has no name of its own here")
