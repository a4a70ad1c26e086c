"""Step time, peak memory and set-up time, over the model fixed by hand, beside PyTorch's tools.

The contenders of a workload take turns, round after round, and each figure is the median of the
per-round ratios. Peak memory is what the allocator hands out during one step.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch.autograd.graph import allow_mutation_on_saved_tensors

from fx_inplace_fix import analyze, copy_on_write, diagnose, make_autograd_safe

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
from models_zoo import workloads  # noqa: E402

WORKLOADS = {
    "ResNet-18": (workloads.resnet, lambda: torch.randn(8, 3, 96, 96)),
    "64 tiny layers": (workloads.tiny_stack, lambda: torch.randn(4, 16)),
    "small GPT-2": (workloads.gpt2, lambda: torch.randint(1000, (4, 64))),
    "branching RNN": (workloads.BranchingRNN, lambda: torch.randn(50, 4, 16)),
    "row filler": (workloads.RowFiller, lambda: torch.randn(16, 256)),
    "ResNet-50": (partial(workloads.resnet, depth=50), lambda: torch.randn(4, 3, 128, 128)),
    "decoder": (workloads.Decoder, lambda: torch.randint(500, (96, 4))),
}
DEVICE = torch.device("cpu")


def unchanged(model):
    return model


def guarded(model):
    fixed = make_autograd_safe(model)
    fixed._fx.specializations.clear()
    return fixed


def forward_in_block(model):
    model.forward = copy_on_write()(model.forward)
    return model


def functionalized(model):
    model.forward = torch.func.functionalize(model.forward)
    return model


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend=os.environ.get("BACKEND", "aot_eager"))


# Name: (runs the hand fix, converts the model, wraps each step).
CONTENDERS = {
    "by hand": (True, unchanged, contextlib.nullcontext),
    "make_autograd_safe": (False, make_autograd_safe, contextlib.nullcontext),
    "guard tier": (False, guarded, contextlib.nullcontext),
    "copy_on_write, forward": (False, forward_in_block, contextlib.nullcontext),
    "copy_on_write, step": (False, unchanged, copy_on_write),
    "allow_mutation": (False, unchanged, allow_mutation_on_saved_tensors),
    "functionalize": (False, functionalized, contextlib.nullcontext),
    "torch.compile": (False, compiled, contextlib.nullcontext),
    "diagnose": (True, unchanged, diagnose),
    "detect_anomaly": (True, unchanged, torch.autograd.detect_anomaly),
}


def stepper(build, batch, by_hand, convert, context):
    torch.manual_seed(0)
    model = build(by_hand).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    model = convert(model)

    def step():
        with context():
            output = model(batch)
            getattr(output, "logits", output).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def seconds(work, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / repeats


def peak_bytes(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events = [e for e in events if e.device_type().name.lower() == DEVICE.type]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def compare(name, contenders, budget):
    build, make_batch = WORKLOADS[name]
    batch, steps = make_batch().to(DEVICE), {}
    for contender in contenders:
        try:
            step = stepper(build, batch, *CONTENDERS[contender])
            seconds(step, 3)
            steps[contender] = step
        except Exception:  # A peer that cannot train this model has no figure.
            if contender not in ("allow_mutation", "functionalize", "torch.compile"):
                raise
    base = seconds(steps["by hand"])
    repeats = max(1, round(0.02 / base))
    rounds, deadline = [], time.perf_counter() + budget
    while len(rounds) < 7 or time.perf_counter() < deadline:
        order = list(steps)
        order = order[len(rounds) % len(order) :] + order[: len(rounds) % len(order)]
        rounds.append({contender: seconds(steps[contender], repeats) for contender in order})
    times = {c: statistics.median(r[c] / r["by hand"] for r in rounds) for c in steps}
    peaks = {contender: peak_bytes(step) for contender, step in steps.items()}
    label = f"{name} ({analyze(build()).tier}, {base * 1e3:.0f} ms)"
    return label, times, {c: peak / peaks["by hand"] for c, peak in peaks.items()}


def print_table(title, columns, rows):
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for label, figures in rows:
        cells = (f"{figures[column]:.2f}" if column in figures else "fails" for column in columns)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def steps(options):
    contenders = ["by hand", *(c for c in list(CONTENDERS)[1:] if wanted(c, options.tools))]
    results = [
        compare(n, contenders, options.seconds) for n in WORKLOADS if wanted(n, options.models)
    ]
    print_table("Step time over the hand fix", contenders[1:], [(r[0], r[1]) for r in results])
    print_table("Peak memory over the hand fix", contenders[1:], [(r[0], r[2]) for r in results])


def wanted(name, parts):
    return not parts or any(part.lower() in name.lower() for part in parts)


def setup(options):
    ways = {
        "make_autograd_safe": lambda model, batch: make_autograd_safe(model),
        "with examples": make_autograd_safe,
        "analyze": analyze,
        "torch.export": lambda m, batch: torch.export.export(m, (batch,)).run_decompositions({}),
        "torch.compile": lambda model, batch: compiled(model)(batch),
    }
    rows = []
    for name in ("64 tiny layers", "ResNet-50", "decoder", "small GPT-2"):
        build, make_batch = WORKLOADS[name]
        figures = {}
        for way, convert in ways.items():
            with contextlib.suppress(RuntimeError):
                runs = (partial(convert, build(), make_batch()) for _ in range(2))
                figures[way] = min(map(seconds, runs))
        rows.append((name, figures))
    print_table("Set-up time in seconds", list(ways), rows)

    rows = []
    for blocks in (500, 5000):
        model = workloads.tiny_stack(blocks=blocks)
        works = {
            "make_autograd_safe": partial(make_autograd_safe, model),
            "analyze and diff": lambda model=model: analyze(model).diff(),
            "patch": lambda model=model: analyze(model).patch(),
        }
        rows.append(
            (
                f"{blocks} blocks",
                {w: min(seconds(work) for _ in "abc") for w, work in works.items()},
            )
        )
    print_table("A chain of broken blocks, in seconds", list(rows[0][1]), rows)


def command_line(options):
    tool = "-m fx_inplace_fix"
    commands = [
        f"{tool} --help",
        "-c __import__('torch')",
        "-c __import__('torchvision')",
        f"{tool} check models_zoo/patterns.py:ResidualAfterRelu",
        f"{tool} fix models_zoo/patterns.py:ResidualAfterRelu -i 3x6",
        f"{tool} check models_zoo/workloads.py:resnet -a depth=50 -i 2x3x224x224",
        f"{tool} check models_zoo/founding/inception.py:LearnedScaleInception --format html",
        "-m models_zoo.founding.srgan --by-hand",
        f"{tool} run -m models_zoo.founding.srgan --by-hand",
    ]
    rows = []
    for command in commands:
        run = partial(
            subprocess.run, [sys.executable, *command.split()], cwd=ROOT, capture_output=True
        )
        rows.append((f"`python {command}`", {"seconds": min(seconds(run) for _ in range(3))}))
    print_table("The command line", ["seconds"], rows)


def main():
    global DEVICE
    parts = {"steps": steps, "setup": setup, "cli": command_line}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--models", nargs="+", help="workloads whose name contains one of these")
    parser.add_argument("--tools", nargs="+", help="contenders whose name contains one of these")
    parser.add_argument("--seconds", type=float, default=20, help="time to spend on each workload")
    parser.add_argument("--device", type=torch.device, default=DEVICE, help="for `steps`")
    options = parser.parse_args()
    DEVICE = options.device
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, {DEVICE}, one thread")
    for part in options.parts or parts:
        parts[part](options)


if __name__ == "__main__":
    main()
