"""Records a call of a submodule: a stock layer as one node, anything else by its own code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import BackwardHook

from ..core import torch_private as private
from ..core.places import Owner, here, owner_of
from ..effects import calls, table
from ..effects.facts import Alias
from .assumptions import Assumptions
from .handles import Example
from .recorder import Recorder
from .records import Passage, Step, Untraceable, Value
from .watch import paused


class Modules:
    def __init__(self, recorder: Recorder, assumptions: Assumptions) -> None:
        self.recorder, self.handles, self.assumptions = recorder, recorder.handles, assumptions
        self.known: dict[int, tuple[bool, bool]] = {}

    def call(self, proceed: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        with paused():
            if id(module) not in self.known:
                self.known[id(module)] = self._admit(module)
            is_layer, hooked = self.known[id(module)]
            forward = module.forward

        def inner(*args: Any, **kwargs: Any) -> Any:
            if is_layer:
                with paused():
                    return self._call_layer(module, args, kwargs, hooked)
            first = len(self.recorder.steps)
            if hooked and torch.is_grad_enabled():
                output = self._call_hooked(module, forward, args, kwargs)
            else:
                output = forward(*args, **kwargs)
            with paused():
                if hooked or _is_stock(module):
                    self._note_passage(self.recorder.steps[first:], args, output)
            return output

        if not self.recorder.lenient:
            return inner(*args, **kwargs)
        return _with_forward_hooks(proceed, module, inner, args, kwargs)

    def _admit(self, module: nn.Module) -> tuple[bool, bool]:
        """Whether `module` is a stock layer, and whether it has backward hooks."""
        state = vars(module)
        full, before, non_full = private.backward_hooks_of(module)
        hooked = bool(full or before)
        if not self.recorder.lenient:
            name = self.handles.paths.get(id(module), type(module).__name__)
            if non_full or any(state[hooks] for hooks in private.FORWARD_HOOKS):
                raise Untraceable(f"`{name}` has a hook that may read or write any tensor")
        if "forward" in state and self.handles.reach:
            self.handles.reach.visit(state["forward"], "forward")
        is_layer = "forward" not in state and _is_stock_layer(module)
        for part in module.modules() if is_layer else [module]:
            self.assumptions.called(part, hooked and part is module)
            for name in (*calls.SWITCHES, "p", "activation") if is_layer else ():
                if name in vars(part):
                    self.assumptions.identical.add(vars(part).get, name)
        if is_layer:
            self.handles.state_of(module, self.assumptions)
        return is_layer, hooked

    def _note_passage(self, steps: list[Step], args: Any, output: Any) -> None:
        def value_of(item: Any) -> Value | None:
            return self.handles[item].value if isinstance(item, Tensor) else None

        passage, place = Passage([*map(value_of, args)], value_of(output)), here()
        for step in steps:
            step.passage = passage if step.place == place else step.passage

    def _call_layer(self, layer: nn.Module, args: Any, kwargs: Any, hooked: bool) -> Any:
        result = self.recorder.record(layer, args, kwargs)
        step = self.recorder.steps[-1]
        step.hooked = hooked and step.grad_enabled and bool(step.differentiable)
        if not step.hooked:
            return result
        # The hooks hand on a view of each result, which is a tensor object of its own.
        for value in step.results:
            was_same, value.alias = value.alias is Alias.SAME, Alias.PASSED
            value.__post_init__()
            if was_same:
                value.name = f"output of {step.node.target}"
                return self.handles.new(value, self.handles[result].example)
        return result

    def _call_hooked(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        with paused():
            path = self.handles.path_of(module)
            owner = self.recorder.graph.create_node("get_attr", path)
            hooks = self.recorder.graph.call_function(private.open_backward_hooks, (owner,))
            args = self._pass_through(hooks, "setup_input_hook", args, f"input of {path}")
        output = forward(*args, **kwargs)
        with paused():
            if type(output) not in (Tensor, nn.Parameter, tuple):
                raise Untraceable(f"`{path}` has backward hooks, and returns no tensor or tuple")
            items = output if isinstance(output, tuple) else (output,)
            passed = self._pass_through(hooks, "setup_output_hook", items, f"output of {path}")
        return passed if isinstance(output, tuple) else passed[0]

    def _pass_through(self, hooks: Any, method: str, items: Any, name: str) -> tuple[Any, ...]:
        graph = self.recorder.graph
        node = graph.call_method(method, (hooks, self.recorder.argument(tuple(items))))
        operands = [self.handles[tensor].value for tensor in calls.tensors_in(items)]
        step = self.recorder.add_step(getattr(BackwardHook, method), node, operands)
        step.differentiable = [value for value in operands if value.requires_grad]

        def passed(position: int, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            traced = self.handles[item]
            value = Value(
                name,
                graph.call_function(operator.getitem, (node, position)),
                step=step,
                alias=Alias.PASSED if step.differentiable else Alias.ITSELF,
                sources=(traced.value,),
                nbytes=traced.value.nbytes,
            )
            value.node.meta["value"] = value  # type: ignore[union-attr]
            step.results.append(value)
            example = Example(self.handles.example_of(traced), traced.example.dynamic)
            return self.handles.new(value, example)

        return tuple(passed(position, item) for position, item in enumerate(items))


def _with_forward_hooks(call: Any, module: nn.Module, inner: Any, args: Any, kwargs: Any) -> Any:
    """Runs the module's forward hooks as ordinary code, around `inner` in place of its forward."""
    state = vars(module)
    own = {name: state[name] for name in ("forward", *private.BACKWARD_HOOKS) if name in state}

    def restore() -> None:
        state.pop("forward", None)
        state.update(own)

    def forward(*args: Any, **kwargs: Any) -> Any:
        restore()
        return inner(*args, **kwargs)

    state.update({name: {} for name in private.BACKWARD_HOOKS}, forward=forward)
    try:
        return call(module, *args, **kwargs)
    finally:
        restore()


def _is_stock_layer(module: nn.Module) -> bool:
    """Whether the table's row for this class describes this instance, with all its parts."""
    if not _is_stock(module) or table.row(calls.key_of(module, {})) is None:
        return False
    hooks = (*private.FORWARD_HOOKS, *private.BACKWARD_HOOKS)
    parts = list(module.modules())
    functions = (v for part in parts for v in vars(part).values() if callable(v))
    return (
        all(map(_is_unpatched, {type(part) for part in parts}))
        and all(
            _is_stock(part)
            and not any(vars(part).get(name) for name in ("inplace", "forward", *hooks))
            for part in parts[1:]
        )
        and all(getattr(function, "__module__", "").startswith("torch.") for function in functions)
    )


def _is_unpatched(cls: type[nn.Module]) -> bool:
    """Whether the forward, and the methods and functions that it names, are torch's own."""
    names = ["forward", *getattr(getattr(cls.forward, "__code__", None), "co_names", ())]
    found = (getattr(owner, name, None) for name in names for owner in (cls, nn.functional))
    files = (each.__code__.co_filename for each in found if isinstance(each, FunctionType))
    return all(owner_of(file) is Owner.TORCH for file in files)


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.")
