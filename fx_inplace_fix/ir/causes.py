"""The names of what goes wrong and why, which reports and JSON show."""

from enum import StrEnum


class Kind(StrEnum):
    """What goes wrong."""

    OVERWRITTEN = "overwritten"
    NEXT_CALL = "next-call"
    OUTSIDE_WRITE = "outside-write"
    UNSEEN_WRITE = "unseen-write"
    SPLIT_OUTPUT = "split-output"
    PASSED_THROUGH = "passed-through"
    NO_GRAD_VIEW = "no-grad-view"
    LEAF = "leaf"
    OUT_ARGUMENT = "out-argument"
    BACKWARD_WRITE = "backward-write"
    SHARED_GRADIENT = "shared-gradient"
    SECOND_BACKWARD = "second-backward"
    INFERENCE_TENSOR = "inference-tensor"
    OVERLAP = "overlap"
    EXPANDED = "expanded"
    LOST_UPDATE = "lost-update"
    TRANSFORM = "transform"
    TORCHSCRIPT = "torchscript"


class Cause(StrEnum):
    """Why it goes wrong, which decides the advice."""

    INPLACE_OP = "inplace-op"
    STATE_UPDATE = "state-update"
    LOSS = "loss"
    CALLER = "caller"
    OPTIMIZER_STEP = "optimizer-step"
    CARRIED_GRAPH = "carried-graph"
    DDP_BROADCAST = "ddp-broadcast"
    COLLECTIVE = "collective"
    DATA_WRITE = "data-write"
    RUNNING_STATISTICS = "running-statistics"
    THREAD = "thread"
    UNKNOWN_WRITER = "unknown-writer"
    SPLIT_OUTPUT = "split-output"
    PASSED_THROUGH = "passed-through"
    NO_GRAD_VIEW = "no-grad-view"
    LEAF = "leaf"
    PARAMETER = "parameter"
    OUT_ARGUMENT = "out-argument"
    BACKWARD_WRITE = "backward-write"
    SHARED_GRADIENT = "shared-gradient"
    SECOND_BACKWARD = "second-backward"
    INFERENCE_TENSOR = "inference-tensor"
    OVERLAP = "overlap"
    EXPANDED = "expanded"
    LOST_UPDATE = "lost-update"
    TRANSFORM = "transform"
    TORCHSCRIPT = "torchscript"


# The writes that PyTorch refuses in forward.
REFUSED = {
    Cause.SPLIT_OUTPUT: Kind.SPLIT_OUTPUT,
    Cause.PASSED_THROUGH: Kind.PASSED_THROUGH,
    Cause.NO_GRAD_VIEW: Kind.NO_GRAD_VIEW,
    Cause.LEAF: Kind.LEAF,
    Cause.PARAMETER: Kind.LEAF,
    Cause.OUT_ARGUMENT: Kind.OUT_ARGUMENT,
    Cause.INFERENCE_TENSOR: Kind.INFERENCE_TENSOR,
    Cause.OVERLAP: Kind.OVERLAP,
    Cause.EXPANDED: Kind.EXPANDED,
    Cause.LOST_UPDATE: Kind.LOST_UPDATE,
    Cause.TRANSFORM: Kind.TRANSFORM,
    Cause.TORCHSCRIPT: Kind.TORCHSCRIPT,
}
# The refused writes that have no single right meaning, and so no repair.
UNDECIDED = Cause.PARAMETER, Cause.NO_GRAD_VIEW, Cause.EXPANDED, Cause.LOST_UPDATE
# The causes that a converted model still has.
NEVER_REPAIRED = (*UNDECIDED, Cause.SECOND_BACKWARD, Cause.TRANSFORM, Cause.TORCHSCRIPT)
# The kinds for which PyTorch raises nothing, and gives a wrong gradient.
SILENT = Kind.UNSEEN_WRITE, Kind.SHARED_GRADIENT
# The mistakes in the order of a training loop. Each makes a whole forward pass stale at once.
LOOP_MISTAKES = Cause.OPTIMIZER_STEP, Cause.CARRIED_GRAPH, Cause.SECOND_BACKWARD
