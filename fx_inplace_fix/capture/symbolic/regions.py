"""Records `no_grad` and autocast regions, which stock fx drops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from ...compat import torch_private as private
from ...compat.patches import Interception
from .preconditions import autocast_devices
from .watch import for_model, paused

AUTOCAST_ENTER = Interception(torch.autocast, "__enter__")
AUTOCAST_EXIT = Interception(torch.autocast, "__exit__")


def stop_gradients() -> bool:
    """Returns the state to go back to, which is the caller's and not the trace's."""
    before = torch.is_grad_enabled()
    private.SET_GRAD_ENABLED(False)
    return before


class Regions:
    """Adds a node where a region begins and where it ends."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.stopped: fx.Node | None = None
        self.autocasts: list[fx.Node] = []

    def set_grad_enabled(self, enabled: bool) -> None:
        if torch.is_grad_enabled() and not enabled:
            self.stopped = self.graph.call_function(stop_gradients)
        elif enabled and not torch.is_grad_enabled():
            self.graph.call_function(private.SET_GRAD_ENABLED, (self.stopped or True,))
            self.stopped = None
        private.SET_GRAD_ENABLED(enabled)

    def enter_autocast(self, proceed: Callable[..., Any], region: Any) -> Any:
        if private.modes_active():
            with paused():
                arguments = private.autocast_arguments(region)
                self.autocasts.append(self.graph.call_function(private.enter_autocast, arguments))
        with paused():
            return for_model(proceed, region)

    def exit_autocast(self, proceed: Callable[..., Any], region: Any, *error: object) -> Any:
        if private.modes_active():
            with paused():
                self.graph.call_function(private.exit_autocast, (self.autocasts.pop(),))
        with paused():
            return for_model(proceed, region, *error)


def regions_in(graph: fx.Graph) -> set[str] | None:
    """The devices that `graph` has autocast regions for, or None if it has no region at all."""
    starts = [
        node for node in graph.nodes if node.target in (stop_gradients, private.enter_autocast)
    ]
    return {str(node.args[0]) for node in starts if node.args} if starts else None


def autocast_snapshot(devices: Iterable[str] | None = None) -> Callable[[], None]:
    """Gives a function that closes the autocast regions that are opened from now on."""
    states = [
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in (autocast_devices() if devices is None else devices)
    ]
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()

    def restore() -> None:
        for device, enabled, dtype in states:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > depth:
            torch.clear_autocast_cache()

    return restore


@contextmanager
def closing_regions(devices: set[str]) -> Iterator[None]:
    """A graph has no `with` blocks, so an exception would leave its regions open."""
    close_autocast = autocast_snapshot(devices)
    try:
        yield
    except BaseException:
        private.SET_GRAD_ENABLED(True)
        close_autocast()
        raise
