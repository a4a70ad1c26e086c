"""The verbs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import fx, nn

from .capture.models import as_module
from .examine.analysis import report_on
from .examine.diagnosis import diagnosis
from .examine.trial import check_fit, examples_of
from .ir.causes import NEVER_REPAIRED
from .ir.site import here
from .report.report import Report
from .wrappers.module import Converted, convert, original_of

Model = nn.Module | Callable[..., Any]


def make_autograd_safe(
    model: Model,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    outside_writes: bool = False,
) -> fx.GraphModule:
    """Returns `model` with the same forward, and a backward that sees what forward saved.

    The result shares the model's parameters, buffers, attributes and hooks, and is an instance of
    its class. The model itself stays as it is.

    Args:
        model: A module or a plain function. As a decorator, it also takes a method.
        example_inputs: The positional arguments of one call, as a tuple. They are optional, and
            let more models run as a graph.
        example_kwargs: The keyword arguments of that call.
        outside_writes: Also allow an optimizer to step between forward and backward. Gradients
            are then those at the old weights.
    """
    module = as_module(original_of(model))
    examples = examples_of(module, example_inputs, example_kwargs)
    if isinstance(model, Converted):
        outside_writes = outside_writes or model._fx.outside_writes
    fixed = convert(module, examples, outside_writes)
    fixed._fx.convert(examples)
    if examples is not None and fixed._fx.fails_on_examples:
        check_fit(module, examples)
    return fixed


def analyze(
    model: Model, example_inputs: Any = None, example_kwargs: Mapping[str, Any] | None = None
) -> Report:
    """Reports the hazards of `model` in train and in eval mode, and changes nothing.

    Without examples, code that cannot be traced is left out, and the report says so.
    """
    module = as_module(original_of(model))
    examples, caller = examples_of(module, example_inputs, example_kwargs), here()
    report = report_on(module, examples, caller.file if caller else None)
    if isinstance(model, Converted):  # It mends all the others.
        return report.only(lambda hazard: hazard.cause in NEVER_REPAIRED)
    return report


@contextmanager
def diagnose() -> Iterator[Report]:
    """Watches the training code in this block, and names both lines of each hazard.

    It repairs nothing. Where PyTorch raises, the error still comes, with the lines attached.
    The report can be read while the block runs, and is a value once the block has ended.
    """
    with diagnosis(notes_gaps=True) as report:
        yield report
