"""Checks the library on one device, and prints one table. Nothing is downloaded.

Gradients must equal those of plain PyTorch on a twin that was fixed by hand. Where there is no
such twin, the oracle is a run that clones each saved tensor, or else finite differences.
A row that needs CUDA is skipped on any other device. Exits with 1 if a row fails.
"""

import argparse
import contextlib
import importlib
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import benchmark
import torch
import torch.nn.functional as F
from torch import nn

from fx_inplace_fix import Cause, InplaceError, diagnose, make_autograd_safe
from fx_inplace_fix.errors import InternalError

sys.path[:0] = [str(benchmark.ROOT), str(benchmark.ROOT / "tests")]
from models_zoo import patterns, workloads  # noqa: E402

REPAIRS = {
    "make_autograd_safe": make_autograd_safe,
    "guard tier": benchmark.guarded,
    "copy_on_write": benchmark.forward_in_block,
}
OPTIONAL_PACKAGES = "hypothesis", "numpy", "torchvision", "transformers"
# On CUDA only out-of-place dropout is fused, so the twins of these would draw other masks.
DROP_IN_PLACE = patterns.DropoutAfterRelu, workloads.SparseGCN
# These neither draw random numbers nor read a value on the host, so a CUDA graph can hold them.
STATIC_PATTERNS = (
    patterns.ResidualAfterRelu,
    patterns.NormalisedInPlace,
    patterns.SliceOfSigmoid,
    patterns.RecurrentState,
    patterns.ScaledChunk,
)


@contextlib.contextmanager
def naming(case):
    """Adds the name of the case to a failure."""
    try:
        yield
    except Exception as error:
        error.add_note(f"In: {case}")
        raise


def assert_same(actual, expected, tolerance=1e-3):
    """Compares two lists of tensors. A gradient that is zero in theory may hold rounding noise."""
    sizes = [tensor.abs().max().item() for tensor in expected]
    for ours, theirs, size in zip(actual, expected, sizes, strict=True):
        margin = tolerance * (size + max(sizes) / 100)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=margin)


def gradients_of(tensors):
    return [torch.zeros_like(t) if t.grad is None else t.grad.clone() for t in tensors]


def weighted_sum(tensor):
    """A loss that tells the elements apart, which a plain sum does not."""
    weights = torch.linspace(-1, 2, tensor.numel(), device=tensor.device)
    return (tensor * weights.view(tensor.shape)).sum()


def built(build, by_hand, device):
    torch.manual_seed(0)
    return build(by_hand).to(device)


def two_calls(model, device):
    """A loss over two calls, so that the second can overwrite what the first has saved."""
    batches = [[x.to(device) for x in model.inputs(size)] for size in (3, 5)]
    return sum(weighted_sum(model(*batch)) for batch in batches)


def two_steps(model, loss_of, device):
    """The gradients of two steps. A converted model's first call is guarded in either tier."""
    torch.manual_seed(1)
    found = []
    for _ in range(2):
        model.zero_grad()
        loss_of(model, device).backward()
        found += gradients_of(model.parameters())
    return found


def cloning_saves():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy)


def true_gradients(build, loss_of, device):
    if build not in DROP_IN_PLACE:
        return two_steps(built(build, True, device), loss_of, device)
    with cloning_saves():
        return two_steps(built(build, False, device), loss_of, device)


def against_twin(build, device, loss_of=two_calls, tolerance=1e-3, repairs=REPAIRS):
    expected = true_gradients(build, loss_of, device)
    for name, repair in repairs.items():
        with naming(name):
            fixed = repair(built(build, False, device))
            assert_same(two_steps(fixed, loss_of, device), expected, tolerance)


def each_against_twin(models, device, **options):
    for model in models:
        with naming(model.__name__):
            against_twin(model, device, **options)
    return f"{len(models)} models"


def zoo(device):
    def with_examples(model):
        return make_autograd_safe(model, tuple(x.to(device) for x in model.inputs()))

    repairs = REPAIRS | {"with examples": with_examples}
    return each_against_twin(patterns.PATTERNS, device, repairs=repairs)


def hazards_of(work):
    """What `diagnose` finds in `work`. Only a hazard excuses an error."""
    try:
        with diagnose() as report:
            work()
    except RuntimeError:
        if not report.hazards:
            raise
    return report.hazards


def zoo_diagnosed(device):
    for pattern in patterns.PATTERNS:
        with naming(pattern.__name__):
            broken, twin = (
                hazards_of(partial(two_steps, built(pattern, by_hand, device), two_calls, device))
                for by_hand in (False, True)
            )
            assert len(broken) == 1 and not twin, f"found {broken}, and in the twin {twin}"
            place = broken[0].written_at
            line = Path(place.file).read_text().splitlines()[place.line - 1]
            assert "written" in line.partition("#")[2], f"blamed {place}"
    return f"{len(patterns.PATTERNS)} models and their twins"


def founding_reports(device):
    causes = {
        "xnor": Cause.INPLACE_OP,
        "inception": Cause.LOSS,
        "srgan": Cause.OPTIMIZER_STEP,
        "feature_volume": Cause.CARRIED_GRAPH,
    }
    for name, cause in causes.items():
        train = importlib.import_module(f"models_zoo.founding.{name}").train
        with naming(name), device:
            found = [hazard.cause for hazard in hazards_of(train)]
            assert found == [cause], f"found {found}"
            assert not hazards_of(partial(train, by_hand=True)), "the twin has a hazard"
    return f"{len(causes)} training loops and their twins"


def autocast(device):
    def loss_of(model, device):
        with torch.autocast(device.type):
            return two_calls(model, device)

    # The tolerance is wide, because `a + b` in a twin may have another dtype than `a += b`.
    return each_against_twin(patterns.PATTERNS, device, loss_of=loss_of, tolerance=0.05)


class ScaledResult(nn.Module):
    """Overwrites a result that some devices' kernels save, and others do not."""

    def __init__(self, by_hand=False):
        super().__init__()
        self.by_hand, self.layer = by_hand, self.make_layer()

    def inputs(self, batch=3):
        return (torch.randn(4, batch, 16),)

    def result(self, x):
        return self.layer(x)[0]

    def forward(self, x):
        out = self.result(x)
        if self.by_hand:
            return out * 2
        out *= 2
        return out


class ScaledRNN(ScaledResult):
    make_layer = staticmethod(partial(nn.RNN, 16, 16))


class ScaledGRU(ScaledResult):
    make_layer = staticmethod(partial(nn.GRU, 16, 16))


class ScaledLSTM(ScaledResult):
    """With dropout, cuDNN also advances a state that it has saved."""

    make_layer = staticmethod(partial(nn.LSTM, 16, 16, num_layers=2, dropout=0.3))


class ScaledCellState(ScaledResult):
    make_layer = staticmethod(partial(nn.LSTMCell, 16, 16))

    def result(self, x):
        return self.layer(x[1], self.layer(x[0]))[1]


class ScaledAttention(ScaledResult):
    make_layer = staticmethod(partial(nn.Linear, 16, 16))

    def result(self, x):
        heads = self.layer(x).unsqueeze(0)
        return F.scaled_dot_product_attention(heads, heads, heads)


def kernels_that_save(device):
    def converted_on_the_cpu(model):
        return make_autograd_safe(model.cpu(), model.inputs()).to(device)

    repairs = REPAIRS | {"converted on the CPU": converted_on_the_cpu}
    return each_against_twin(ScaledResult.__subclasses__(), device, repairs=repairs)


def cudnn_rnns(device):
    """The CPU does not save the output of an RNN or a GRU, so a hazard shows that cuDNN ran."""
    models = ScaledRNN, ScaledGRU, ScaledLSTM
    for model in models:
        with naming(model.__name__):
            work = partial(two_steps, built(model, False, device), two_calls, device)
            assert hazards_of(work), "no hazard was found. Is cuDNN switched off?"
    return each_against_twin(models, device)


def side_streams(device):
    """The stream is kept busy, so a copy on any other stream would read its source too early."""
    module = torch.get_device_module(device)
    stream, ballast = module.Stream(), torch.eye(2048, device=device)

    def loss_of(model, device):
        (x,) = (x.to(device) for x in model.inputs())
        stream.wait_stream(module.current_stream())
        with module.stream(stream):
            torch.linalg.matrix_power(ballast, 255)
            loss = weighted_sum(model(x))
        module.current_stream().wait_stream(stream)
        return loss

    return each_against_twin(STATIC_PATTERNS, device, loss_of=loss_of)


def graph_capture(device):
    """A captured forward and backward, replayed on a batch that the capture never saw."""

    def replayed(model, batch):
        static, graph, stream = torch.randn_like(batch), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                weighted_sum(model(static)).backward()
        torch.cuda.current_stream().wait_stream(stream)
        model.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            weighted_sum(model(static)).backward()
        static.copy_(batch)
        graph.replay()
        return gradients_of(model.parameters())

    for pattern in STATIC_PATTERNS:
        twin = built(pattern, True, device)
        batch = twin.inputs()[0].to(device)
        weighted_sum(twin(batch)).backward()
        for name, repair in REPAIRS.items():
            with naming(f"{pattern.__name__}, {name}"):
                actual = replayed(repair(built(pattern, False, device)), batch)
                assert_same(actual, gradients_of(twin.parameters()))
    return f"{len(STATIC_PATTERNS)} models"


def no_host_sync(device):
    for name, repair in REPAIRS.items():
        for by_hand in (True, False):
            contender = benchmark.Contender(repair, by_hand=by_hand)
            step = benchmark.Training(benchmark.WORKLOADS["ResNet-18"], contender, device)
            benchmark.seconds(step, benchmark.WARM_UP_STEPS, device)
            try:
                torch.cuda.set_sync_debug_mode("error")
                with naming(name):
                    step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    return "ResNet-18, healthy and broken"


class Program:
    """A generated program, whose model and tensors are made on the device."""

    FACTORY = re.compile(r"(torch\.(?:zeros|ones|rand|eye)\([^()]*)\)")
    # Finite differences see through these, and autograd by design does not.
    STOPS_GRADIENT = "detach", "no_grad", ".data", ".float()"

    def __init__(self, source, path, device):
        path.write_text(self.FACTORY.sub(rf'\1, device="{device}")', source))
        self.path, self.device, self.forward = path, device, source.rpartition("def forward")[2]

    def load(self, is_oracle=False):
        from programs import load

        torch.manual_seed(0)
        model = load(self.path).to(self.device)
        model.is_oracle = is_oracle
        inputs = torch.randn(2, 4, 4, dtype=torch.float64).to(self.device)
        return model, [x.clone().requires_grad_() for x in inputs]

    def loss(self, model, inputs):
        """Covers the outputs, the written arguments and what hooks kept, of two calls."""
        torch.manual_seed(1)
        seen = [tensor for x in map(torch.clone, inputs) for tensor in (*model(x), x)]
        return sum(weighted_sum(t) * (1 + n / 8) for n, t in enumerate(seen + model.kept))

    def outcome(self, repair=benchmark.unchanged, is_oracle=False):
        model, inputs = self.load(is_oracle)
        loss = self.loss(repair(model), inputs)
        loss.backward()
        return loss.detach(), gradients_of([*inputs, *model.parameters()])

    @torch.no_grad()
    def loss_moved(self, directions=(), distance=0.0):
        model, inputs = self.load()
        for tensor, direction in zip([*inputs, *model.parameters()], directions):
            tensor += distance * direction
        return self.loss(model, inputs)

    def oracle(self):
        """A function that checks gradients, or None if nothing says what they should be."""
        with contextlib.suppress(RuntimeError):  # PyTorch refuses some writes even so.
            with cloning_saves():
                _, expected = self.outcome(is_oracle=True)
            return partial(torch.testing.assert_close, expected=expected, rtol=1e-5, atol=1e-5)
        # A refused write is repaired so that it spares what a hook was shown, unlike `no_grad`.
        if any(word in self.forward for word in (*self.STOPS_GRADIENT, "self.watched")):
            return None
        model, inputs = self.load()
        directions = [torch.randn_like(leaf) for leaf in (*inputs, *model.parameters())]
        slope, again = (
            (self.loss_moved(directions, step) - self.loss_moved(directions, -step)) / (2 * step)
            for step in (1e-6, 3e-6)
        )
        if not torch.isclose(slope, again, 1e-5, 1e-6):  # A kink, such as a tie in `sort`.
            return None
        return lambda found: torch.testing.assert_close(
            sum((g * d).sum() for g, d in zip(found, directions)), slope, rtol=1e-4, atol=1e-4
        )

    def check(self):
        """Raises if a repair is wrong. Returns what became of the program."""
        if self.device.type != "cpu" and re.search(r"numpy|self\.table", self.forward):
            return "need the CPU"
        try:
            expected = self.loss_moved()
        except RuntimeError as error:
            if "memory location" not in str(error):  # Such as a write to an expanded tensor.
                raise
            return "are invalid"
        check_gradients = self.oracle() if expected.abs() < 1e5 else None
        if check_gradients is None:
            return "have no oracle"
        for name, repair in REPAIRS.items():
            with naming(name):
                try:
                    loss, found = self.outcome(repair)
                except InplaceError as error:
                    # A passed-through output that is used after a write to its base is ambiguous.
                    if "Pass.apply" in self.forward and "is open" in str(error):
                        return "are refused as ambiguous"
                    raise
                torch.testing.assert_close(loss, expected, rtol=1e-6, atol=1e-6)
                check_gradients(found)
        return "are right"


def generated_programs(device, count):
    from hypothesis import HealthCheck, Phase, given, seed, settings
    from programs import programs

    sources, counts = [], Counter()
    options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}

    @seed(0)
    @settings(max_examples=count, phases=[Phase.generate], **options)
    @given(programs())
    def collect(source):
        sources.append(source)

    collect()
    with tempfile.TemporaryDirectory() as folder:
        for number, source in enumerate(sources):
            program = Program(source, Path(folder, f"program_{number}.py"), device)
            with naming(f"def forward{program.forward}"):
                counts[program.check()] += 1
    assert counts["are right"] > len(sources) / 3, f"too few were checked: {counts}"
    return ", ".join(f"{number} {fate}" for fate, number in counts.most_common())


def benchmark_row(workload, device):
    """The gradients decide the result. The figures are only shown, since load moves them."""
    against_twin(workload.build, device, lambda m, _: workload.loss(m, workload.batch().to(device)))
    budget = 0 if device.type == "cpu" else 5
    result = benchmark.compare(workload, ["make_autograd_safe", "diagnose"], budget, device)
    time, peak = result.times["make_autograd_safe"], result.peaks["make_autograd_safe"]
    diagnosed = result.times["diagnose"]
    return f"{result.note}; time {time:.2f}, memory {peak:.2f}, diagnose {diagnosed:.2f}"


class Check(NamedTuple):
    """A row of the table. `run(device)` raises if it fails, and else says what it has covered."""

    run: Callable[[torch.device], str]
    needs_cuda: bool = False


def all_checks(programs):
    return {
        "zoo, repaired": Check(zoo),
        "zoo, diagnosed": Check(zoo_diagnosed),
        "founding reports": Check(founding_reports),
        "generated programs": Check(partial(generated_programs, count=programs)),
        "autocast": Check(autocast),
        "recurrent and attention kernels": Check(kernels_that_save),
        "cuDNN RNNs": Check(cudnn_rnns, needs_cuda=True),
        "side streams": Check(side_streams, needs_cuda=True),
        "no host sync": Check(no_host_sync, needs_cuda=True),
        **{
            f"benchmark: {name}": Check(partial(benchmark_row, workload))
            for name, workload in benchmark.WORKLOADS.items()
            if not workload.downloads
        },
        # A failed capture can leave the device unusable, so it comes last.
        "graph capture": Check(graph_capture, needs_cuda=True),
    }


def result_of(check, device):
    """The result and its details. A failure's traceback goes to stderr."""
    if check.needs_cuda and device.type != "cuda":
        return "skipped", "needs CUDA"
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", InternalError)
            return "pass", check.run(device)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_PACKAGES:
            return "skipped", f"needs {error.name}"
        traceback.print_exc()
        headline = str(error).strip().partition("\n")[0][:100].replace("|", r"\|")
        return "FAIL", f"{type(error).__name__}: {headline}"


def print_results(checks, device):
    """Runs the checks, and prints the table once they have ended. Returns the exit status."""
    rows, counts = [], Counter()
    for name, check in checks.items():
        print(f"Checking {name}", file=sys.stderr, flush=True)
        start = time.perf_counter()
        result, details = result_of(check, device)
        rows.append(f"| {name} | {result} | {time.perf_counter() - start:.0f} | {details} |")
        counts[result] += 1
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"torch {torch.__version__} on {where}. Benchmark figures are ratios to the hand fix.\n")
    print("| Check | Result | Seconds | Details |", "|---|---|---:|---|", *rows, sep="\n")
    print(f"\n{counts['pass']} passed, {counts['FAIL']} failed, {counts['skipped']} skipped")
    return int(counts["FAIL"] > 0)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="default: cuda")
    parser.add_argument("--only", nargs="+", help="rows whose name contains one of these")
    parser.add_argument("--programs", type=int, default=150, help="how many to generate")
    options = parser.parse_args(arguments)
    device, checks = options.device, all_checks(options.programs)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. Pass `--device cpu` for the rows that need none")
    for part in options.only or ():
        if not benchmark.chosen(checks, [part]):
            parser.error(f"no row's name contains {part!r}. Choose from: {'; '.join(checks)}")
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    torch.set_num_threads(1)
    # A model and its twin must get the same kernels, or their rounding errors would differ.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        names = benchmark.chosen(checks, options.only)
        return print_results({name: checks[name] for name in names}, device)


if __name__ == "__main__":
    sys.exit(main())
