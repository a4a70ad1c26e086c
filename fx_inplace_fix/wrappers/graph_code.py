"""Turns a rewritten graph into a function that is as fast as hand-written code."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from ..capture.symbolic.proxies import EXTRAS
from ..capture.symbolic.regions import closing_regions, regions_in
from ..compat.torch_private import BACKWARD_HOOKS, node_positions


class GraphCode:
    """The generated code of one graph, bound to the layers of one model."""

    def __init__(self, graph: fx.Graph, model: nn.Module, extras: nn.Module) -> None:
        code = graph.python_code("self")
        self.source = code.src
        namespace = dict(code.globals)
        exec(compile(code.src, "<eval_with_key>.repaired", "exec"), namespace)
        self.function: Callable[..., Any] = namespace.pop("forward")
        self.root = _bind_layers(model, extras, graph)
        self.regions = regions_in(graph)
        traces = [node.stack_trace for node in graph.nodes]
        first = self.function.__code__.co_firstlineno
        self.origins = {first + line: traces[node] for line, node in node_positions(code).items()}
        """For each generated line, where the user's code made its op."""

    def __call__(self, *values: Any) -> Any:
        try:
            if self.regions is None:
                return self.function(self.root, *values)
            with closing_regions(self.regions):
                return self.function(self.root, *values)
        except Exception as error:
            self._add_users_line(error)
            raise

    def _add_users_line(self, error: Exception) -> None:
        entry = error.__traceback__
        while entry is not None and entry.tb_frame.f_code is not self.function.__code__:
            entry = entry.tb_next
        origin = self.origins.get(entry.tb_lineno) if entry else None
        place = re.search(r'File "(.*)", line (\d+).*', origin or "")
        if place is not None:
            line = linecache.getline(place[1], int(place[2])).strip()
            error.add_note(f"The repaired graph was running this line:\n  {place[0]}\n    {line}")


class _BoundModule:
    """Stands for a module in the graph's code, and finds its layers faster than the module does."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _bind_layers(model: nn.Module, extras: nn.Module, graph: fx.Graph) -> _BoundModule:
    """The preconditions say that no layer was replaced or hooked, so `forward` can be bound now."""
    root = _BoundModule(model)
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
            if not isinstance(getattr(owner, part), _BoundModule):
                vars(owner)[part] = _BoundModule(getattr(owner, part))
            owner = getattr(owner, part)
        layer = getattr(owner, path[-1])
        hooked = any(vars(layer)[name] for name in BACKWARD_HOOKS)
        vars(owner)[path[-1]] = layer if hooked else layer.forward
    return root
