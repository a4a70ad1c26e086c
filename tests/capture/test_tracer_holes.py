"""A graph is right in itself, and making it disturbs nothing."""

import builtins
import dataclasses
import functools
import gc
import os
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Residual, batch, needs_torchscript, net, torch_state
from torch import fx, nn
from torch.nn.utils import parametrize

from fx_inplace_fix import analyze, make_autograd_safe, pipeline
from fx_inplace_fix.capture.symbolic import side_effects, tracer
from fx_inplace_fix.capture.symbolic.recorder import Recorder
from fx_inplace_fix.capture.symbolic.signature import Call
from fx_inplace_fix.errors import InternalError


def traced(model, *examples):
    call = Call(examples or (torch.empty(0),), {})
    return pipeline.trace_and_plan(model, call, nn.Module(), shape_specialized=bool(examples))


def bare_graph(model):
    """The graph alone, with no check of preconditions and no way back to the forward."""
    fixed = make_autograd_safe(model)
    assert analyze(model).tier == "graph"
    return fx.Interpreter(fixed).run


def indices_of(self, x):
    y = self.a(x).tanh()
    rows = torch.where(y[:, 0] > -9)[0]
    y[rows, 0] -= 1
    return y


def indices_of_three_dimensions(self, x):
    y = self.a(x)[None]
    first, second, third = torch.where(y > 0)
    return y[first, second, third]


SIZED = {
    "upsample": lambda self, x: nn.Upsample((x.shape[0], 2))(self.a(x)[None, None]),
    "pool": lambda self, x: nn.AdaptiveAvgPool1d(x.size(0))(self.a(x)),
    "where": indices_of,
    "where in 3d": indices_of_three_dimensions,
    "len": lambda self, x: self.a(x).view(len(x), 2, 2),
}


@pytest.mark.parametrize("forward", SIZED.values(), ids=SIZED)
def test_the_graph_holds_for_any_size(forward):
    model = net(forward)
    run = bare_graph(model)
    for x in batch(2), batch(5):
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize("split", [torch.unbind_copy, torch.gradient])
def test_a_number_of_results_is_never_guessed(split):
    assert traced(net(lambda self, x: split(self.a(x))[0])).obstacle


@pytest.mark.slow
def test_a_layer_built_in_forward_keeps_its_graph_after_a_compilation():
    torch.compile(lambda x: x + 1, backend="eager")(batch())
    assert traced(net(SIZED["pool"])).obstacle is None


def test_only_a_tensor_exponent_makes_a_power_save_its_result():
    assert not traced(net(lambda self, x: (self.a(x) ** 2).mul_(2))).hazards
    assert traced(net(lambda self, x: (self.a(x) ** self.scale).mul_(2))).hazards


class Negate(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: -x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


negate = Negate.apply


def test_globals_and_builtins_never_change(monkeypatch):
    def forward(self, x):
        is_plain = type(self) is not int and isinstance(x, torch.Tensor) and hasattr(self, "a")
        return negate(getattr(self, "ab"[0])(x)) * len(x) * is_plain

    seen, add_op = [], Recorder.add_op

    def spy(*args):
        seen.append((dict(globals()), dict(vars(builtins))))
        return add_op(*args)

    monkeypatch.setattr(Recorder, "add_op", spy)
    before = dict(globals()), dict(vars(builtins))
    assert traced(net(forward)).obstacle is None
    assert seen and all(state == before for state in seen)


def test_another_thread_keeps_its_warnings(monkeypatch):
    add_op = Recorder.add_op

    def spy(*args):
        thread = threading.Thread(target=warnings.warn, args=("from elsewhere",))
        thread.start()
        thread.join()
        return add_op(*args)

    monkeypatch.setattr(Recorder, "add_op", spy)
    with pytest.warns(UserWarning, match="from elsewhere"):
        traced(Residual())


class Base:
    pass


@dataclasses.dataclass(slots=True)
class Slotted(Base):
    gain: float = 2.0


def in_autocast(self, x):
    with torch.autocast("cpu"):
        return self.a(x)


def by_computed_name(self, x):
    return self.a(x) * getattr(self, f"gain_{1}")


def test_slots_are_not_taken_for_constants():
    assert traced(net(lambda self, x: x * self.config.gain, config=Slotted())).obstacle


def test_a_graph_ends_with_a_change_of_a_computed_attribute():
    model = net(by_computed_name, gain_1=2.0)
    analysis = traced(model)
    assert analysis.obstacle is None and analysis.trace.preconditions.hold()
    model.gain_1 = 3.0
    assert not analysis.trace.preconditions.hold()


def test_a_graph_ends_with_a_patch_of_every_module(monkeypatch):
    preconditions, call = traced(Residual()).trace.preconditions, nn.Module.__call__
    monkeypatch.setattr(nn.Module, "__call__", lambda self, x: call(self, x) * 2)
    assert not preconditions.hold()


def test_a_graph_ends_with_a_new_default_for_autocast():
    preconditions = traced(net(in_autocast)).trace.preconditions
    with torch.autocast("cpu", torch.float16, enabled=False):
        assert not preconditions.hold()
    assert preconditions.hold()


def test_cached_parametrizations_have_no_graph():
    model = Residual()
    parametrize.register_parametrization(model.a, "weight", nn.Dropout())
    preconditions = traced(model).trace.preconditions
    assert preconditions.hold()
    with parametrize.cached():
        assert not preconditions.hold() and traced(model).obstacle
        assert not model.a.weight.is_meta


@pytest.mark.parametrize("ask", [torch.compiler.is_compiling, torch.compiler.is_exporting])
def test_a_question_about_the_compiler_is_never_answered_for_good(ask):
    analysis = traced(net(lambda self, x: self.a(x) if ask() else x))
    assert ask.__name__ in analysis.obstacle.reason and analysis.trace.complete


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_a_graph_that_asked_about_tracing_does_not_serve_a_trace():
    analysis, holds = traced(net(lambda self, x: x if torch.jit.is_tracing() else self.a(x))), []
    hold = analysis.trace.preconditions.hold
    torch.jit.trace(lambda x: (holds.append(hold()), x * 2)[1], batch(), check_trace=False)
    assert hold() and holds == [False]


@pytest.mark.parametrize(
    "part", [lambda: nn.Linear(4, 4), lambda: F.relu], ids=["layer", "function"]
)
def test_a_converted_part_stops_the_trace_and_leaves_nothing_on(part):
    model, before = (
        net(lambda self, x: self.part(x), part=make_autograd_safe(part())),
        torch_state(),
    )
    assert "converted" in traced(model).obstacle.reason
    assert torch_state() == before


def test_reflection_that_cannot_be_followed_stops_the_trace():
    model = net(lambda self, x: x * functools.reduce(getattr, ["a", "bias"], self))
    assert "`getattr`" in traced(model).obstacle.reason


def test_an_unknown_instruction_stops_the_trace(monkeypatch):
    known = side_effects.KNOWN_INSTRUCTIONS - {"UNARY_NEGATIVE"}
    monkeypatch.setattr(side_effects, "KNOWN_INSTRUCTIONS", known)
    assert "UNARY_NEGATIVE" in traced(net(lambda self, x: -x)).obstacle.reason


def test_a_reason_names_the_public_function():
    def forward(self, x):
        with warnings.catch_warnings():
            return x

    assert "warnings.catch_warnings" in traced(net(forward)).obstacle.reason


@pytest.mark.parametrize("error", [TypeError, AttributeError])
@pytest.mark.parametrize(
    "owner, name",
    [(Recorder, "add_op"), (pipeline, "plan_repairs"), (pipeline, "rewrite")],
    ids=["trace", "plan", "rewrite"],
)
def test_a_fault_of_our_own_is_reported_as_ours(owner, name, error, monkeypatch):
    # A builtin has no frame, so the error seems to come from the library's line that calls it.
    monkeypatch.setattr(owner, name, abs if error is TypeError else None, raising=True)
    if error is AttributeError:
        monkeypatch.delattr(owner, name)
    with pytest.warns(InternalError):
        report = analyze(net(lambda self, x: x * 2))
    assert "fx_inplace_fix itself" in report.obstacle.reason
    assert not report.complete and "No hazards found" not in str(report)


FAULTY = {
    "shapes": lambda self, x: self.a(x.t()),
    "arguments": lambda self, x: self.a(x, x),
    "attribute": lambda self, x: self.missing(x),
    "dimension": lambda self, x: x.size(5),
    "factory": lambda self, x: torch.zeros("3"),
    "piece": lambda self, x: x[x > 0].chunk(2)[7],
}


@pytest.mark.parametrize("forward", FAULTY.values(), ids=FAULTY)
def test_a_fault_of_the_model_is_not_ours(forward):
    assert "tracing forward raised" in traced(net(forward), batch()).obstacle.reason


def test_every_node_of_a_repaired_graph_names_a_line():
    def forward(self, x):
        y = self.a(x).exp()
        y[: x.size(0) // 2] += self.scale
        return y

    analysis = traced(net(forward))
    assert analysis.plan.repairs
    assert all(__file__ in node.stack_trace for node in analysis.repaired.nodes)


@pytest.mark.parametrize("with_stack", [False, True])
def test_conversion_under_the_profiler_keeps_its_graph(with_stack):
    with torch.profiler.profile(with_stack=with_stack):
        profiler = sys.getprofile()
        assert traced(Residual()).obstacle is None
        assert sys.getprofile() is profiler


@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN, nn.LSTMCell])
@pytest.mark.parametrize("examples", [(), (torch.ones(3, 4),)], ids=["bare", "examples"])
def test_what_a_gpu_would_save_is_protected(layer, examples):
    position = int(layer is nn.LSTMCell)
    model = net(lambda self, x: self.rnn(x)[position].mul_(2), rnn=layer(4, 4))
    assert len(traced(model, *examples).hazards) == 1


class Marked(torch.Tensor):
    """Shows whether torch function overrides are switched on."""


def busy(self, x):
    with torch.no_grad(), torch.autocast("cpu"):
        peak = self.a(x).amax()
    self.count += 1
    return self.negate(Negate.apply(self.b(x))) / peak


def trace_until(line, model):
    """Interrupts a trace at its `line`th line of library code. Returns how many lines ran."""
    lines, call = 0, Call((batch(),), {})

    def on_line(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if lines == line:
            raise KeyboardInterrupt
        return on_line

    folder = os.path.dirname(os.path.dirname(tracer.__file__))

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.startswith(folder) else None

    sys.settrace(on_call)
    try:
        tracer.trace(model, model.forward, call, nn.Module(), shape_specialized=False)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_nothing_behind():
    model = net(busy, count=0, negate=negate)

    def state():
        python = dict(vars(model)), list(warnings.filters), gc.isenabled()
        return torch_state(), python, torch.overrides.has_torch_function((Marked(),))

    before, total = state(), trace_until(-1, model)
    for line in (*range(1, total, total // 150), *range(total - 250, total)):
        trace_until(line, model)
        assert state() == before, line
