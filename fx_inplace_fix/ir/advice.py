"""What to do about each cause of a hazard."""

_CONVERT = "`make_autograd_safe(model)` does this without an edit."
_ON_REQUEST = "`outside_writes=True` or `copy_on_write()`"

ADVICE = {
    "inplace-op": (
        "Rewrite this op out of place (`x = x + y`, `inplace=False`), or clone the tensor before "
        f"the write. {_CONVERT}"
    ),
    "state-update": (
        "The next call updates state that this call saved. Give the saving op a `.clone()` of the "
        f"state. {_CONVERT}"
    ),
    "loss": (
        "Clone the model's output before the loss writes to it (`output = output.clone()`), or "
        "rewrite the op out of place. `copy_on_write()` around the step gives the same gradient."
    ),
    "caller": (
        "Move the write after backward, or hand the saving op a `.clone()`. "
        f"{_ON_REQUEST} also works: gradients are taken at the old values."
    ),
    "optimizer-step": (
        "Step after both backward passes, or recompute the forward pass after the step. "
        f"{_ON_REQUEST} also runs, and gives gradients at the old weights."
    ),
    "carried-graph": (
        "This backward pass runs on into the graph of an earlier iteration, whose weights have "
        "been stepped since. Detach the carried state (`state = state.detach()`) or recompute it "
        f"in each iteration, and drop `retain_graph=True`. {_ON_REQUEST} would only hide the "
        "missing `detach`: it gives gradients at the old weights, through a graph that is never "
        "freed."
    ),
    "ddp-broadcast": (
        "DistributedDataParallel broadcasts the buffers before each forward pass. Stop that with "
        "`broadcast_buffers=False`, or join the two forward passes into one. "
        f"{_ON_REQUEST} also works: backward sees the old buffers."
    ),
    "collective": (
        "Run the collective after backward, or on a `.clone()`. "
        f"{_ON_REQUEST} also works: gradients are taken at the old values."
    ),
    "data-write": (
        "A write through `.data` hides from autograd, and backward reads the new values. Clone "
        "the tensor before the write, or write after backward. `copy_on_write()` gives gradients "
        "at the old values."
    ),
    "running-statistics": (
        "A pass in train mode moves the running statistics that a pass in eval mode saved. Call "
        "backward before the train pass. `make_autograd_safe(model)` or `copy_on_write()` keeps "
        "the old statistics for backward."
    ),
    "thread": (
        "Another thread writes before backward has run. Hand that thread or the saving op a "
        f"`.clone()`. {_ON_REQUEST} also works: gradients are taken at the old values."
    ),
    "unknown-writer": (
        "The write came from NumPy, an extension, a backward hook or a thread that was already "
        "running. Hand the saving op a `.clone()`. "
        f"{_ON_REQUEST} also works: gradients are taken at the old values."
    ),
    "split-output": (
        "The outputs of `split`, `chunk` and `unbind` cannot be written. Rewrite the op out of "
        f"place, or take the piece with `narrow` or `select`. {_CONVERT}"
    ),
    "passed-through": (
        "A full backward hook or a custom Function passed this tensor through, so it cannot be "
        f"written. Rewrite the op out of place (`inplace=False`), or clone first. {_CONVERT}"
    ),
    "no-grad-view": (
        "This view was taken under `torch.no_grad()`, and is written outside it. To record the "
        "write, take the view outside too. To hide it from autograd, write under `no_grad`."
    ),
    "leaf": (
        "A leaf that requires grad cannot be written. Rewrite the op out of place, or clone the "
        f"leaf first. {_CONVERT}"
    ),
    "parameter": (
        "A parameter cannot be written while autograd records. To change the parameter itself, "
        "write under `torch.no_grad()`. To use a changed value in this call only, write to a "
        "`.clone()` of it."
    ),
    "out-argument": (
        "`out=` does not record gradients. Compute the result, then `copy_` it to where it "
        f"belongs. {_CONVERT}"
    ),
}

VERSION_ERROR = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)

OUTSIDE_WRITE_CHOICES = (
    "It was written between the forward and the backward pass, as by an optimizer step. Choose:\n"
    "  - step after the last backward pass, or recompute the forward pass after the step\n"
    "  - detach any state that is carried over from an earlier iteration\n"
    "  - make_autograd_safe(model, outside_writes=True), for gradients at the old weights\n"
    "To see the two lines, run the step under `with diagnose():`."
)
