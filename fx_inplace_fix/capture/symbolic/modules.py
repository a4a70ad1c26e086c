"""Records a call of a submodule: a stock layer as one node, anything else by its own code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import BackwardHook

from ...compat import torch_private as private
from ...effects import calls
from ...effects.calls import Args, Kwargs
from ...ir.site import here
from ...ir.trace import Alias, OpRecord, Passage, Value
from ..models import is_stock_layer, runs_stock_forward
from .preconditions import Preconditions
from .proxies import Example, is_proxy
from .recorder import Recorder
from .result import Untraceable
from .shims import PrivateGlobals
from .symbols import Symbol
from .watch import for_model, paused


class Modules:
    """Handles each call of a module, with its backward hooks."""

    def __init__(
        self, recorder: Recorder, preconditions: Preconditions, private_globals: PrivateGlobals
    ) -> None:
        self.globals = private_globals
        self.recorder, self.proxies, self.preconditions = recorder, recorder.proxies, preconditions
        self.known: dict[int, tuple[nn.Module, bool, bool]] = {}
        """It keeps each module alive, so that one made in forward never shares its id."""

    def call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        with paused():
            if id(module) not in self.known:
                self.known[id(module)] = module, *self._admit(module)
            _, is_layer, hooked = self.known[id(module)]
            forward = self.globals.around(module.forward)

        def inner(*args: Any, **kwargs: Any) -> Any:
            if is_layer:
                with paused():
                    return self._call_layer(module, args, kwargs, hooked)
            first = len(self.recorder.ops)
            if hooked and torch.is_grad_enabled():
                output = self._call_hooked(module, forward, args, kwargs)
            else:
                output = for_model(forward, *args, **kwargs)
            with paused():
                if hooked or runs_stock_forward(module):
                    self._note_passage(self.recorder.ops[first:], args, output)
            return output

        running = self.recorder.running
        running.append(self.proxies.paths.get(id(module), type(module).__name__))
        try:
            return inner(*args, **kwargs)
        finally:
            running.pop()

    def _admit(self, module: nn.Module) -> tuple[bool, bool]:
        """Whether `module` is a stock layer, and whether it has backward hooks."""
        state = vars(module)
        full, before, non_full = private.backward_hooks_of(module)
        hooked = bool(full or before)
        if non_full or any(state[hooks] for hooks in private.FORWARD_HOOKS):
            name = self.proxies.paths.get(id(module), type(module).__name__)
            raise Untraceable(f"`{name}` has a hook that may read or write any tensor")
        if "forward" in state:
            self.proxies.tracker.visit(state["forward"], "forward")
        is_layer = "forward" not in state and is_stock_layer(module) and not _is_traced(module)
        for part in module.modules() if is_layer else [module]:
            self.preconditions.called(part, hooked and part is module)
            for name in (*calls.SWITCHES, "p", "activation") if is_layer else ():
                if name in vars(part):
                    self.preconditions.identical.add(vars(part).get, name)
        if is_layer:
            self.proxies.state_of(module, self.preconditions)
        return is_layer, hooked

    def _note_passage(self, ops: list[OpRecord], args: Args, output: Any) -> None:
        def value_of(item: Any) -> Value | None:
            return self.proxies[item].value if isinstance(item, Tensor) else None

        passage, place = Passage([*map(value_of, args)], value_of(output)), here()
        for op in ops:
            op.passage = passage if op.place == place else op.passage

    def _call_layer(self, layer: nn.Module, args: Args, kwargs: Kwargs, hooked: bool) -> Any:
        result = self.recorder.record(layer, args, kwargs)
        op = self.recorder.ops[-1]
        op.hooked = hooked and op.grad_enabled and bool(op.differentiable)
        if not op.hooked:
            return result
        # The hooks hand on a view of each result, which is a tensor object of its own.
        for value in op.results:
            was_same, value.alias = value.alias is Alias.SAME, Alias.PASSED
            value.__post_init__()
            if was_same:
                value.name = f"output of {op.site.module}"
                return self.proxies.new(value, self.proxies[result].example)
        return result

    def _call_hooked(
        self, module: nn.Module, forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        with paused():
            path = self.proxies.path_of(module)
            owner = self.recorder.graph.create_node("get_attr", path)
            hooks = self.recorder.graph.call_function(private.open_backward_hooks, (owner,))
            args = self._pass_through(hooks, "setup_input_hook", args, f"input of {path}")
        output = for_model(forward, *args, **kwargs)
        with paused():
            if type(output) not in (Tensor, nn.Parameter, tuple):
                raise Untraceable(f"`{path}` has backward hooks, and returns no tensor or tuple")
            items = output if isinstance(output, tuple) else (output,)
            passed = self._pass_through(hooks, "setup_output_hook", items, f"output of {path}")
        return passed if isinstance(output, tuple) else passed[0]

    def _pass_through(self, hooks: Any, method: str, items: Any, name: str) -> tuple[Any, ...]:
        graph = self.recorder.graph
        node = graph.call_method(method, (hooks, self.recorder.argument(tuple(items))))
        op = self.recorder.add_op(getattr(BackwardHook, method), node, items, {})
        op.differentiable = [value for value in op.operands if value.requires_grad]

        def passed(position: int, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            traced = self.proxies[item]
            value = Value(
                name,
                op=op,
                position=(position,),
                alias=Alias.PASSED if op.differentiable else Alias.ITSELF,
                sources=(traced.value,),
                nbytes=traced.value.nbytes,
                dtype=traced.value.dtype,
            )
            self.proxies.bind(value, graph.call_function(operator.getitem, (node, position)))
            op.results.append(value)
            example = Example(self.proxies.example_of(traced), traced.example.dynamic)
            return self.proxies.new(value, example)

        return tuple(passed(position, item) for position, item in enumerate(items))


def _is_traced(layer: nn.Module) -> bool:
    """Whether forward has built `layer` from stand-ins, as in `nn.Upsample(x.shape[2:])`."""
    settings = calls.leaves_in([vars(part) for part in layer.modules()])
    return any(isinstance(setting, Symbol) or is_proxy(setting) for setting in settings)
