"""The guard: backward sees what forward saved, and only what a write would destroy is copied."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs
from ...ir.causes import Cause
from .handlers import new_scope
from .policy import Policy
from .refused import call_converted
from .savers import SaverPlan


@contextmanager
def copy_on_write() -> Iterator[None]:
    """Backward sees the values that forward saved in this block, or raises.

    That holds after the block too, and whoever writes: the model, the loss, an optimizer or
    another thread. After an optimizer step, gradients are those at the old weights.
    """
    with new_scope(Policy(repairs=True, outside_writes=True)).block():
        yield


def call_guarded(
    method: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    model: object,
    outside_writes: bool,
    has_forward_hooks: bool,
    plan: SaverPlan | None,
) -> tuple[Any, set[Cause]]:
    """Calls a method of `model`. Returns its output, and what it has needed the guard for."""
    scope = new_scope(Policy(True, outside_writes), watches_modules=has_forward_hooks)

    def work() -> Any:
        output = call_converted(method, args, kwargs)
        if not scope.owns_stand_ins:
            return output
        with private.torch_function_off():
            return scope.refused.hand_over(output, (args, kwargs, model))

    output = scope.run(work, is_lazy=True) if plan is None else plan.run(scope, work)
    return output, scope.state.causes
