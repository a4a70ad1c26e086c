"""Whether a new tensor in place of a written one has the same dtype and strides.

A graph restores both at run time, but source has no room for that. Shapes need no check: an
in-place op refuses any operand that would broadcast its result.
"""

from __future__ import annotations

import ast
from collections import defaultdict

import torch

from ...analysis.aliases import is_partial
from ...ir.trace import OpRecord, Value
from ...pipeline import PlannedTrace
from .fixes import CannotPatch
from .lines import Lines
from .source import Source
from .static.project import Node
from .static.tokens import Argument
from .static.trees import Scope, class_of, is_self, scope_of

# These ops promote their operands to a common dtype.
_PROMOTE = frozenset(
    ["add", "sub", "mul", "div", "true_divide", "floor_divide", "pow", "remainder", "fmod", "atan2"]
    + ["addcmul", "addcdiv", "clamp", "clamp_min", "clamp_max", "clip", "copysign", "hypot", "mod"]
    + ["multiply", "divide", "subtract", "truediv", "floordiv", "xlogy", "and", "or", "xor"]
)
# Autocast runs these in float32, and leaves their in-place forms alone.
_UPCAST = frozenset(
    ["exp", "expm1", "log", "log2", "log10", "log1p", "pow", "rsqrt", "reciprocal", "cumsum"]
    + ["cumprod", "acos", "asin", "cosh", "sinh", "tan", "erfinv", "renorm"]
)
# Their results are contiguous, whatever the strides of their operands.
_CONTIGUOUS = frozenset(
    ["Linear", "linear", "matmul", "bmm", "mm", "softmax", "log_softmax", "Softmax", "LogSoftmax"]
    + ["zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "contiguous", "Embedding"]
)
_CASTS = frozenset(
    ["type", "double", "half", "bfloat16", "cfloat", "cdouble", "int", "short", "byte", "char"]
)
_NARROW = "half", "bfloat16", "float16", "HalfTensor", "autocast"
_WIDE = frozenset(
    ["double", "float64", "DoubleTensor", "from_numpy", "cfloat", "complex64", "cdouble"]
)
# These copy a tensor with gaps, and return a view of a dense one.
_COPIES_IF_STRIDED = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "Flatten"})
_REORDERS = frozenset({"transpose", "permute", "T", "mT", "t", "movedim", "channels_last"})


def has_plain_twin(lines: Lines, op: OpRecord, source: Source, target: ast.expr) -> bool:
    """Whether the out-of-place form of `op` keeps dtype and strides, in any call of its line."""
    if not op.has_twin:
        return False
    return _keeps_dtype(lines, op, source, target) and _keeps_strides(lines, op, source, target)


def check_may_be_dense(lines: Lines, op: OpRecord, value: Value) -> None:
    """A copy of a slice has no gaps. Raises if later code could tell."""
    planned = lines.trace_of[op]
    memory = planned.flow.memory[value]
    if memory.overlapping:
        raise CannotPatch("a copy of an expanded tensor would have other strides")
    if is_partial(value) and memory in lines.once(_memories_whose_strides_matter, planned):
        raise CannotPatch("a copy of this slice would have other strides")


def _memories_whose_strides_matter(lines: Lines, planned: PlannedTrace) -> set[object]:
    """Those that are returned, and those with a reshaped copy where one of the two is written."""
    flow, ops = planned.flow, planned.trace.ops
    last_write: dict[object, int] = defaultdict(int)
    last_write.update({flow.memory[value]: op.index for op in ops for value in op.writes})
    found: set[object] = {flow.memory[value] for value in planned.trace.outputs}
    for op in ops:
        if op.name in _COPIES_IF_STRIDED and op.operands and op.results:
            memory, copy = flow.memory[op.operands[0]], flow.memory[op.results[0]]
            if max(last_write[memory], last_write[copy]) > op.index:
                found.add(memory)
    return found


def _bare_name(op: OpRecord) -> str:
    """`add` for `add_` and for `__iadd__`."""
    return op.name.removeprefix("__i").strip("_")


def _keeps_dtype(lines: Lines, op: OpRecord, source: Source, target: ast.expr) -> bool:
    name = _bare_name(op)
    promotes = name in _PROMOTE and len(op.operands) > 1
    # Autocast also runs the twins of `addmm_` and its like in half precision.
    is_cast = promotes or name in _UPCAST or name.endswith(("mm", "mv"))
    if is_cast and op.autocast:  # The trace shows what autocast makes of the operands.
        dtypes = {value.dtype for value in op.operands}
        return promotes and name not in _UPCAST and len(dtypes) == 1 and None not in dtypes
    if is_cast and lines.once(_has_narrow_floats, source):
        return False
    if not promotes:
        return True
    planned = lines.trace_of[op]
    if not planned.trace.shape_specialized and lines.once(_mixes_dtypes, planned):
        return False
    return not lines.once(_names_elsewhere, source, scope_of(source, target), _WIDE)


def _keeps_strides(lines: Lines, op: OpRecord, source: Source, target: ast.expr) -> bool:
    """An elementwise result is laid out like its first operand. Any other is contiguous."""
    if _is_elementwise(_bare_name(op)):
        return True
    if lines.trace_of[op].trace.shape_specialized:  # Then `has_twin` vouches for the traced call.
        tokens = lines.program.run(source, scope_of(source, target), None).values.get(target, ())
        is_callers = any(isinstance(token, Argument) for token in tokens)
        return not (
            is_callers or lines.once(_names_elsewhere, source, scope_of(source, target), _REORDERS)
        )
    maker = op.writes[0].identity.op
    while maker and maker.name not in _CONTIGUOUS and _is_elementwise(maker.name.lower()):
        maker = maker.operands[0].identity.op
    is_contiguous = maker is not None and maker.name in _CONTIGUOUS
    return is_contiguous and not lines.once(
        _names_elsewhere, source, scope_of(source, target), _REORDERS
    )


def _is_elementwise(name: str) -> bool:
    if name in _PROMOTE or "dropout" in name or name in ("rrelu", "hardswish", "leaky_relu"):
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    # `masked_fill` has the tag, but starts from a contiguous clone.
    return name != "masked_fill" and any(torch.Tag.pointwise in each.tags for each in overloads)


def _mixes_dtypes(lines: Lines, planned: PlannedTrace) -> bool:
    """Whether a trace without examples may hold numbers of two widths."""
    known = {value.dtype for value in planned.flow.memory if value.dtype}
    floats = {dtype for dtype in known if dtype.is_floating_point or dtype.is_complex}
    weights = [weight for model in planned.trace.models for weight in model.parameters()]
    floats.add(weights[0].dtype if weights else torch.get_default_dtype())  # That of the inputs.
    for op in planned.trace.ops:
        given = [each for each in (*op.args, *op.kwargs.values()) if isinstance(each, torch.dtype)]
        floats.update(dtype for dtype in given if dtype.is_floating_point or dtype.is_complex)
        if op.name == "float":
            floats.add(torch.float32)
        elif op.name in _CASTS or "fft" in op.name:
            return True
    return len(floats) > 1


def _has_narrow_floats(lines: Lines, source: Source) -> bool:
    """Whether a file that can run this code uses half precision anywhere."""
    project = lines.program.project
    files = (file for word in ("autocast", *_NARROW) for file in project.users_of(source, word))
    for names in map(project.names, files):
        uses = (use for word in _NARROW for use in names.attributes.get(word, ()))
        if "autocast" in names.variables or any(not is_self(use.value) for use in uses):
            return True
    return False


def _names_elsewhere(lines: Lines, source: Source, scope: Scope, words: frozenset[str]) -> bool:
    """Whether one of `words` may be on a path that no trace took, in this class or in a caller."""
    regions = [Node(source, class_of(source, scope) or scope)]
    calls = lines.program.calls_of(source, scope)
    if calls.is_partial:
        return True
    for call in calls.found:
        regions.append(Node(call.source, scope_of(call.source, call.node)))
    for file, region in dict.fromkeys(regions):
        for use in ast.walk(region):
            if isinstance(use, ast.Attribute) and use.attr in words:
                around = (n for n in (use, *file.ancestors(use)) if isinstance(n, ast.expr))
                is_setup = getattr(scope_of(file, use), "name", "") == "__init__"
                is_optional = any(isinstance(n, ast.If | ast.IfExp) for n in file.ancestors(use))
                has_run = any(lines.has_run(file, part) for part in around)
                if not has_run and (is_optional or not is_setup):
                    return True
    return False
