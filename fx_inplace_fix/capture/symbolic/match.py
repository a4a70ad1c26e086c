"""Checks a symbolic trace against one real call of the forward, op for op.

The graph is walked in step with the real call. Each op that the forward makes must be the graph's
next one, on the same tensors and with equal constants. Sizes and other Python values that the
graph computes for itself are computed from the real tensors, and so are checked too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from numbers import Number
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from ...compat import patches
from ...compat import torch_private as private
from ...effects import calls
from ...effects.calls import Args, Kwargs, Op
from ...effects.questions import QUESTIONS
from ...effects.writes import MAKES_LEAF
from ...errors import report_internal_error
from ...ir.site import here
from ...ir.trace import OpRecord
from .boundary import expect_argument
from .proxies import EXTRAS
from .regions import stop_gradients
from .result import SymbolicTrace
from .signature import CONSTANTS

# The real forward does these itself, and the graph's record of them gives no value to compare.
_SIDE_EFFECTS = (
    *(stop_gradients, private.SET_GRAD_ENABLED, private.enter_autocast, private.exit_autocast),
    *(private.open_backward_hooks, private.ASSERT, expect_argument),
)
# Autograd itself resets the hooks of a view whose history it rebuilds.
_NOT_OPS = QUESTIONS | {"item", "_assert", "_set_grad_enabled", "_backward_hooks ="}
_HOOKS = "setup_input_hook", "setup_output_hook"


@dataclass(frozen=True)
class _Reference:
    """Stands among a node's arguments for the value of an earlier node."""

    position: int


@dataclass(eq=False)
class _Unseen:
    """A value that the real call got from code that we do not see, such as a backward hook's."""

    tensor: Tensor | None = None
    """The tensor that it turned out to be, at its first use."""


@dataclass(frozen=True)
class _Node:
    """A graph's node as plain data. An `fx.Node` is in a cycle, and leads to the model's layers."""

    kind: str
    target: Any
    args: Args
    kwargs: Kwargs
    callee: Any = None
    """For an op, the function, the Function's class or the layer's path. Else None."""
    name: str = ""
    grad_enabled: bool = True
    frees: list[int] = field(default_factory=list)
    """The nodes whose values no later node uses."""


class ExpectedCall:
    """What a call must do for its graph to be trusted. It refers to no part of the model."""

    def __init__(self, trace: SymbolicTrace) -> None:
        positions = {node: position for position, node in enumerate(trace.graph.nodes)}
        self.nodes = [_plain(node, positions) for node in positions]
        for node, position in positions.items():
            last_use = max((positions[user] for user in node.users), default=position)
            self.nodes[last_use].frees.append(position)
        self.extras = trace.extras

    def compare(
        self, model: nn.Module, values: Mapping[str, Any], forward: Callable[[], Any]
    ) -> tuple[Any, str | None]:
        """Calls `forward()`, whose bound arguments are `values`, and lets its exceptions pass.

        Returns its output, and a sentence about its first difference from the trace, or None.
        """
        match = _Match(self, model, list(values.values()))
        handlers = {patches.MODULE_CALL: match.on_module, patches.FUNCTION_APPLY: match.on_function}
        intercepted = patches.Intercepted(handlers)
        try:
            with intercepted, match:
                output = forward()
            match.check(match.finish, output)
            return output, match.difference
        finally:
            match.stop(None)
            intercepted.__exit__()
            private.remove_mode(match)


def _plain(node: fx.Node, positions: dict[fx.Node, int]) -> _Node:
    def plain(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return _Reference(positions[argument])
        if isinstance(argument, dict):
            return {key: plain(item) for key, item in argument.items()}
        if isinstance(argument, list | tuple):
            return (list if isinstance(argument, list) else tuple)(map(plain, argument))
        if isinstance(argument, slice):
            return slice(*plain((argument.start, argument.stop, argument.step)))
        return argument

    op: OpRecord | None = node.meta.get("op")
    args, kwargs = plain(node.args), plain(node.kwargs)
    if op is None or op.name in _HOOKS:
        return _Node(node.op, node.target, args, kwargs)
    callee = node.target if op.is_layer else getattr(op.callee, "function", op.callee)
    args = args[:1] if node.target is getattr else args
    return _Node(node.op, None, args, kwargs, callee, op.name, op.grad_enabled)


class _Differs(Exception):
    """Ends the comparison. The real call goes on."""


class _Match(TorchFunctionMode):
    """One comparison. `position` is always that of the graph's next op, or of its output."""

    def __init__(self, expected: ExpectedCall, model: nn.Module, arguments: list[Any]) -> None:
        super().__init__()
        self.nodes, self.extras, self.model = expected.nodes, expected.extras, model
        self.arguments = arguments[::-1]
        self.values: dict[int, Any] = {}
        self.position = 0
        self.is_on = True
        self.is_inside = False
        """Whether a layer or a Function is running, which the graph holds as one op."""
        self.difference: str | None = None
        self.check(self._advance)

    def __torch_function__(
        self, function: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_inside or not self.is_on or calls.short_name(function) in _NOT_OPS:
            return function(*args, **kwargs)
        if private.in_function_forward():  # Of a Function whose `apply` was bound earlier.
            return function(*args, **kwargs)
        callee = getattr(function, "intercepts", function)
        self.check(self._expect, callee, calls.short_name(callee), args, kwargs)
        result = self._as_one_op(lambda: function(*args, **kwargs))  # It may apply a Function.
        self.check(self._take, args[0] if calls.short_name(callee) in MAKES_LEAF else result)
        return result

    def on_module(self, proceed: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside or not self.check(self._is_next_layer, module):
            return proceed(module, *args, **kwargs)
        self.check(self._expect, self.nodes[self.position].callee, "", args, kwargs)
        result = self._as_one_op(lambda: proceed(module, *args, **kwargs))
        self.check(self._take, result)
        return result

    def on_function(self, proceed: Any, function: Op, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside or function.__name__ == "BackwardHookFunction":
            return proceed(*args, **kwargs)
        self.check(self._expect, function, function.__name__, args, kwargs)
        result = self._as_one_op(lambda: proceed(*args, **kwargs))
        self.check(self._take, result)
        return result

    def check(self, step: Callable[..., Any], *args: Any) -> Any:
        """Takes one step of the comparison, unless that has ended."""
        if not self.is_on:
            return None
        try:
            with private.torch_function_off():
                return step(*args)
        except _Differs as difference:
            place = here()
            self.stop(f"{difference} ({place})" if place else str(difference))
        except Exception as error:
            self.stop("fx_inplace_fix itself failed in comparing the graph with a real call")
            report_internal_error("comparing a graph with a real call", error)
        return None

    def stop(self, difference: str | None) -> None:
        self.is_on, self.difference = False, self.difference or difference
        self.values.clear()
        self.arguments.clear()

    def finish(self, output: Any) -> None:
        self._skip_unseen_functions(None)
        node = self.nodes[self.position]
        if node.kind != "output":
            raise _Differs(f"the graph calls `{node.name}`, and forward does not")
        if not _equal(self._resolved(node.args[0]), output, exactly=True):
            raise _Differs("forward returns other values than the graph")

    def _as_one_op(self, call: Callable[[], Any]) -> Any:
        try:
            self.is_inside = True
            return call()
        finally:
            self.is_inside = False

    def _is_next_layer(self, module: nn.Module) -> bool:
        ahead = self.position
        while isinstance(self.nodes[ahead].callee, type) or (
            ahead > self.position
            and self.nodes[ahead].callee is None
            and ahead + 1 < len(self.nodes)
        ):
            ahead += 1
        node = self.nodes[ahead]
        if node.kind != "call_module" or not _is_same_layer(self._attribute(node.callee), module):
            return False
        self._skip_unseen_functions(None)
        return True

    def _skip_unseen_functions(self, callee: Op | None) -> None:
        """An `apply` that was bound earlier is not intercepted."""
        while (
            isinstance(next_callee := self.nodes[self.position].callee, type)
            and next_callee is not callee
        ):
            self._take(_Unseen())

    def _expect(self, callee: Op, name: str, args: Args, kwargs: Kwargs) -> None:
        self._skip_unseen_functions(callee)
        node = self.nodes[self.position]
        if node.kind == "output":
            raise _Differs(f"forward calls `{name}`, and the graph does not")
        if name in MAKES_LEAF and node.name in MAKES_LEAF:
            callee, args, kwargs = node.callee, args[:1], {}
        if callee != node.callee:
            raise _Differs(f"forward calls `{name}` where the graph calls `{node.name}`")
        expected = self._resolved(node.args)
        if expected and type(expected[-1]) is tuple and len(args) > len(expected):
            expected = (*expected[:-1], *expected[-1])  # The tracer gathers sizes in a tuple.
        if not (_equal(expected, args) and _equal(self._resolved(node.kwargs), kwargs)):
            raise _Differs(f"`{node.name}` gets other arguments in forward than in the graph")
        if torch.is_grad_enabled() != node.grad_enabled:
            raise _Differs(f"only one of forward and the graph runs `{node.name}` under `no_grad`")

    def _take(self, value: Any) -> None:
        self._bind(value)
        self._advance()

    def _bind(self, value: Any) -> None:
        self.values[self.position] = value
        for position in self.nodes[self.position].frees:
            del self.values[position]
        self.position += 1

    def _advance(self) -> None:
        """Evaluates the nodes up to the next op."""
        while (node := self.nodes[self.position]).callee is None and node.kind != "output":
            self._bind(self._evaluate(node))

    def _evaluate(self, node: _Node) -> Any:
        if node.kind == "placeholder":
            return self.arguments.pop()
        if node.kind == "get_attr":
            return self._attribute(node.target)
        args, kwargs = self._resolved((node.args, node.kwargs))
        if node.target in _SIDE_EFFECTS or node.target in _HOOKS:
            return _Unseen()
        is_built = getattr(node.target, "__module__", None) == "build"
        if not is_built and any(isinstance(leaf, _Unseen) for leaf in calls.leaves_in(args)):
            return _Unseen()
        try:
            if node.kind == "call_method":
                return getattr(args[0], node.target)(*args[1:], **kwargs)
            return node.target(*args, **kwargs)
        except Exception as error:
            raise _Differs(f"the graph raises {type(error).__name__}: {error}") from None

    def _attribute(self, path: str) -> Any:
        first, *rest = path.split(".")
        owner = self.extras if first == EXTRAS else getattr(self.model, first, None)
        return reduce(lambda part, name: getattr(part, name, None), rest, owner)

    def _resolved(self, arguments: Any) -> Any:
        def value_of(leaf: Any) -> Any:
            return self.values[leaf.position] if isinstance(leaf, _Reference) else leaf

        return calls.map_leaves(value_of, arguments)


def _is_same_layer(traced: nn.Module, real: nn.Module) -> bool:
    """A layer that forward builds is another object in each call."""
    if traced is real or type(traced) is not type(real):
        return traced is real
    return not (calls.state_of(traced) or calls.state_of(real)) and _equal(
        _settings_of(traced), _settings_of(real)
    )


def _settings_of(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if not name.startswith("_")}


def _equal(expected: Any, actual: Any, exactly: bool = False) -> bool:
    """Tensors must be the same objects. `exactly`, containers must have the same classes."""
    if isinstance(expected, _Unseen):
        if expected.tensor is None and isinstance(actual, Tensor):
            expected.tensor = actual
        return expected.tensor is None or expected.tensor is actual
    if expected is actual or isinstance(expected, Tensor) or isinstance(actual, Tensor):
        return expected is actual
    if exactly and type(expected) is not type(actual):
        return False
    if isinstance(expected, Number) and isinstance(actual, Number):
        expected, actual = (getattr(n, "item", lambda n=n: n)() for n in (expected, actual))
        return type(expected) is type(actual) and repr(expected) == repr(actual)
    if type(expected) in CONSTANTS or isinstance(expected, range):
        return type(expected) is type(actual) and expected == actual
    parts, others = _parts_of(expected), _parts_of(actual)
    if parts is None or others is None or parts.keys() != others.keys():
        return False
    return all(_equal(part, others[key], exactly) for key, part in parts.items())


def _parts_of(value: Any) -> dict[Any, Any] | None:
    attributes = {(name,): item for name, item in getattr(value, "__dict__", {}).items()}
    if isinstance(value, slice):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) | attributes
    if isinstance(value, dict):
        return dict(dict.items(value)) | attributes
    return attributes if hasattr(value, "__dict__") else None
