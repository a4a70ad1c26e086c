"""The private names that `run` needs to follow a script. Its patches last for good."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

COMPILER = "torch._dynamo"
"""The module that `torch.compile` loads. It takes seconds to import, so we never do that first."""


@dataclass(frozen=True)
class BackwardPass:
    """One call of `backward` or `autograd.grad` that has returned."""

    outputs: Sequence[Tensor | GradientEdge]
    retains_graph: bool
    inputs: Sequence[Tensor | GradientEdge]
    """Empty, unless the call names the tensors that it wants gradients for."""
    returned: Sequence[Tensor | None] | None
    """The result of `autograd.grad`. None for `backward`, which adds to `.grad`."""
    is_nested: bool
    """Whether it ran inside another pass, as that of a reentrant checkpoint does."""


def after_each_backward(callback: Callable[[BackwardPass], None]) -> None:
    """Calls `callback` after each backward pass on any thread, but for those of `torch.func`."""
    run = torch.autograd._engine_run_backward

    @wraps(run)
    def run_and_tell(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(outputs, *args, **kwargs)
        if torch._C._functorch.peek_interpreter_stack() is None:
            _, retains_graph, _, inputs, *_ = args
            returned = None if kwargs["accumulate_grad"] else result
            is_nested = torch._C._current_graph_task_id() != -1
            callback(BackwardPass(outputs, retains_graph, inputs, returned, is_nested))
        return result

    torch.autograd._engine_run_backward = run_and_tell  # type: ignore[assignment]


def before_loader_worker(callback: Callable[[], None]) -> None:
    """Calls `callback` in each worker process of a `DataLoader`, before it loads anything."""
    from torch.utils.data._utils import worker

    loop = worker._worker_loop

    @wraps(loop)
    def tell_and_loop(*args: Any, **kwargs: Any) -> None:
        callback()
        loop(*args, **kwargs)

    worker._worker_loop = tell_and_loop


def after_process_fails(callback: Callable[[], None]) -> None:
    """Calls `callback` in a `multiprocessing.Process` that is about to end with an error."""
    bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

    @wraps(bootstrap)
    def run_and_tell(*args: Any, **kwargs: Any) -> int:
        status = bootstrap(*args, **kwargs)
        if status:
            callback()
        return status

    BaseProcess._bootstrap = run_and_tell  # type: ignore[attr-defined]
