"""The guard: backward sees what forward saved, and only what is overwritten gets copied."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...compat import torch_private as private
from ...compat.torch_private import version_of
from ...effects.calls import tensors_in
from ...effects.tensors import is_parameter, root_of, special_view
from ...errors import InplaceError
from ...ir.advice import VERSION_ERROR
from ...ir.site import Spot, place_of, spot
from .keeping import keeping_hooks, over
from .mender import Mender
from .scopes import Hooks, Scope, innermost_guard, observers
from .snapshots import Seal, snapshot
from .weights import Weights


@contextmanager
def copy_on_write() -> Iterator[None]:
    """Backward sees the values that forward saved in this block, or raises.

    That holds after the block too, and whoever writes: the model, the loss, an optimizer or
    another thread. After an optimizer step, gradients are those at the old weights.
    """
    with Guard(Weights(), outside_writes=True, mender=Mender()) as guard:
        guard.watch()
        yield


class Guard(Scope):
    repairs = True
    shares_mender = True

    def __init__(self, weights: Weights, outside_writes: bool, mender: Mender | None) -> None:
        self.weights, self.outside_writes, self.mender = weights, outside_writes, mender
        self.watching = False

    def watch(self) -> None:
        """Starts to mend the writes that PyTorch refuses. That takes a look at every op."""
        if self.mender is not None and not self.mender.is_on:
            self.watching = self.mender.is_on = True
            private.add_mode(self.mender)

    def __enter__(self) -> Guard:
        outer = innermost_guard()
        if outer is not None and (outer.outside_writes or not self.outside_writes):
            self.weights, self.outside_writes = outer.weights, outer.outside_writes
        if outer is not None and outer.mender is not None and self.shares_mender:
            self.mender = outer.mender
        with private.torch_function_off():
            self.weights.begin_call()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self.watching:
            assert self.mender is not None
            private.remove_mode(self.mender)
            self.watching = self.mender.is_on = False
        super().__exit__(*error)
        with private.torch_function_off():
            self.weights.end_call()
        if self.mender is not None and error[1] is not None:
            self.mender.explain(error[1])

    def wrap(self, below: Hooks | None) -> Hooks:
        # The graph keeps these hooks, so they must not keep the guard, which holds tensors.
        hooks = keeping_hooks(self.weights, strict=not self.outside_writes)
        if below is None:
            return hooks
        return over(hooks, below, [observation.subject.witness for observation in observers()])

    def hold(self, tensor: Tensor) -> Callable[[], None]:
        # A view of a weight stays one, so that the seal can tell whether FSDP gathered it.
        has_history = tensor.grad_fn and not is_parameter(root_of(tensor))
        seal, read_at = Seal([tensor.detach() if has_history else tensor], True), spot()
        return lambda: _check_recomputation(seal, read_at)

    def for_recomputation(self) -> Scope:
        return _Recomputation(Weights(), outside_writes=True, mender=Mender())

    def apply_function(
        self, apply: Callable[..., Any], function: Any, args: Any, kwargs: Any
    ) -> Any:
        mender = self.mender
        if mender is not None:
            with private.torch_function_off():
                has_mended = mender.before_function(function, args)
                args, kwargs = mender.redirected((args, kwargs))
            if has_mended:
                self.watch()
        output = apply(*args, **kwargs)
        with private.torch_function_off():
            outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            passed = [tensor for tensor in outputs if special_view(tensor)] if mender else []
            if outputs:
                _protect_attributes(outputs[0].grad_fn)
            for view in passed:
                mender.histories.note_passed(view)  # type: ignore[union-attr]
        if passed:
            self.watch()
        return output


class _Recomputation(Guard):
    shares_mender = False  # Backward runs with the outer one set aside.

    def __enter__(self) -> Guard:
        super().__enter__()
        self.watch()
        return self


def _protect_attributes(context: Any) -> None:
    """Autograd does not check activations that a Function keeps as `ctx.x = x`."""
    kept = getattr(context, "__dict__", {})
    with torch.no_grad():
        copies = {
            name: (version_of(value), snapshot(value))
            for name, value in kept.items()
            if isinstance(value, Tensor) and value.grad_fn is not None
        }

    def restore(_: Any) -> None:
        for name, (version, copy) in copies.items():
            if name in kept and version_of(kept[name]) != version:
                kept[name] = copy

    if copies:
        context.register_prehook(restore)


def _check_recomputation(seal: Seal, read_at: Spot) -> None:
    for tensor in seal.broken():
        raise InplaceError(
            f"{VERSION_ERROR}: [{tensor.type()} {list(tensor.shape)}], which a checkpointed "
            f"function read at {place_of(read_at)}. Its recomputation would see the new values, "
            "and give a wrong gradient. Write after backward, pass a `.clone()` of the tensor to "
            "the function, or do not checkpoint this part."
        )
