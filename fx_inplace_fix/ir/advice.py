"""What to do about each cause of a hazard.

Advice has two parts: the fix by hand, which always applies, and what this library can do instead,
which depends on where the write is. `advice_for` joins them.
"""

from __future__ import annotations

_DETACH = "Detach the carried state (`state = state.detach()`) or recompute it"

# The fix by hand, for each value of `Cause`.
ADVICE = {
    "inplace-op": (
        "Rewrite this op out of place (`x = x + y`, `inplace=False`), or clone the tensor before "
        "the write."
    ),
    "state-update": (
        "The model updates state that it has saved for backward. The write must reach that state, "
        "so give the saving op a `.clone()` of it."
    ),
    "loss": (
        "Clone the model's output before the loss writes to it (`output = output.clone()`), or "
        "rewrite the op out of place."
    ),
    "caller": "Move the write after backward, or hand the saving op a `.clone()`.",
    "optimizer-step": (
        "Move the step below this backward pass. If this loss is not meant to train the stepped "
        "weights, restrict it with `backward(inputs=...)` to those that it does train, or its "
        "gradient is added to theirs. Or recompute the forward pass after the step."
    ),
    "carried-graph": (
        "This backward pass runs on into the graph of an earlier iteration, whose weights have "
        f"been stepped since. {_DETACH} in each iteration, and drop `retain_graph=True`."
    ),
    "second-backward": (
        f"An earlier backward pass has freed this part of the graph. {_DETACH} for each pass. "
        "`retain_graph=True` is right only for two losses of one forward pass, with no optimizer "
        "step between them."
    ),
    "ddp-broadcast": (
        "DistributedDataParallel broadcasts the buffers before each forward pass. Stop that with "
        "`broadcast_buffers=False`, or join the two forward passes into one."
    ),
    "collective": "Run the collective after backward, or on a `.clone()`.",
    "data-write": (
        "A write through `.data` hides from autograd, and backward reads the new values. Clone "
        "the tensor before the write, or write after backward."
    ),
    "running-statistics": (
        "A pass in train mode moves the running statistics that a pass in eval mode saved. Call "
        "backward before the train pass."
    ),
    "thread": (
        "Another thread writes before backward has run. Hand that thread or the saving op a "
        "`.clone()`."
    ),
    "unknown-writer": (
        "The write came from NumPy, an extension or a thread that was already running. Hand the "
        "saving op a `.clone()`."
    ),
    "backward-write": (
        "A Function's backward overwrites a tensor that another op, or a later backward pass, "
        "still needs. Compute into a new tensor there, or pass the Function a `.clone()`."
    ),
    "shared-gradient": (
        "A backward must not write to the gradient that it is given, which other branches may "
        "share. Rewrite the op out of place, or begin with `grad = grad.clone()`."
    ),
    "inference-tensor": (
        "A tensor that was made under `torch.inference_mode()` cannot be saved for backward or "
        "written outside it. Make it under `torch.inference_mode(False)`, validate under "
        "`torch.no_grad()` instead, or use a `.clone()` of it."
    ),
    "overlap": (
        "The op reads memory that it is also writing. Clone what it reads "
        "(`x[1] = x[1].T.clone()`)."
    ),
    "expanded": (
        "Several elements of an expanded tensor are one location in memory. To give each its own "
        "value, write to a `.clone()` of it, or rewrite the op out of place. To change the shared "
        "value once, write to the tensor before it is expanded."
    ),
    "split-output": (
        "The outputs of `split`, `chunk` and `unbind` cannot be written. Rewrite the op out of "
        "place, or take the piece with `narrow` or `select`."
    ),
    "passed-through": (
        "A full backward hook or a custom Function passed this tensor through, so it cannot be "
        "written. Rewrite the op out of place (`inplace=False`), or clone first."
    ),
    "no-grad-view": (
        "This view was taken under `torch.no_grad()`, and is written outside it. To record the "
        "write, take the view outside too. To hide it from autograd, write under `no_grad`."
    ),
    "leaf": (
        "A leaf that requires grad cannot be written. Rewrite the op out of place, or clone the "
        "leaf first."
    ),
    "lost-update": (
        "This looks like an update of a leaf, which cannot be written while autograd records. To "
        "change the leaf itself, write under `torch.no_grad()`. To differentiate through the "
        "update, make a new tensor (`w = w - lr * grad`), and use that from here on."
    ),
    "parameter": (
        "A parameter cannot be written while autograd records. To change the parameter itself, "
        "write under `torch.no_grad()`. To use a changed value in this call only, write to a "
        "`.clone()` of it."
    ),
    "out-argument": (
        "`out=` does not record gradients. Compute the result, then `copy_` it to where it belongs."
    ),
    "transform": (
        "A `torch.func` transform cannot write its own values to a tensor that it does not track. "
        "Make that tensor from one of the function's arguments (`x.new_zeros(...)`), or build the "
        "result out of place, as with `torch.stack`."
    ),
    "torchscript": (
        "TorchScript runs this write, so it cannot be repaired at run time. Rewrite the op out of "
        "place in the scripted function, or call that function without scripting it."
    ),
}

# Conversion repairs these, if the write is inside the model. `copy_on_write()` does so anywhere.
_REPAIRED = frozenset(
    {
        "inplace-op",
        "state-update",
        "running-statistics",
        "backward-write",
        "shared-gradient",
        "inference-tensor",
        "overlap",
        "split-output",
        "passed-through",
        "leaf",
        "out-argument",
    }
)
# These are repaired only on request. Each value ends a sentence that begins with the request.
_ON_REQUEST = {
    "caller": "also works: gradients are taken at the old values.",
    "collective": "also works: gradients are taken at the old values.",
    "thread": "also works: gradients are taken at the old values.",
    "ddp-broadcast": "also works: backward sees the old buffers.",
    "optimizer-step": "also runs, and gives gradients at the old weights.",
    "carried-graph": (
        "would only hide the missing `detach`: it gives gradients at the old weights, through a "
        "graph that is never freed."
    ),
}
_IN_A_BLOCK = {
    "loss": "`copy_on_write()` around the step gives the same gradient.",
    "data-write": "`copy_on_write()` around the step gives gradients at the old values.",
}


def advice_for(
    cause: str, convertible: str | None, carried: str | None = None, needs_recomputing: bool = False
) -> str:
    """The fix by hand, and then the remedy of this library that works there, if any does.

    Args:
        cause: A value of `Cause`.
        convertible: What `make_autograd_safe` would have to be given. None if nothing would do.
        carried: The user's name for the tensor that carries an old graph, if it is known.
        needs_recomputing: Whether detaching that tensor would stop some weights from training.
    """
    by_hand = ADVICE[cause]
    if needs_recomputing:
        instead = f"Detaching `{carried}` would stop its weights from training, so recompute it"
        by_hand = by_hand.replace(_DETACH, instead)
    elif carried is not None:
        by_hand = by_hand.replace(
            _DETACH, f"Detach the carried state, `{carried}`, or recompute it"
        )
    return f"{by_hand} {_without_an_edit(cause, convertible)}".rstrip()


def _without_an_edit(cause: str, convertible: str | None) -> str:
    if cause in _REPAIRED and convertible:
        return f"`make_autograd_safe({convertible})` does this without an edit."
    if cause in _REPAIRED:
        return "`copy_on_write()` around the step does this without an edit."
    if cause in _ON_REQUEST and convertible:
        return f"`outside_writes=True` or `copy_on_write()` {_ON_REQUEST[cause]}"
    if cause in _ON_REQUEST:
        return f"`copy_on_write()` {_ON_REQUEST[cause]}"
    return _IN_A_BLOCK.get(cause, "")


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
