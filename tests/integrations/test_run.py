"""`run`, on real scripts in real processes."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.slow

NET = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.layer(x).tanh()
        hidden += x
        return hidden


def silent_step():
    y = torch.ones(2, requires_grad=True).exp()
    y.data.mul_(2)
    y.sum().backward()


def train(steps=10**9):
    model = Net()
    for step in range(steps):
        model(torch.randn(2, 4)).sum().backward()
"""
COMMAND = "-m", "fx_inplace_fix", "run"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Writes `train.py` beside `net.py`, and runs the command on it."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "net.py").write_text(NET)

    def invoke(options, script):
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        line = options if "train" in options else f"{options} train.py"
        return run_python(*COMMAND, *line.split(), cwd=tmp_path)

    return invoke


def lines_written(result):
    return sorted(h["written_at"]["line"] for h in json.loads(result.stdout)["hazards"])


@pytest.mark.parametrize("script", ["train.py", "-m train"])
def test_the_script_runs_as_under_python(run, script, tmp_path):
    result = run(
        f"{script} --format -m",
        """
        import sys
        print(__name__, sys.argv, sys.path, "torch" in sys.modules)
        from fx_inplace_fix import make_autograd_safe
        import torch
        torch.ones(1, requires_grad=True).backward()
        sys.exit(7)
        """,
    )
    plain = run_python(*script.split(), "--format", "-m", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, plain.stdout)
    assert "No hazards found" not in result.stderr and "no backward" not in result.stderr


def test_a_healthy_script_is_cleared_and_its_loader_works(run):
    result = run(
        "",
        """
        import torch
        def collate(items):
            return torch.tensor([float(torch._C._len_torch_function_stack())])
        weight = torch.ones(1, requires_grad=True)
        for method in ("fork", "spawn") if __name__ == "__main__" else ():
            options = {"num_workers": 1, "multiprocessing_context": method}
            for modes in torch.utils.data.DataLoader([0], collate_fn=collate, **options):
                (weight * modes).sum().backward()
                print(modes.item())
        """,
    )
    assert (result.returncode, result.stdout) == (0, "0.0\n0.0\n")
    assert result.stderr.endswith("No hazards found.\n")


def test_a_script_without_a_backward_pass_is_not_cleared(run):
    result = run("--format json", "import atexit; atexit.register(print, 'bye')")
    assert result.returncode == 3 and not json.loads(result.stdout)["complete"]
    assert "no backward pass" in result.stderr


def test_a_child_that_fails_unnoticed_is_not_cleared(run):
    result = run(
        "",
        """
        import multiprocessing, torch
        torch.ones(1, requires_grad=True).backward()
        multiprocessing.get_context("fork").Process(target=lambda: 1 / 0).start()
        """,
    )
    assert result.returncode == 3 and "Process-1, which failed" in " ".join(result.stderr.split())


def test_a_thread_that_cannot_be_watched_is_not_cleared(run):
    result = run(
        "--steps 2",
        """
        import threading
        loaded = threading.Event()
        def work():
            loaded.wait()
            while True:
                net.silent_step()
        threading.Thread(target=work).start()
        import net
        loaded.set()
        """,
    )
    assert result.returncode == 3 and "import torch" in " ".join(result.stderr.split())


def test_sigterm_does_not_lose_the_patch(run):
    result = run("--fix", "import net, signal; net.train(1); signal.raise_signal(signal.SIGTERM)")
    assert result.returncode == 1 and "+        hidden = hidden + x\n" in result.stdout


def test_the_first_error_ends_the_script_without_our_frames(run):
    result = run("--format json", "import net; net.train(); net.silent_step()")
    assert result.returncode == 1 and lines_written(result) == [12]
    assert "Traceback" in result.stderr and "fx_inplace_fix/" not in result.stderr


def test_hazards_are_printed_as_they_appear_and_outlive_a_kill(run):
    result = run(
        "--keep-going",
        """
        import net, os
        print("first")
        net.train(3)
        print("second")
        net.silent_step()
        os.kill(os.getpid(), 9)
        """,
    )
    parts = ["first", "hidden += x", "second", "y.data.mul_(2)", "Found 2 hazards"]
    assert result.returncode == 1 and sorted(parts, key=result.stdout.index) == parts


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)],
    ids=["Ctrl-C to the group", "SIGTERM to the command"],
)
def test_a_signal_reaches_the_script_once_and_loses_nothing(number, send, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    script = f"""
        import net, signal, time
        received = []
        signal.signal({int(number)}, lambda *_: received.append(1))
        net.silent_step()
        print("ready", flush=True)
        while not received:
            time.sleep(0.01)
        time.sleep(1)
        print("signals:", len(received))
        """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    with subprocess.Popen(
        [sys.executable, *COMMAND, "train.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert "ready\n" in iter(command.stdout.readline, "")
        send(command.pid, number)
        rest = command.stdout.read()
    assert command.returncode == 1 and "signals: 1\n" in rest and "Found 1 hazard" in rest


@pytest.mark.parametrize(
    "start",
    [
        "work(0)",
        "thread = threading.Thread(target=work, args=(0,)); thread.start(); thread.join()",
        "mp.start_processes(work, nprocs=2, start_method='fork')",
        "mp.spawn(work, nprocs=2)",
    ],
    ids=["main", "thread", "fork", "spawn"],
)
def test_steps_stop_the_script_before_it_can_save(run, start, tmp_path):
    result = run(
        "--keep-going --steps 3 --format json",
        f"""
        import atexit, net, pathlib, threading, torch.multiprocessing as mp
        save = pathlib.Path("checkpoint").touch
        def work(rank):
            try:
                net.silent_step() if rank else None
                net.train()
            except BaseException:
                save()
            finally:
                save()
        if __name__ == "__main__":
            atexit.register(save)
            try:
                {start}
            finally:
                save()
        """,
    )
    assert lines_written(result) == ([12, 18] if "nprocs" in start else [12])
    assert "after 3 backward passes" in result.stderr
    assert not (tmp_path / "checkpoint").exists()


def test_compiled_code_is_watched(run):
    result = run(
        "--format json",
        """
        import net, torch
        model = torch.compile(net.Net(), backend="aot_eager")
        assert all(name.startswith("_orig_mod.") for name in model.state_dict())
        model(torch.randn(2, 4)).sum().backward()
        """,
    )
    assert lines_written(result) == [12]


def test_repair_trains_and_says_what_it_hides(run):
    result = run(
        "--repair",
        """
        import torch
        weight, state = torch.ones(2, requires_grad=True), torch.ones(2)
        for step in range(6):
            state = (state * weight).tanh()
            state.sum().backward(retain_graph=True)
            with torch.no_grad():
                weight -= 0.1 * weight.grad
        print("trained")
        """,
    )
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "weight -= 0.1" in result.stderr and "Repaired 1" in result.stderr
    assert "train.py:6 keeps growing" in result.stderr


UNSEEDED = """
    import net, numpy, random, time, torch
    torch.manual_seed(time.time_ns())
    model, noise = net.Net(), numpy.random.default_rng()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        scale = random.random() + numpy.random.rand() + noise.random() + hash("a") % 5 / 5
        score = model(torch.randn(2, 4) * (scale + random.Random().random())).sigmoid()
        score -= 0.5
        optimizer.zero_grad()
        score.square().mean().backward()
        optimizer.step()
    """


def test_fix_prints_a_patch_and_nothing_else(run, tmp_path):
    result = run("--fix", "print('hello'); import net; net.train()")
    assert result.returncode == 1 and result.stdout.startswith("--- a/net.py\n")
    assert "+        hidden = hidden + x\n" in result.stdout
    assert (tmp_path / "net.py").read_text() == NET


def test_write_mends_an_endless_script_that_has_no_fixed_seed(run, tmp_path):
    result = run("--fix --write", UNSEEDED)
    assert result.returncode == 0 and "runs twice" in result.stderr, result.stderr
    assert run_python(*COMMAND, "--steps", "2", "train.py", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("second_run", "message"),
    [("scale = 1.01", "the loss differs in backward pass 1"), ("1 / 0", "ZeroDivisionError")],
    ids=["differs", "fails"],
)
def test_write_changes_no_file_if_the_second_run_is_wrong(run, second_run, message, tmp_path):
    result = run(
        "--fix --write",
        f"""
        import net, os, torch
        scale = 1
        if os.path.exists("ran"):
            {second_run}
        open("ran", "w").close()
        (net.Net()(torch.randn(2, 4)).sum() * scale).backward()
        """,
    )
    assert result.returncode == 1 and message in result.stderr
    assert (tmp_path / "net.py").read_text() == NET


def test_an_unsafe_fix_is_shown_always_and_written_on_request(run, tmp_path):
    script = """
        import torch
        cell, state = torch.nn.GRUCell(4, 4), torch.zeros(2, 4)
        optimizer = torch.optim.SGD(cell.parameters(), 0.01)
        for step in range(100):
            state = cell(torch.randn(2, 4), state)
            optimizer.zero_grad()
            state.sum().backward(retain_graph=True)
            optimizer.step()
        """
    shown = run("--fix --write", script)
    assert shown.returncode == 1 and "detach()" in shown.stdout and "--unsafe-fixes" in shown.stderr
    assert "detach" not in (tmp_path / "train.py").read_text()
    assert run("--fix --write --unsafe-fixes", script).returncode == 0
    assert "detach" in (tmp_path / "train.py").read_text()


def test_a_script_that_no_repair_can_carry_on_is_still_mended(run, tmp_path):
    result = run(
        "--fix --write --unsafe-fixes",
        """
        import torch
        cell, state = torch.nn.GRUCell(4, 4), torch.zeros(2, 4)
        while True:
            state = cell(torch.randn(2, 4), state)
            state.sum().backward()
        """,
    )
    assert result.returncode == 0, result.stderr
    assert "state.detach()" in (tmp_path / "train.py").read_text()


def test_the_command_itself_does_not_load_torch():
    code = "import sys, fx_inplace_fix.integrations.cli.run; print('torch' in sys.modules)"
    assert run_python("-c", code).stdout == "False\n"


def test_fix_waits_for_an_optimizer_that_steps_seldom(run):
    result = run(
        "--fix",
        """
        import itertools, net, torch
        weight, model = torch.ones(1, requires_grad=True), net.Net()
        seldom = torch.optim.SGD(model.parameters(), 0.1)
        for step in itertools.count(1):
            weight.exp().backward()
            if step % 8 == 0:
                model(torch.randn(2, 4)).sum().backward()
                seldom.step()
        """,
    )
    assert "hidden = hidden + x" in result.stdout and "after 19 backward passes" in result.stderr


def test_write_mends_the_ranks_of_torchrun(run, tmp_path):
    local = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    result = run(
        f"--fix --write -m torch.distributed.run --nproc-per-node=2 {local} train.py",
        """
        import net, torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(net.Net())
        while True:
            score = model(torch.randn(2, 4) + torch.distributed.get_rank()).sigmoid()
            score -= 0.5
            score.sum().backward()
        """,
    )
    assert result.returncode == 0 and "Found 2 hazards" in result.stderr, result.stderr
    assert "score -= 0.5" not in (tmp_path / "train.py").read_text()
    assert "hidden += x" not in (tmp_path / "net.py").read_text()
