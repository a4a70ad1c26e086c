"""`diagnose` logs no ops in a step that repeats healthy ones, and still deals with a late write."""

import textwrap

import pytest
import torch
from helpers import batch, net, run_python

from fx_inplace_fix import diagnose
from fx_inplace_fix.backends.source.files import write_changes
from fx_inplace_fix.capture.recorded import log
from fx_inplace_fix.examine.diagnosis import diagnosis
from fx_inplace_fix.ir.site import call_model

SCRIPT = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x, is_late):
        y = self.fc(x).exp()
{forward}
        return y

torch.manual_seed(0)
model, x = Model(), torch.randn(3, 4)
for step in range(6):
    out = model(x, step == 5)
{loop}
    loss = out.sum()
    loss.backward()
"""
PATCHED = {
    "operator": ("if is_late:\n    y *= 2", ""),
    "method": ("if is_late:\n    y = y.add_(1)", ""),
    "operand": ("y = y + 1\nz = y.sin()\nif is_late:\n    y += z", ""),
    "in the loop": ("", "if step == 5:\n    out /= 2"),
}
NOT_PATCHED = {
    "an earlier view": ("row = y[0]\nif is_late:\n    y *= 2\ny = y + row", ""),
    "an earlier name": ("z = y\nif is_late:\n    y *= 2\ny = y + z", ""),
    "an attribute": ("self.y = y\nif is_late:\n    y *= 2", "out = out + model.y"),
    "through a view": ("if is_late:\n    y[0].mul_(2)", ""),
    "layer": ("if is_late:\n    y = self.act(y)", ""),
    "refused": ("a, b = y.chunk(2, 1)\nif is_late:\n    a += 1\ny = a * b", ""),
}


def script(folder, forward, loop):
    path = folder / "script.py"
    parts = {"forward": textwrap.indent(forward, " " * 8), "loop": textwrap.indent(loop, " " * 4)}
    path.write_text(SCRIPT.format(**parts))
    return path


def run(path):
    names = {"__name__": "script"}
    call_model(exec, compile(path.read_text(), path, "exec"), names)
    return names["loss"].detach(), names["model"].fc.weight.grad


def failing_report(path):
    with pytest.raises(RuntimeError), diagnose() as report:
        run(path)
    assert len(report.hazards) == 1 and report.traces[-1].trace.has_gaps
    return report


@pytest.mark.parametrize("parts", PATCHED.values(), ids=PATCHED)
def test_a_late_write_gets_its_patch(parts, tmp_path):
    path = script(tmp_path, *parts)
    with diagnosis(keep_going=True):
        expected = run(path)
    patch = failing_report(path).source_patch
    assert not patch.left
    write_changes(patch.changes)
    torch.testing.assert_close(run(path), expected)


@pytest.mark.parametrize("parts", NOT_PATCHED.values(), ids=NOT_PATCHED)
def test_a_late_write_gets_no_edit_that_needs_the_ops_before_it(parts, tmp_path):
    report = failing_report(script(tmp_path, *parts))
    assert not report.source_patch.changes and "run --fix" in report.patch()


def with_late_write(self, x):
    y = self.a(x).exp()
    row = y[0]
    if self.is_late:
        y *= 2
    return y + row


def test_a_block_for_each_step_logs_the_first_two_and_the_one_after_a_hazard(monkeypatch):
    model, logged, begin = net(with_late_write, is_late=False), [], log.RunLog._begin_layer
    monkeypatch.setattr(log.RunLog, "_begin_layer", lambda *a: logged.append(step) or begin(*a))
    patches, x = {}, batch()
    for step in range(7):
        model.is_late = step >= 5
        try:
            with diagnose() as report:
                model(x).sum().backward()
        except RuntimeError:
            patches[step] = report.patch()
    assert logged == [0, 1, 6]
    assert "clone" not in patches[5] and ".exp().clone()" in patches[6]


def test_a_later_model_keeps_its_own_reason_for_having_no_edit():
    healthy, x = net(with_late_write, is_late=False), batch()
    broken = net(lambda self, x: self.a.weight.mul_(2))
    with pytest.raises(RuntimeError), diagnose() as report:
        for model in (healthy, healthy, healthy, healthy, broken):
            model(x).sum().backward()
    assert "Not patched" in report.patch() and "no longer logged" not in report.patch()


@pytest.mark.slow
def test_only_a_thread_that_may_use_torch_costs_checksums():
    program = """if True:
        import io, threading, time
        from rich.console import Console
        from rich.progress import Progress
        from fx_inplace_fix.capture.recorded.checksums import other_threads_may_write

        with Progress(console=Console(file=io.StringIO())):
            time.sleep(0.5)  # Until its thread has left the code that starts any thread.
            assert threading.active_count() == 2 and not other_threads_may_write()
            timer = threading.Timer(100, print)
            timer.start()
            is_suspect = other_threads_may_write()
            timer.cancel()
        assert is_suspect
    """
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr
