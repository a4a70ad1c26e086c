"""Repairs the full-size VGG19 and Inception v3: shows the failure, the change, and the proof."""

import argparse
import sys
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path

# Importing torch takes a while, so the reader is told first.
if __name__ == "__main__":
    print("Loading PyTorch ...", file=sys.stderr, flush=True)

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import Inception3, vgg19

from fx_inplace_fix import Report, analyze, make_autograd_safe, verify

sys.path.insert(0, str(Path(__file__).parents[1]))
from models_zoo.founding.inception import LearnedScaleInception  # noqa: E402
from models_zoo.founding.xnor import binarised  # noqa: E402
from models_zoo.hooks import with_backward_hooks  # noqa: E402

WIDTH = 100
SHOWN_LINES = 16

INTRODUCTION = """\
An in-place op, such as `x += y` or `ReLU(inplace=True)`, overwrites a tensor instead of making a \
new one. Most are harmless. A *hazard* is one that breaks training, for instance because the \
backward pass still needs the old values.

torchvision's stock models already train, and need no repair. This script changes each in two \
ways that people have reported as bugs. For each change it shows PyTorch's error, then what \
`make_autograd_safe(model)` rewrites, and then the proof that the result is right.

The rewrite is shown as a diff of the model's *graph*: the list of ops that its forward pass runs, \
as torch.fx records it. {form}"""
FORMS = {
    "code": "The graph is printed as Python code. `--nodes` prints fx's list of nodes instead.",
    "nodes": "It is printed as fx's list of nodes. Without `--nodes` it is Python code.",
}
# What a repaired graph may call, by a part of its name.
HELPERS = {
    "out_of_place_": "`out_of_place_...` is the same layer with `inplace=False`, for this call.",
    "like": "`like(new, old)` gives `new` the dtype and memory layout of `old`, as the in-place op "
    "would have.",
    "copy_to_save": "`copy_to_save(x)` gives the backward pass a copy of `x`, which no later write "
    "reaches.",
}
HOOKS = (
    "Each layer gets a backward hook, a function that is shown its gradients. Tools that explain "
    "a prediction, such as Grad-CAM, add them."
)


@dataclass(frozen=True)
class Subject:
    """A stock model, and a change to it that breaks training."""

    title: str
    stock: Callable[[], nn.Module]
    image_size: int
    change: str
    changed: Callable[[], nn.Module]
    explanation: str


@dataclass(frozen=True)
class Row:
    """One line of the closing table."""

    model: str
    variant: str
    before: str
    hazards: str
    kept: str
    after: str


SUBJECTS = {
    "vgg19": Subject(
        "VGG19",
        lambda: vgg19(init_weights=False),
        224,
        "binary weights",
        lambda: binarised(vgg19(init_weights=False)),
        "Each weight becomes +1 or -1, times a scale. The scale is a norm, divided in place.",
    ),
    "inception_v3": Subject(
        "Inception v3",
        lambda: Inception3(init_weights=False),
        299,
        "a learned input scale",
        LearnedScaleInception,
        "Each colour channel is multiplied by a learned number, and assigned back into the image.",
    ),
}


def say(text: str, indent: str = "", end: str = "\n") -> None:
    lines = [
        textwrap.fill(line, WIDTH, initial_indent=indent, subsequent_indent=indent)
        for line in text.split("\n")
    ]
    print("\n".join(lines), end=end, flush=True)


def heading(title: str) -> None:
    print(f"\n{f'=== {title} ':=<{WIDTH}}", flush=True)


def loss_of(output: torch.Tensor | tuple[torch.Tensor, ...]) -> torch.Tensor:
    heads = output if isinstance(output, tuple) else (output,)
    return sum(F.cross_entropy(head, torch.arange(len(head))) for head in heads)


def error_in_training(model: nn.Module, images: torch.Tensor) -> str | None:
    """The first sentence of PyTorch's error, or None if a forward and a backward pass work."""
    try:
        loss_of(model(images)).backward()
    except RuntimeError as error:
        return f"RuntimeError: {str(error).partition('. ')[0]}."
    finally:
        model.zero_grad()
    return None


def examine(model: nn.Module, name: str, options: argparse.Namespace) -> Report:
    report = analyze(model)
    if report.tier != "graph":
        raise SystemExit(f"The model was expected to get a graph, but {report.obstacle}.")
    if options.save:
        for as_code, extension in ((False, "txt"), (True, "py")):
            for stage, text in zip(("before", "after"), report.graphs(as_code)["train"]):
                (options.save / f"{name}.{stage}.{extension}").write_text(text, encoding="utf-8")
        (options.save / f"{name}.diff").write_text(report.diff(), encoding="utf-8")
        (options.save / f"{name}.py.diff").write_text(report.diff(as_code=True), encoding="utf-8")
    return report


def show_diff(report: Report, options: argparse.Namespace) -> None:
    lines = report.diff(as_code=not options.nodes).splitlines()
    shown = lines if options.full else lines[:SHOWN_LINES]
    while len(shown) < len(lines) and shown[-1].startswith("-"):  # Show what replaces it, too.
        shown.append(lines[len(shown)])
    for line in shown:
        # A line that is continued keeps its sign, so that it still reads as a diff.
        continued = f"   {line[0]}        "
        print(textwrap.fill(line, WIDTH, initial_indent="   ", subsequent_indent=continued))
    if len(shown) < len(lines):
        say(f"... and {len(lines) - len(shown)} more lines, which `--full` prints.", "   ")
    for name, explanation in HELPERS.items():
        if any(name in line for line in shown):
            say(explanation, "   ")


def show_proof(model: nn.Module, images: torch.Tensor) -> None:
    fixed = make_autograd_safe(model)
    say("Comparing its outputs with the original's, and its gradients with the true ones.", "   ")
    say("Those come from a slow run that copies every tensor that backward needs ...", "   ", " ")
    verify(model, fixed, (images,))
    say("equal.")
    say("Training it for one step ...", "   ", " ")
    output = fixed(images)
    loss = loss_of(output)
    loss.backward()
    torch.optim.SGD(fixed.parameters(), lr=0.01).step()
    say(f"done, at a loss of {loss.item():.3f}.")
    in_train, in_eval = type(output).__name__, type(fixed.eval()(images[:1])).__name__
    if in_train != in_eval:
        say(f"As before, it returns {in_train} in train mode, and a {in_eval} in eval mode.", "   ")


def show_repair(
    model: nn.Module, name: str, images: torch.Tensor, options: argparse.Namespace
) -> tuple[str, str, str, str]:
    """Tells the story of one broken model, and returns its cells for the table."""
    say("\n1. The failure, in plain PyTorch")
    error = error_in_training(model, images)
    if error is None:
        raise SystemExit("The original was expected to fail, and it trains.")
    say(error, "   ")

    report = examine(model, name, options)
    hazards = sum(hazard.count for hazard in report.hazards)
    say(f"\n2. The repair of {hazards} hazard{'s' * (hazards != 1)}")
    show_diff(report, options)
    if report.kept:
        say(f"{report.kept} harmless in-place ops stay as they are.", "   ")

    say("\n3. The proof, on the repaired model")
    show_proof(model, images)
    return "fails", str(hazards), str(report.kept), "trains, verified"


def show_subject(name: str, options: argparse.Namespace) -> list[Row]:
    subject = SUBJECTS[name]
    images = torch.randn(2, 3, subject.image_size, subject.image_size)

    heading(f"{subject.title}, stock")
    model = subject.stock()
    say("Running a forward and a backward pass ...", end=" ")
    error, report = error_in_training(model, images), examine(model, f"{name}.stock", options)
    if error or report.hazards:
        raise SystemExit(f"The stock model was expected to train.\n{error or report}")
    say(f"it trains.\nAll its {report.kept} in-place ops are harmless, so the diff is empty.")
    rows = [Row(subject.title, "stock", "trains", "0", str(report.kept), "unchanged")]

    heading(f"{subject.title} with backward hooks")
    say(HOOKS)
    cells = show_repair(with_backward_hooks(model), f"{name}.hooked", images, options)
    rows.append(Row(subject.title, "backward hooks", *cells))

    heading(f"{subject.title} with {subject.change}")
    say(subject.explanation)
    model = subject.changed()
    cells = show_repair(model, f"{name}.founding", images, options)
    return [*rows, Row(subject.title, subject.change, *cells)]


def show_summary(rows: list[Row]) -> None:
    heading("Summary")
    header = Row("Model", "Variant", "Before", "Hazards", "In-place ops kept", "After")
    table = [astuple(row) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table)]
    table.insert(1, tuple("-" * width for width in widths))
    for cells in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(cells, widths)).rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(SUBJECTS))
    parser.add_argument("--nodes", action="store_true", help="print graphs as fx's list of nodes")
    parser.add_argument("--full", action="store_true", help="print long diffs in full")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="save before, after and diff")
    options = parser.parse_args()
    if unknown := set(options.models) - set(SUBJECTS):
        parser.error(f"no model {unknown.pop()}: choose from {', '.join(SUBJECTS)}")
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    torch.manual_seed(0)
    say(INTRODUCTION.format(form=FORMS["nodes" if options.nodes else "code"]))
    show_summary(
        [row for name in options.models or SUBJECTS for row in show_subject(name, options)]
    )


if __name__ == "__main__":
    main()
