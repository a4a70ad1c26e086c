"""Measures the library against the same model fixed by hand, beside PyTorch's own tools.

steps     step time and peak memory of each tool
compiled  step time and compile time under torch.compile
memory    peak memory of healthy models, converted over plain
setup     seconds to convert and to analyze
cli       seconds for each command

The contenders of a workload take turns, round after round, and each time is the median of the
rounds' ratios. Peak memory is what the allocator hands out during one step, on top of the weights.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.overrides import TorchFunctionMode

from fx_inplace_fix import analyze, copy_on_write, diagnose, make_autograd_safe
from fx_inplace_fix.errors import InternalError
from fx_inplace_fix.examine.diagnosis import diagnosis

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
from models_zoo import workloads  # noqa: E402

# The profiler's log and the loader's progress bars would land between the rows of a table.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

CPU = torch.device("cpu")
# The first call of a converted model runs guarded, and the second is the first in its tier.
WARM_UP_STEPS = 2
FEWEST_ROUNDS = 5


def mean_square(model, batch):
    output = model(batch)
    return getattr(output, "logits", output).square().mean()


class Workload(NamedTuple):
    """What to train. `build(by_hand)` gives the broken model, or its twin."""

    build: Callable[..., nn.Module]
    batch: Callable[[], torch.Tensor]
    loss: Callable[[nn.Module, torch.Tensor], torch.Tensor] = mean_square
    downloads: bool = False


def normal(*shape):
    return partial(torch.randn, shape)


def tokens(vocabulary, *shape):
    return partial(torch.randint, vocabulary, shape)


WORKLOADS = {
    "ResNet-18": Workload(workloads.resnet, normal(4, 3, 96, 96)),
    "ResNet-50": Workload(partial(workloads.resnet, depth=50), normal(2, 3, 96, 96)),
    "decoder": Workload(workloads.Decoder, tokens(500, 96, 4)),
    "64 tiny layers": Workload(workloads.tiny_stack, normal(4, 16)),
    "small GPT-2": Workload(workloads.gpt2, tokens(1000, 4, 64)),
    "branching RNN": Workload(workloads.BranchingRNN, normal(50, 4, 16)),
    "row filler": Workload(partial(workloads.RowFiller, width=64, rows=128), normal(32, 64)),
    "distilgpt2 with LoRA": Workload(workloads.lora_gpt2, tokens(50257, 1, 32), downloads=True),
    "ViT-Ti/16": Workload(workloads.vit, normal(1, 3, 224, 224)),
    "Faster R-CNN detector": Workload(
        workloads.detector, normal(1, 3, 160, 160), workloads.detection_loss
    ),
    "sparse GCN": Workload(workloads.SparseGCN, normal(10_000, 64)),
    "actor-critic loop": Workload(workloads.ActorCritic, normal(16, 8), workloads.episode_loss),
}
COMPILED = "small GPT-2", "ResNet-18", "ViT-Ti/16"


def unchanged(model):
    return model


def guarded(model):
    """The converted model without its graphs, so that every call runs guarded."""
    fixed = make_autograd_safe(model)
    fixed._fx.specializations.clear()
    return fixed


def forward_in_block(model):
    model.forward = copy_on_write()(model.forward)
    return model


def functionalized(model):
    model.forward = torch.func.functionalize(model.forward)
    return model


class EmptyMode(TorchFunctionMode):
    """Does nothing. It is the least that any tool costs which sees a write that first runs late."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def under_empty_mode(model):
    def forward(*args, **kwargs):
        with EmptyMode():
            return plain(*args, **kwargs)

    plain, model.forward = model.forward, forward
    return model


class Contender(NamedTuple):
    """One way to train a workload."""

    convert: Callable[[nn.Module], nn.Module] = unchanged
    around_step: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    by_hand: bool = False
    is_peer: bool = False
    """A peer that cannot train a model has no figure. A failure of ours ends the benchmark."""


BY_HAND = "by hand"
CONTENDERS = {
    BY_HAND: Contender(by_hand=True),
    "make_autograd_safe": Contender(make_autograd_safe),
    "guard tier": Contender(guarded),
    "copy_on_write, forward": Contender(forward_in_block),
    "copy_on_write, step": Contender(around_step=copy_on_write),
    "allow_mutation": Contender(around_step=allow_mutation_on_saved_tensors, is_peer=True),
    "functionalize": Contender(functionalized, is_peer=True),
    "empty mode": Contender(under_empty_mode, by_hand=True),
    "diagnose": Contender(around_step=diagnose, by_hand=True),
    # This one logs every op, as `diagnose` does in a model's first two steps.
    "diagnose, logging": Contender(around_step=partial(diagnosis, keep_going=True), by_hand=True),
    "detect_anomaly": Contender(
        around_step=torch.autograd.detect_anomaly, by_hand=True, is_peer=True
    ),
}


class Training:
    """One contender's own copy of a workload. Calling it runs forward, backward and SGD."""

    def __init__(self, workload, contender, device=CPU):
        torch.manual_seed(0)
        self.workload, self.contender = workload, contender
        self.batch = workload.batch().to(device)
        model = workload.build(contender.by_hand).to(device)
        self.optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-6)
        start = time.perf_counter()
        self.model = contender.convert(model)
        self.seconds_to_convert = time.perf_counter() - start

    def __call__(self):
        with self.contender.around_step():
            loss = self.workload.loss(self.model, self.batch)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss


def seconds(work, repeats=1, device=CPU):
    """The mean time of `work`, including what it has queued on the device."""
    synchronize = torch.cpu.synchronize if device.type == "cpu" else torch.accelerator.synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def peak_bytes(work, device=CPU):
    """The most memory that `work` holds at once, beyond what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events = [e for e in events if e.device_type().name.lower() == device.type]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def race(trainings, budget, device):
    """The hand fix's step in seconds, and each contender's over it. Takes `budget` or longer."""
    deadline = time.perf_counter() + budget
    repeats = max(1, round(0.02 / seconds(trainings[BY_HAND], device=device)))
    rounds, order = [], list(trainings)
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append({name: seconds(trainings[name], repeats, device) for name in order})
        order.append(order.pop(0))
    ratios = {name: statistics.median(r[name] / r[BY_HAND] for r in rounds) for name in trainings}
    return statistics.median(r[BY_HAND] for r in rounds), ratios


class Comparison(NamedTuple):
    """The figures of one workload. `times` and `peaks` are ratios to the hand fix, by contender."""

    note: str
    times: dict[str, float]
    peaks: dict[str, float]


def compare(workload, tools, budget, device=CPU):
    trainings = {}
    for name in (BY_HAND, *tools):
        try:
            training = Training(workload, CONTENDERS[name], device)
            seconds(training, WARM_UP_STEPS, device)
            trainings[name] = training
        except Exception:
            if not CONTENDERS[name].is_peer:
                raise
    step, times = race(trainings, budget, device)
    peaks = {name: peak_bytes(training, device) for name, training in trainings.items()}
    note = f"{step * 1e3:.0f} ms"
    if converted := trainings.get("make_autograd_safe"):
        note = f"{'graph' if converted.model._fx.current() else 'guard'}, {note}"
    return Comparison(note, times, {name: peak / peaks[BY_HAND] for name, peak in peaks.items()})


def chosen(names, parts):
    """The names that contain one of `parts`, or all of them if there are no parts."""
    return [name for name in names if any(part.lower() in name.lower() for part in parts or [""])]


def print_table(title, columns, rows):
    """Prints Markdown. `rows` may be lazy, and each one shows as soon as it is measured."""
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}", flush=True)
    for label, figures in rows:
        values = (figures.get(column, "fails") for column in columns)
        cells = (f"{value:.2f}" if isinstance(value, float) else str(value) for value in values)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def steps(options):
    """Step time and peak memory of each tool, on each broken model."""
    tools, peaks = chosen(list(CONTENDERS)[1:], options.tools), []

    def times():
        for name in chosen(WORKLOADS, options.models):
            result = compare(WORKLOADS[name], tools, options.seconds, options.device)
            peaks.append((name, result.peaks))
            yield f"{name} ({result.note})", result.times

    print_table("Step time over the hand fix", tools, times())
    print_table("Peak memory over the hand fix", tools, peaks)


def compile_from_nothing(workload, contender, device):
    """A compiled training, the seconds to convert it and run its first step, and its graph count.

    The first step compiles forward and backward. It finds no cache, in memory or on disk.
    """
    from torch._dynamo.utils import counters
    from torch._inductor.utils import fresh_cache

    counters.clear()
    with torch.compiler.config.patch(force_disable_caches=True), fresh_cache():
        training = Training(workload, contender, device)
        took = training.seconds_to_convert + seconds(training, device=device)
        seconds(training, WARM_UP_STEPS, device)
    return training, took, counters["stats"]["unique_graphs"]


def compiled(options):
    """`torch.compile` of the converted model, over `torch.compile` of the hand fix."""
    compile_model, device = partial(torch.compile, backend=options.backend), options.device
    trace_only = partial(torch.compile, backend="aot_eager")
    by_hand = Contender(compile_model, by_hand=True)
    converted = Contender(lambda model: compile_model(make_autograd_safe(model)))
    # The first compilation of a process also pays for imports and for probing the C++ compiler.
    throwaway = Workload(partial(workloads.tiny_stack, blocks=1), normal(4, 16))
    compile_from_nothing(throwaway, by_hand, device)

    def row(name):
        # Likewise, whichever twin came first would pay for Dynamo's first look at its library.
        Training(WORKLOADS[name], Contender(trace_only, by_hand=True), device)()
        torch.compiler.reset()
        theirs, their_time, their_graphs = compile_from_nothing(WORKLOADS[name], by_hand, device)
        ours, our_time, our_graphs = compile_from_nothing(WORKLOADS[name], converted, device)
        step, times = race({BY_HAND: theirs, "converted": ours}, options.seconds, device)
        return f"{name} ({step * 1e3:.0f} ms, compiles in {their_time:.0f} s)", {
            "step time": times["converted"],
            "compile time": our_time / their_time,
            "graphs": our_graphs,
            "graphs by hand": their_graphs,
        }

    print_table(
        f"Compiled with {options.backend}, over the compiled hand fix",
        ["step time", "compile time", "graphs", "graphs by hand"],
        map(row, chosen(WORKLOADS, options.models) if options.models else COMPILED),
    )


def wide_stack(by_hand):
    return workloads.tiny_stack(by_hand, blocks=4, width=1024)


# Name: (a workload whose twin is healthy, how many steps it runs while it keeps their losses).
HEALTHY = {
    "distilgpt2 with LoRA": (WORKLOADS["distilgpt2 with LoRA"], 1),
    "sparse GCN": (WORKLOADS["sparse GCN"], 1),
    "stepwise LSTM": (Workload(lambda _: workloads.StepwiseLSTM(), normal(50, 8, 256)), 1),
    "loop that keeps its outputs": (Workload(wide_stack, normal(8, 1024)), 20),
}


def healthy_peaks(workload, count, convert, device=CPU):
    """The peaks of the first `count` steps, and of the next. Each loss is kept with its graph."""
    training, kept = Training(workload, Contender(convert, by_hand=True), device), []
    return [peak_bytes(lambda: kept.extend(training() for _ in range(count)), device) for _ in "12"]


def memory(options):
    """What conversion costs a model that needs no repair."""
    columns = ["first step", "later step", "guard tier"]

    def row(name):
        plain, converted, in_guard = (
            healthy_peaks(*HEALTHY[name], convert, options.device)
            for convert in (unchanged, make_autograd_safe, guarded)
        )
        ratios = converted[0] / plain[0], converted[1] / plain[1], in_guard[1] / plain[1]
        return f"{name} ({plain[1] / 1e6:.0f} MB)", dict(zip(columns, ratios))

    rows = map(row, chosen(HEALTHY, options.models))
    print_table("Peak memory of a healthy model, converted over plain", columns, rows)


def compile_forward(model, batch):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")(batch)


def setup(options):
    """Seconds to convert or analyze a model, beside `torch.export`."""
    ways = {
        "make_autograd_safe": lambda model, batch: make_autograd_safe(model),
        "with examples": make_autograd_safe,
        "analyze": analyze,
        "torch.export": lambda m, batch: torch.export.export(m, (batch,)).run_decompositions({}),
        "torch.compile": compile_forward,
    }
    rows = []
    for name in chosen(("64 tiny layers", "ResNet-50", "decoder", "small GPT-2"), options.models):
        workload = WORKLOADS[name]
        figures = {}
        for way, convert in ways.items():
            with contextlib.suppress(*([RuntimeError] if way.startswith("torch.") else [])):
                runs = (partial(convert, workload.build(), workload.batch()) for _ in range(2))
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
    """Seconds that each command takes, beside the imports that it cannot avoid."""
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


JOBS = {"steps": steps, "compiled": compiled, "memory": memory, "setup": setup, "cli": command_line}


def parse(arguments):
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("jobs", nargs="*", default=["steps"], help="default: steps")
    parser.add_argument("--models", nargs="+", help="workloads whose name contains one of these")
    parser.add_argument("--tools", nargs="+", help="contenders whose name contains one of these")
    parser.add_argument("--seconds", type=float, default=20, help="time to spend on each workload")
    parser.add_argument("--backend", default="inductor", help="for `compiled`")
    parser.add_argument("--device", type=torch.device, default=CPU, help="not for `setup` or `cli`")
    options = parser.parse_args(arguments)
    for job in options.jobs:
        if job not in JOBS:
            parser.error(f"there is no job {job!r}. Choose from: {', '.join(JOBS)}")
    for parts, names in ((options.models, WORKLOADS | HEALTHY), (options.tools, CONTENDERS)):
        for part in parts or ():
            if not chosen(names, [part]):
                parser.error(f"no name contains {part!r}. Choose from: {'; '.join(names)}")
    return options


def main(arguments=None):
    options = parse(arguments)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, {options.device}, one thread")
    with warnings.catch_warnings(action="ignore"):
        # After an internal error the model runs some other way, and its figure would mislead.
        warnings.simplefilter("error", InternalError)
        for job in options.jobs:
            JOBS[job](options)


if __name__ == "__main__":
    main()
