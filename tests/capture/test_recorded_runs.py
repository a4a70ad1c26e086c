"""A real run gives the same trace as the symbolic tracer, and patches from what really ran."""

import gc
import textwrap
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Residual, batch, net
from torch import nn

from fx_inplace_fix import analyze, diagnose
from fx_inplace_fix.backends.runtime.handlers import new_scope
from fx_inplace_fix.backends.runtime.policy import Policy
from fx_inplace_fix.backends.source.files import write_changes
from fx_inplace_fix.capture.recorded import results, writes
from fx_inplace_fix.capture.recorded.builder import build_trace
from fx_inplace_fix.capture.recorded.monitor import Monitor
from fx_inplace_fix.capture.symbolic.signature import Call
from fx_inplace_fix.errors import InternalError
from fx_inplace_fix.examine.diagnosis import diagnosis
from fx_inplace_fix.ir.site import call_model
from fx_inplace_fix.pipeline import trace_and_plan


def record(work):
    monitor = Monitor(keep_going=True)
    with new_scope(Policy(monitors=(monitor,))).block():
        work()
    return monitor.run


def facts_of(trace):
    """Each op's effects, with the tensors numbered as they appear."""
    numbers = {}

    def numbered(values):
        return [numbers.setdefault(value.identity, len(numbers)) for value in values]

    return [
        (
            (op.name, op.site.module, op.place, op.is_method, op.has_twin, op.hooked),
            numbered(value for value in op.operands if value not in op.fixed),
            [(v.alias, v.position, v.requires_grad, v.dtype) for v in op.results],
            numbered(op.results),
            sorted(numbered(value for value in op.saves if value not in op.fixed)),
            numbered(value for value in op.writes if value not in op.fixed),
            (len(op.statistics), op.passage is not None),
        )
        for op in trace.ops
        if op.callee is not None
    ]


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def through_views(self, x):
    y = self.a(x).exp()
    first, second = y.t().chunk(2)
    first *= 2
    y.detach()[0] = 1
    y.data.add_(1)
    return y


def with_other_dtype(self, x):
    y = self.a(x).exp()
    y += x.double()
    return y


FORWARDS = {
    "residual": Residual.forward,
    "views": through_views,
    "dtype": with_other_dtype,
    "sequential": lambda self, x: self.layers(self.a(x)),
    "subclass": lambda self, x: self.unit(self.a(x)),
    "function": lambda self, x: Double.apply(self.a(x)).add_(1),
    "tuple": lambda self, x: self.a(x).sort(1)[0].mul_(2),
    "flag": lambda self, x: F.relu(self.a(x).tanh(), inplace=True),
    "hooked": lambda self, x: self.hooked(self.a(x)).mul_(2),
}


@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_both_kinds_of_trace_agree(forward):
    layers = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.ReLU(inplace=True))
    unit = type("Unit", (nn.Sequential,), {})(nn.Tanh(), nn.ReLU(inplace=True))
    model, x = net(forward, layers=layers, unit=unit, hooked=nn.Linear(4, 4)), batch()
    model.hooked.register_full_backward_hook(lambda *_: None)
    symbolic = trace_and_plan(model, Call((x,), {}), nn.Module(), shape_specialized=True).trace
    (steps,) = record(lambda: model(x)).steps.stretches()
    assert facts_of(build_trace(steps)) == facts_of(symbolic)


HEAD = """\
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
fc, x = nn.Linear(4, 4), torch.randn(3, 4)
"""
SCRIPTS = {
    "loss": """
        loss = fc(x).sum().exp()
        loss += fc.weight.square().sum()
        loss.backward()
    """,
    "two calls": """
        class Tracker(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.ones(4))

            def forward(self, y):
                self.mean.mul_(0.5)
                return y * self.mean

        tracker = Tracker()
        loss = tracker(fc(x)).sum() + tracker(fc(x)).sum()
        loss.backward()
    """,
    "dropped model": """
        def main():
            model = nn.Sequential(fc, nn.Tanh(), nn.ReLU(inplace=True))
            loss = model(x).sum()
            loss.backward()
            return loss

        loss = main()
    """,
    "name on the stack": """
        def halve(y):
            y /= 2
            return y

        def main():
            y = fc(x).exp()
            return (y + halve(y)).sum()

        loss = main()
        loss.backward()
    """,
    "late step": """
        for step in range(40):
            y = fc(x).exp()
            if step == 30:
                y *= 2
            loss = y.sum()
            loss.backward()
    """,
    "backward in between": """
        y = fc(x).exp()
        fc.bias.sum().backward()
        y *= 2
        loss = y.sum()
        loss.backward()
    """,
    "second order": """
        fast = [fc.weight.clone()]
        for _ in range(2):
            inner = (fc(x) @ fast[0]).square().sum()
            slopes = torch.autograd.grad(inner, fast, create_graph=True)
            for weight, slope in zip(fast, slopes):
                weight -= 0.01 * slope
        loss = (x @ fast[0]).sum()
        loss.backward()
    """,
    "checkpoint": """
        def block(y):
            y = y.exp()
            y += 1
            return y.sin()

        loss = checkpoint(block, fc(x), use_reentrant=False).sum()
        loss.backward()
    """,
}


def run(path):
    names = {"__name__": "script"}
    call_model(exec, compile(path.read_text(), path, "exec"), names)  # This file is no caller.
    return names["loss"].detach(), names["fc"].weight.grad


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_patched_script_trains_as_the_repaired_one_did(script, tmp_path):
    path = tmp_path / "script.py"
    path.write_text(HEAD + textwrap.dedent(script))
    with diagnosis(keep_going=True) as report:
        expected = run(path)
    gc.collect()
    assert report.hazards and not report.source_patch.left
    write_changes(report.source_patch.changes)
    torch.testing.assert_close(run(path), expected)


KEPT_BY_HOOK = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.kept = nn.Tanh(), []

        def forward(self, y):
            y = self.act(y)
            y *= 2
            return y

    net = Net()
    net.act.register_forward_hook(lambda *seen: net.kept.append(seen[2]))
    loss = net(fc(x)).sum() + net.kept[0].square().sum()
    loss.backward()
"""


def test_no_edit_hides_a_write_from_the_hook_that_keeps_the_tensor(tmp_path):
    path = tmp_path / "script.py"
    path.write_text(HEAD + textwrap.dedent(KEPT_BY_HOOK))
    with diagnosis(keep_going=True) as report:
        run(path)
    assert report.source_patch.left and not report.source_patch.changes


REFUSED = """
    first, second = fc(x).split([2, 2], 1)
    first += 1
    loss = (first * second).sum()
    loss.backward()
"""


@pytest.mark.parametrize("script", [SCRIPTS["loss"], REFUSED], ids=["in backward", "in forward"])
def test_a_run_that_fails_gets_its_patch(script, tmp_path):
    path = tmp_path / "script.py"
    path.write_text(HEAD + textwrap.dedent(script))
    with pytest.raises(RuntimeError), diagnose() as report:
        run(path)
    assert "script.py" in report.patch() and not report.source_patch.left


def test_a_write_that_no_backward_pass_meets_is_left_alone():
    model = Residual()
    with diagnosis(keep_going=True) as report:
        unused = model.a(batch()).exp()
        unused += 1
        loss = model(batch()).sum().exp()
        loss.backward()
        loss /= 2
    (planned,) = report.traces
    assert [conflict.writer.place.function for conflict in planned.findings.conflicts] == [
        "forward"
    ]


def test_a_long_run_keeps_one_step_and_searches_once(monkeypatch):
    model, searches, search = Residual(), [], writes.holders_in
    monkeypatch.setattr(writes, "holders_in", lambda *args: searches.append(1) or search(*args))
    run_log = record(lambda: [model(batch()).sum().backward() for _ in range(50)])
    assert [len(steps) for steps in run_log.steps.stretches()] == [1] and len(searches) == 1


def test_the_log_keeps_no_tensor_or_module_alive():
    model, x = Residual(), batch()
    parts = model, model.a, model.a.weight.untyped_storage(), x.untyped_storage()
    references = [weakref.ref(part) for part in parts]
    run_log = record(lambda model=model, x=x: model(x).sum().backward())
    del model, x, parts
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert type(build_trace(run_log.steps.stretches()[0]).models[0].a) is nn.Linear


def test_a_logged_parameter_can_be_swapped():
    layer, other = nn.Linear(4, 4), nn.Parameter(torch.ones(4, 4))
    with diagnose():
        with torch.no_grad():
            layer(batch())
        torch.utils.swap_tensors(layer.weight, other)
    assert layer.weight.sum() == 16


def test_a_fault_in_logging_is_ours_and_the_run_goes_on(monkeypatch):
    monkeypatch.delattr(results, "Result")
    with pytest.warns(InternalError), diagnose() as report:
        total = torch.ones(2).sum()
    assert total == 2 and not report.complete


def test_a_patch_never_runs_the_model_again():
    calls = []
    model = net(lambda self, x: calls.append(1) or Residual.forward(self, x))
    report = analyze(model, (batch(),))
    before = len(calls)
    assert report.source_patch.changes and len(calls) == before
