"""The benchmark and the device check. No test here looks at a time."""

import importlib
from functools import partial

import pytest
import torch
from helpers import ROOT, VERSION_ERROR

from fx_inplace_fix.errors import report_internal_error
from models_zoo import patterns, workloads

CPU = torch.device("cpu")


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("benchmark")


@pytest.fixture
def check_gpu(benchmark):
    return importlib.import_module("check_gpu")


def rows_of(output):
    """The cells of each printed row, by its label."""
    rows = (line[1:-1].split("|") for line in output.splitlines() if line.startswith("| "))
    return {label.strip(): [cell.strip() for cell in cells] for label, *cells in rows}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["row filler", "ViT", "detector", "GCN", "actor-critic"])
def test_a_workload_breaks_plain_pytorch_and_its_twin_does_not(benchmark, name):
    workload = benchmark.WORKLOADS[benchmark.chosen(benchmark.WORKLOADS, [name])[0]]
    assert benchmark.Training(workload, benchmark.Contender(by_hand=True))().isfinite()
    with pytest.raises(RuntimeError, match=VERSION_ERROR):
        benchmark.Training(workload, benchmark.Contender())()


@pytest.mark.slow
def test_the_lora_workload_is_broken_and_converts_to_its_twin(benchmark, check_gpu, tmp_path):
    pytest.importorskip("peft")
    workloads.gpt2(layers=1, width=16).save_pretrained(tmp_path)
    build = partial(workloads.lora_gpt2, name=tmp_path)
    workload = benchmark.Workload(build, benchmark.tokens(1000, 1, 4))
    with pytest.raises(RuntimeError, match=VERSION_ERROR):
        benchmark.Training(workload, benchmark.Contender())()
    check_gpu.against_twin(build, CPU, lambda model, _: workload.loss(model, workload.batch()))


@pytest.fixture
def tiny(benchmark, monkeypatch):
    """One small workload, in place of the real ones."""
    workload = benchmark.Workload(
        partial(workloads.RowFiller, width=4, rows=3), torch.rand(4).clone
    )
    monkeypatch.setattr(benchmark, "WORKLOADS", {"tiny": workload})
    monkeypatch.setattr(benchmark, "FEWEST_ROUNDS", 1)
    return workload


def test_a_peer_that_cannot_train_has_no_figure(benchmark, tiny, capsys):
    benchmark.main(["--seconds", "0", "--tools", "make_autograd_safe", "functionalize"])
    rows = rows_of(capsys.readouterr().out)
    assert rows[""] == ["make_autograd_safe", "functionalize"]
    assert float(rows["tiny"][0]) > 0 and rows["tiny"][1] == "fails"


def test_a_failure_of_ours_ends_the_benchmark(benchmark, tiny, monkeypatch):
    monkeypatch.setitem(benchmark.CONTENDERS, "make_autograd_safe", benchmark.Contender())
    with pytest.raises(RuntimeError, match=VERSION_ERROR):
        benchmark.compare(tiny, ["make_autograd_safe"], 0)


@pytest.mark.slow
def test_the_compiled_job_counts_graphs(benchmark, monkeypatch, capsys):
    workload = benchmark.Workload(partial(workloads.tiny_stack, blocks=2), benchmark.normal(4, 16))
    monkeypatch.setattr(benchmark, "WORKLOADS", {"tiny": workload})
    benchmark.main(["compiled", "--backend", "aot_eager", "--models", "tiny", "--seconds", "0"])
    _, row = rows_of(capsys.readouterr().out).values()
    assert row[2:] == ["1", "1"]


def test_peak_memory_counts_what_is_held_at_once(benchmark):
    def one_after_another():
        for _ in range(3):
            torch.empty(1000)

    assert benchmark.peak_bytes(one_after_another) == 4000
    assert benchmark.peak_bytes(lambda: [torch.empty(1000) for _ in range(3)]) == 12000


@pytest.mark.parametrize(
    "arguments",
    ["step", "--models resnet nothing", "--tools nothing"],
    ids=["job", "model", "tool"],
)
def test_an_unknown_name_gets_the_choices(benchmark, arguments, capsys):
    with pytest.raises(SystemExit):
        benchmark.main(arguments.split())
    assert "Choose from" in capsys.readouterr().err


def test_rows_that_need_cuda_are_skipped_on_the_cpu(check_gpu, capsys):
    names = ["cuDNN RNNs", "side streams", "no host sync", "graph capture"]
    assert check_gpu.main(["--device", "cpu", "--only", *names]) == 0
    output = capsys.readouterr().out
    assert [rows_of(output)[name][0] for name in names] == ["skipped"] * 4
    assert "0 passed, 0 failed, 4 skipped" in output


def test_a_missing_gpu_is_an_error(check_gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        check_gpu.main([])
    assert "--device cpu" in capsys.readouterr().err


def test_a_silently_wrong_gradient_or_an_internal_error_fails_the_check(check_gpu, capsys):
    silent = partial(check_gpu.each_against_twin, [patterns.ClampedThroughData])
    rows = {
        "repaired": silent,
        "not repaired": partial(silent, repairs={"none": lambda model: model}),
        "internal": lambda _: report_internal_error("a test", KeyError()),
    }
    assert check_gpu.print_results({n: check_gpu.Check(run) for n, run in rows.items()}, CPU) == 1
    printed = rows_of(capsys.readouterr().out)
    assert [printed[name][0] for name in rows] == ["pass", "FAIL", "FAIL"]


@pytest.mark.parametrize(
    "body",
    ["v0 = v0.tanh(); v0.data.mul_(2)", "p, q = v0.chunk(2); q *= p.sin()"],
    ids=["cloned saves", "finite differences"],
)
def test_the_oracles_of_generated_programs_reject_a_wrong_gradient(check_gpu, tmp_path, body):
    from programs import TEMPLATE

    source = TEMPLATE.format(parts="", body=f"        {body}", outputs="v0 * torch.ones(4),")
    program = check_gpu.Program(source, tmp_path / "program.py", CPU)
    assert program.check() == "are right"
    _, gradients = program.outcome(check_gpu.make_autograd_safe)
    with pytest.raises(AssertionError):
        program.oracle()([gradient * 1.01 for gradient in gradients])
