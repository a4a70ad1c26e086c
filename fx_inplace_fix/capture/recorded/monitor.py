"""Turns what a backward pass finds in its saved tensors into hazards."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import messages
from ...compat import torch_private as private
from ...compat.torch_private import version_of
from ...effects.calls import Op, short_name
from ...effects.tensors import root_of, type_and_shape
from ...errors import InplaceError, report_internal_error
from ...ir.causes import REFUSED, Kind
from ...ir.hazard import Hazard, HazardLog, Unexamined
from ...ir.rules import VERSION_ERROR, Rule
from ...ir.site import Spot, place_of, spot
from .blame import Blame, Finding, lines_of
from .checksums import checksum_of, other_threads_may_write
from .events import ModuleCall, Save, Write, running, stack_now
from .log import RunLog
from .naming import Names
from .passes import Passes, RunningPass
from .repeats import Repeats
from .saved import SavedTensor

# After this many healthy steps, the log leaves out the ops of a step that repeats them.
_LOGGED_STEPS = 2


@dataclass
class BackwardPass:
    """What one backward pass has met. It runs to its end, so that all its hazards are listed."""

    running: RunningPass | None
    """How the training loop started it."""
    changed: list[Finding] = field(default_factory=list)
    updates: set[Write] = field(default_factory=set)
    """The writes whose updated weights this pass goes through."""
    failure: tuple[Save, str] | None = None
    """The first tensor whose version check has failed, with PyTorch's message."""


class Monitor:
    """Collects the hazards of running code. A scope shows it the saved tensors.

    A write alone is no hazard, because backward may never reach the tensor. So a write leaves its
    evidence on the saved tensor, and the hazard is made when backward reads that.
    """

    def __init__(
        self,
        keep_going: bool = False,
        on_hazard: Callable[[Hazard], object] | None = None,
        on_backward: Callable[[], object] | None = None,
    ) -> None:
        self.keep_going = keep_going
        """Whether each hazard is also repaired, so that the run goes on to the next."""
        self.on_hazard, self.on_backward = on_hazard, on_backward
        self.log = HazardLog()
        self.find_layers: Callable[[list[Hazard], list[nn.Module]], list[Hazard]] | None = None
        """Adds the lines that made the hazards' layers, which takes a later stage's parser."""
        self.run = RunLog(self._on_logging_error)
        """What has run, for the traces that patches are made from."""
        self.has_other_threads = other_threads_may_write()
        self.has_seen_backward = False
        self.names = Names()
        self.made_in_inference: weakref.WeakKeyDictionary[Any, tuple[Any, Spot]]
        self.made_in_inference = weakref.WeakKeyDictionary()
        """For the storage of each inference tensor, the op that made it and where."""
        self._passes: dict[int, BackwardPass] = {}
        self._blame = Blame(self.names)
        self._history, self._repeats = Passes(), Repeats()
        self._running: RunningPass | None = None
        self._root_gradients: Sequence[Any] = ()

    def begin_model(self, call: ModuleCall) -> None:
        """An outermost module is about to run. Whether that is routine decides what is logged."""
        model = call.root
        self.names.roots[model] = None
        # Validation, and a loss that is made anew each time, do not tell one step from another.
        if torch.is_grad_enabled() and private.has_parts(model):
            is_routine = self._repeats.add(model, call.stack) >= _LOGGED_STEPS
            self.run.set_resting(is_routine and not (self.keep_going or self.log.hazards))

    def begin_backward(self, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        """An outermost backward pass is about to start from `roots`, with these `gradients`."""
        self._root_gradients, self.has_seen_backward = gradients, True
        with self._examining("following the training loop"):
            self._running = self._history.begin(roots, self._repeats.fewest())
        self.run.begin_backward(roots)

    def close(self) -> None:
        """Lets go of a pass that an interrupt has cut short, whose graph would keep us alive."""
        self.on_hazard, self._running, self._root_gradients = None, None, ()
        self._passes.clear()
        self._repeats.end_step(is_healthy=False)  # An error may have kept it from its backward.
        self.run.stop()

    def is_root_gradient(self, gradient: Tensor) -> bool:
        """Whether the caller of backward holds `gradient`, and no other branch needs to."""
        return any(root_of(gradient) is given for given in self._root_gradients)

    def end_backward(self, error: BaseException | None) -> None:
        """An outermost backward pass has ended. If it failed, its hazards are still listed."""
        ended, self._running, self._root_gradients = self._running, None, ()
        if error is not None:
            if ended is not None and messages.is_second_backward(error):
                self._report_second_backward(ended, error)
            for key in list(self._passes):
                self._report(self._passes.pop(key))
        self.run.end_backward()
        self._repeats.end_step(is_healthy=error is None and not self.log.hazards)
        if error is None and self.on_backward is not None:
            self.on_backward()

    def check(self, saved: SavedTensor, failure: str | None = None) -> None:
        """Backward is reading `saved`. `failure` is the error that must end this pass, if any."""
        save = saved.evidence
        if save is None or save.tensor is None:
            return
        if save.call is not None:
            self.run.read(save.call)
        has_moved = save.has_moved()
        is_noticed = bool(failure) or (has_moved and saved.is_checked)
        if save.checksum is not None and not is_noticed:
            has_changed = checksum_of(save.tensor) != save.checksum
        else:
            has_changed = is_noticed or (has_moved and saved.is_read and save.write is None)
        update = save.earlier_write if save.is_weight else None
        if not (has_changed or update):
            return
        key = private.backward_id()
        met = self._passes.get(key)
        if met is None:
            met = self._passes[key] = BackwardPass(self._running)
            if key != -1:
                private.after_backward(lambda: self._end_pass(key))
        if has_changed:
            met.changed.append(Finding(save, is_noticed))
            met.failure = met.failure or (failure and (save, failure)) or None
        elif update is not None:
            met.updates.add(update)
        if key == -1:
            self._end_pass(key)

    def report_write(
        self, rule: Rule, target: Tensor | None, function: Op | str, at: Spot | None = None
    ) -> Hazard:
        """Reports a write that is a hazard by itself, as one that PyTorch refuses is."""
        cause, within = rule.cause, running.within
        with private.torch_function_off(), self.names.indexed():
            name, layer = self.names.of_target(target, cause, within), self.names.layer(within)
            convertible = self.names.convertible(within, stack_now())
        writer = function if isinstance(function, str) else short_name(function)
        kind = REFUSED.get(cause) or Kind(cause)
        place = place_of(at or spot())
        return self.add(
            Hazard(
                kind,
                cause,
                name,
                writer,
                place,
                layer=layer,
                convertible=convertible,
                own_rule=rule,
            )
        )

    def add(self, hazard: Hazard) -> Hazard:
        """Logs `hazard`, and announces it if it is new."""
        if hazard.layer and self.find_layers is not None and hazard not in self.log:
            with self._examining("finding the line that made a layer"):
                (hazard,) = self.find_layers([hazard], list(self.names.roots))
        if self.log.add(hazard):
            self.run.note_hazard()
            if self.on_hazard is not None:
                self.on_hazard(hazard)
        return hazard

    def _on_logging_error(self, error: Exception) -> None:
        self.log.skip(Unexamined.after_internal_error("recording the run"))
        report_internal_error("recording the run", error)

    def _end_pass(self, key: int) -> None:
        met = self._passes.pop(key, None)
        hazards = self._report(met) if met else {}
        if met and met.failure:
            save, message = met.failure
            raise InplaceError(message + (lines_of(hazards[save]) if save in hazards else ""))

    def _report(self, met: BackwardPass) -> dict[Save, Hazard]:
        hazards = {}
        with self._examining("naming a hazard"):
            hazards = self._blame.hazards_of(met.changed, met.updates, met.running)
        for hazard in hazards.values():
            self.add(hazard)
        return hazards

    def _report_second_backward(self, ended: RunningPass, error: BaseException) -> None:
        hazard = None
        with self._examining("finding the carried tensor"):
            hazard = self._blame.second_backward(ended)
        if hazard is not None:
            error.args = (f"{error}{lines_of(self.add(hazard))}",)

    @contextmanager
    def _examining(self, stage: str) -> Iterator[None]:
        """Hides our own look at the user's tensors from modes, and a fault in it from the user."""
        try:
            with private.torch_function_off(), private.dispatch_modes_off():
                yield
        except Exception as error:
            self.log.skip(Unexamined.after_internal_error(stage))
            report_internal_error(stage, error)


def version_message(saved: SavedTensor) -> str:
    """What PyTorch says when its version check fails."""
    tensor = saved.tensor
    return (
        f"{VERSION_ERROR}: {type_and_shape(tensor)} is at version "
        f"{version_of(tensor)}; expected version {saved.version} instead."
    )
