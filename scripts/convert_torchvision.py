"""Converts the full-size VGG19 and Inception v3, and prints what changes in their graphs."""

import argparse
import sys
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torchvision.models import Inception3, vgg19

from fx_inplace_fix import analyze, make_autograd_safe, verify

sys.path.insert(0, str(Path(__file__).parents[1]))
from models_zoo.founding.inception import LearnedScaleInception  # noqa: E402
from models_zoo.founding.xnor import binarised  # noqa: E402
from models_zoo.hooks import with_backward_hooks  # noqa: E402

SHOWN_LINES = 24


def inception():
    return Inception3(init_weights=False)


def vgg():
    return vgg19(init_weights=False)


# Name: (stock model, founding variant, its title, image size).
MODELS = {
    "vgg19": (vgg, lambda: binarised(vgg()), "binarised in the XNOR way", 224),
    "inception_v3": (inception, LearnedScaleInception, "slices assigned by a learned scale", 299),
}


def show_graphs(model, name, options):
    report = analyze(model)
    diff = report.diff()
    lines = diff.splitlines()
    print(f"Hazards: {sum(hazard.count for hazard in report.hazards)}. Tier: {report.tier}.")
    print(f"In-place ops kept: {report.kept}.")
    shown = lines if options.full else lines[:SHOWN_LINES]
    print("\n".join(shown) or "Nothing to repair: the diff is empty.")
    if len(shown) < len(lines):
        print(f"... {len(lines) - len(shown)} more lines (--full prints them all)")
    if options.save:
        before, after = report.graphs()["train"]
        for suffix, text in (("before.txt", before), ("after.txt", after), ("diff", diff)):
            (options.save / f"{name}.{suffix}").write_text(text, encoding="utf-8")


def loss_of(output):
    heads = output if isinstance(output, tuple) else (output,)
    return sum(F.cross_entropy(head, torch.arange(len(head))) for head in heads)


def show_training(model, size):
    images = torch.randn(2, 3, size, size)
    try:
        loss_of(model(images)).backward()
    except RuntimeError as error:
        print(f"The original fails: {str(error).partition('. ')[0]}.")
    else:
        raise SystemExit("The original was expected to fail, and it trains.")
    model.zero_grad()

    fixed = make_autograd_safe(model)
    verify(model, fixed, (images,))
    print("The fixed model has the original's outputs, and the gradients of an independent oracle.")
    output = fixed(images)
    loss = loss_of(output)
    loss.backward()
    torch.optim.SGD(fixed.parameters(), lr=0.01).step()
    print(f"It trains: one step, at a loss of {loss.item():.3f}.")
    in_eval = type(fixed.eval()(images[:1])).__name__
    print(f"It returns {type(output).__name__} in train mode, and {in_eval} in eval mode.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(MODELS))
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="save before, after and diff")
    parser.add_argument("--full", action="store_true", help="print long diffs in full")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model {unknown.pop()}: choose from {', '.join(MODELS)}")
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    torch.manual_seed(0)
    for name in options.models or MODELS:
        stock, founding, title, size = MODELS[name]
        print(f"\n=== {name} (a): the stock model")
        model = stock()
        show_graphs(model, f"{name}.stock", options)
        print(f"\n=== {name} (b): full backward hooks on its layers")
        show_graphs(with_backward_hooks(model), f"{name}.hooked", options)
        show_training(model, size)
        print(f"\n=== {name} (c): {title}")
        model = founding()
        show_graphs(model, f"{name}.founding", options)
        show_training(model, size)


if __name__ == "__main__":
    main()
