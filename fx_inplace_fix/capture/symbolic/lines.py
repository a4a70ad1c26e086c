"""Gives each node of a graph the line of the user's code that it stands for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import fx

from ...ir.site import Place, place_at, place_of, spot


class LinedGraph(fx.Graph):
    """Sets `stack_trace` on each new node. Placeholders and the output name the forward itself."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        code = getattr(inspect.unwrap(forward), "__code__", None)
        self.definition = place_at(code, 0) if code else Place("<unknown>", 0, "forward")
        self.is_running = False
        """Whether the forward is on the stack. Else the stack holds only the caller's lines."""

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        place = self.is_running and place_of(spot()) or self.definition
        node.stack_trace = f'File "{place.file}", line {place.line}, in {place.function}\n'
        return node
