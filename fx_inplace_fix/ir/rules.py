"""What is said about each cause of a hazard.

The causes that the pipeline itself finds have their rules here. Each neighbouring error has its
own in `backends/runtime/causes`, beside its detection and its repair.
"""

from __future__ import annotations

from dataclasses import dataclass

from .causes import Cause

_DETACH = "Detach the carried state (`state = state.detach()`) or recompute it"
_OVERWRITES = "{writer} overwrites{when} a tensor that {saver} saved for backward"
_STEP = "a weight update ({writer}) overwrites{when} a tensor that {saver} saved for backward"
_OLD_VALUES = "also works: gradients are taken at the old values."


@dataclass(frozen=True)
class Rule:
    """The words for one cause. It is plain data, so a hazard takes it to other processes."""

    cause: Cause
    by_hand: str
    """The fix that always applies."""
    headline: str = _OVERWRITES
    """One sentence that says what goes wrong, with `{writer}`, `{saver}` and `{when}`."""
    labels: tuple[str, str] = "saved here", "written here"
    """What a diagnostic writes under the two lines."""
    is_repaired: bool = False
    """Whether conversion repairs it inside the model, and `copy_on_write()` anywhere."""
    on_request: str = ""
    """If only `outside_writes` repairs it, the end of a sentence that begins with that request."""
    in_a_block: str = ""
    """If only `copy_on_write()` repairs it, the sentence that says so."""

    def advice(
        self, convertible: str | None, carried: str | None = None, needs_recomputing: bool = False
    ) -> str:
        """The fix by hand, and then the remedy of this library that works there, if any does.

        Args:
            convertible: What `make_autograd_safe` would have to be given. None if nothing would do.
            carried: The user's name for the tensor that carries an old graph, if it is known.
            needs_recomputing: Whether detaching that tensor would stop some weights from training.
        """
        detach = _DETACH
        if needs_recomputing:
            detach = f"Detaching `{carried}` would stop its weights from training, so recompute it"
        elif carried is not None:
            detach = f"Detach the carried state, `{carried}`, or recompute it"
        return f"{self.by_hand.replace(_DETACH, detach)} {self._remedy(convertible)}".rstrip()

    def _remedy(self, convertible: str | None) -> str:
        if self.is_repaired and convertible:
            return f"`make_autograd_safe({convertible})` does this without an edit."
        if self.is_repaired:
            return "`copy_on_write()` around the step does this without an edit."
        if self.on_request and convertible:
            return f"`outside_writes=True` or `copy_on_write()` {self.on_request}"
        if self.on_request:
            return f"`copy_on_write()` {self.on_request}"
        return self.in_a_block


_RULES = (
    Rule(
        Cause.INPLACE_OP,
        by_hand=(
            "Rewrite this op out of place (`x = x + y`, `inplace=False`), or clone the tensor "
            "before the write."
        ),
        is_repaired=True,
    ),
    Rule(
        Cause.STATE_UPDATE,
        by_hand=(
            "The model updates state that it has saved for backward. The write must reach that "
            "state, so give the saving op a `.clone()` of it."
        ),
        is_repaired=True,
    ),
    Rule(
        Cause.LOSS,
        by_hand=(
            "Clone the model's output before the loss writes to it (`output = output.clone()`), "
            "or rewrite the op out of place."
        ),
        in_a_block="`copy_on_write()` around the step gives the same gradient.",
    ),
    Rule(
        Cause.CALLER,
        by_hand="Move the write after backward, or hand the saving op a `.clone()`.",
        on_request=_OLD_VALUES,
    ),
    Rule(
        Cause.OPTIMIZER_STEP,
        headline=_STEP,
        by_hand=(
            "Move the step below this backward pass. If this loss is not meant to train the "
            "stepped weights, restrict it with `backward(inputs=...)` to those that it does "
            "train, or its gradient is added to theirs. Or recompute the forward pass after the "
            "step."
        ),
        on_request="also runs, and gives gradients at the old weights.",
    ),
    Rule(
        Cause.CARRIED_GRAPH,
        headline=_STEP,
        by_hand=(
            "This backward pass runs on into the graph of an earlier iteration, whose weights "
            f"have been stepped since. {_DETACH} in each iteration, and drop `retain_graph=True`."
        ),
        on_request=(
            "would only hide the missing `detach`: it gives gradients at the old weights, "
            "through a graph that is never freed."
        ),
    ),
    Rule(
        Cause.SECOND_BACKWARD,
        headline="backward runs a second time through a graph that has been freed",
        by_hand=(
            f"An earlier backward pass has freed this part of the graph. {_DETACH} for each pass. "
            "`retain_graph=True` is right only for two losses of one forward pass, with no "
            "optimizer step between them."
        ),
        labels=("saved here", "carried on here"),
    ),
    Rule(
        Cause.DDP_BROADCAST,
        by_hand=(
            "DistributedDataParallel broadcasts the buffers before each forward pass. Stop that "
            "with `broadcast_buffers=False`, or join the two forward passes into one."
        ),
        on_request="also works: backward sees the old buffers.",
    ),
    Rule(
        Cause.COLLECTIVE,
        by_hand="Run the collective after backward, or on a `.clone()`.",
        on_request=_OLD_VALUES,
    ),
    Rule(
        Cause.DATA_WRITE,
        by_hand=(
            "A write through `.data` hides from autograd, and backward reads the new values. "
            "Clone the tensor before the write, or write after backward."
        ),
        in_a_block="`copy_on_write()` around the step gives gradients at the old values.",
    ),
    Rule(
        Cause.RUNNING_STATISTICS,
        by_hand=(
            "A pass in train mode moves the running statistics that a pass in eval mode saved. "
            "Call backward before the train pass."
        ),
        is_repaired=True,
    ),
    Rule(
        Cause.THREAD,
        by_hand=(
            "Another thread writes before backward has run. Hand that thread or the saving op a "
            "`.clone()`."
        ),
        on_request=_OLD_VALUES,
    ),
    Rule(
        Cause.UNKNOWN_WRITER,
        by_hand=(
            "The write came from NumPy, an extension or a thread that was already running. Hand "
            "the saving op a `.clone()`."
        ),
    ),
    Rule(
        Cause.BACKWARD_WRITE,
        headline="{writer} overwrites, during backward, a tensor that {saver} saved",
        by_hand=(
            "A Function's backward overwrites a tensor that another op, or a later backward pass, "
            "still needs. Compute into a new tensor there, or pass the Function a `.clone()`."
        ),
        is_repaired=True,
    ),
    Rule(
        Cause.SPLIT_OUTPUT,
        headline="{writer} writes to a piece of a split tensor, which PyTorch refuses",
        by_hand=(
            "The outputs of `split`, `chunk` and `unbind` cannot be written. Rewrite the op out "
            "of place, or take the piece with `narrow` or `select`."
        ),
        is_repaired=True,
    ),
    Rule(
        Cause.PASSED_THROUGH,
        headline=(
            "{writer} writes to what a hook or Function passed through, which PyTorch refuses"
        ),
        by_hand=(
            "A full backward hook or a custom Function passed this tensor through, so it cannot "
            "be written. Rewrite the op out of place (`inplace=False`), or clone first."
        ),
        is_repaired=True,
    ),
    Rule(
        Cause.NO_GRAD_VIEW,
        headline=(
            "{writer} writes to a view that was taken under `no_grad`, which PyTorch refuses"
        ),
        by_hand=(
            "This view was taken under `torch.no_grad()`, and is written outside it. To record "
            "the write, take the view outside too. To hide it from autograd, write under "
            "`no_grad`."
        ),
    ),
    Rule(
        Cause.LEAF,
        headline="{writer} writes to a leaf that requires grad, which PyTorch refuses",
        by_hand=(
            "A leaf that requires grad cannot be written. Rewrite the op out of place, or clone "
            "the leaf first."
        ),
        is_repaired=True,
    ),
    Rule(
        Cause.PARAMETER,
        headline="{writer} writes to a parameter while autograd records, which PyTorch refuses",
        by_hand=(
            "A parameter cannot be written while autograd records. To change the parameter "
            "itself, write under `torch.no_grad()`. To use a changed value in this call only, "
            "write to a `.clone()` of it."
        ),
    ),
    Rule(
        Cause.OUT_ARGUMENT,
        headline="{writer} has `out=` and inputs that require grad, which PyTorch refuses",
        by_hand=(
            "`out=` does not record gradients. Compute the result, then `copy_` it to where it "
            "belongs."
        ),
        is_repaired=True,
    ),
)
RULES = {rule.cause: rule for rule in _RULES}

VERSION_ERROR = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)

OUTSIDE_WRITE_CHOICES = (
    "It was written between the forward and the backward pass, as by an optimizer step. Choose:\n"
    "  - step after the last backward pass, and restrict that pass with `inputs=`\n"
    "  - recompute the forward pass after the step\n"
    "  - detach any state that is carried over from an earlier iteration\n"
    "  - make_autograd_safe(model, outside_writes=True), for gradients at the old weights\n"
    "To see the two lines, run the step under `with diagnose():`."
)
