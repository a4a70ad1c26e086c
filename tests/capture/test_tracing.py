"""What stock fx hides must be in the graph, and what a graph cannot repeat must be guarded."""

import contextlib
import itertools
import math
import operator
import random
import threading
import warnings
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Residual, batch, checked, comment_at, net, tier_of, torch_state
from torch import nn

from fx_inplace_fix import analyze, make_autograd_safe, verify
from fx_inplace_fix.capture.symbolic import recorder


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x, strength):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.x * gradient


reverse = Reverse.apply
Pair = namedtuple("Pair", "first second")


@dataclass
class Result:
    scores: torch.Tensor
    label: str


def no_grad_region(self, x):
    h = self.a(x).exp()
    with torch.no_grad():
        peak = h.amax()
    h /= peak
    return h, peak


def autocast_region(self, x):
    with torch.autocast("cpu"):
        h = self.a(x).relu()
        h += x
    return h


def buffer_update(self, x):
    self.scale += 1
    return self.a(x) * self.scale


def sizes(self, x):
    rows, columns = x.shape
    zeros = torch.zeros(rows, columns) + x.new_ones(len(x), 1)
    return (self.a(x) + zeros).view(rows * 2, -1) / math.sqrt(x.size(-1)), rows


def item_assignment(self, x):
    h = self.a(x).sigmoid()
    h[:, 0] = x[:, 1]
    h[0] *= 2
    return h


TRACEABLE = [
    no_grad_region,
    autocast_region,
    buffer_update,
    sizes,
    item_assignment,
    lambda self, x: Reverse.apply(self.a(x), 0.5),
    lambda self, x: reverse(self.a(x), 0.5),
    lambda self, x: self.a(x) + torch.randn(4) + torch.arange(4),
    lambda self, x: F.dropout(self.a(x), 0.5, self.training),
    lambda self, x: Pair(self.a(x), None),
    lambda self, x: OrderedDict(out=self.a(x)),
    lambda self, x: Result(self.a(x), "name"),
    lambda self, x: self.a(x).max(1),
    lambda self, x: self.a(x) * float(np.sqrt(2)) * x.sum().item(),
    lambda self, x: getattr(self, "ab"[1])(x) if isinstance(x, torch.Tensor) else None,
]


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("forward", TRACEABLE)
def test_gets_a_faithful_graph(forward, training, examples):
    checked(net(forward).train(training), examples=examples)


COUNTER, SAMPLES, LOG = 0, itertools.count(), []


def sets_global(self, x):
    global COUNTER
    COUNTER += 1  # here
    return self.a(x)


def counts_calls(self, x):
    self.calls += 1  # here
    return self.a(x)


def appends(self, x):
    LOG.append(1)  # here
    return self.a(x)


def extends(self, x):
    self.log += [1]  # here
    return self.a(x)


def keeps_activation(self, x):
    self.last = self.a(x)  # here
    return self.last


def catches(self, x):
    try:
        return torch.linalg.cholesky(self.a(x))
    except RuntimeError:  # here
        return self.b(x)


def suppresses(self, x):
    with contextlib.suppress(RuntimeError):  # here
        x = x.view(4, 3).t()
    return self.a(x)


def tags(self, x):
    x.seen = True  # here
    return self.a(x)


def prints(self, x):
    print("forward")  # here
    return self.a(x)


def warns(self, x):
    warnings.warn("old", stacklevel=1)  # here
    return self.a(x)


GUARDED = [
    sets_global,
    counts_calls,
    appends,
    extends,
    keeps_activation,
    catches,
    suppresses,
    tags,
    prints,
    lambda self, x: self.a(x) * operator.attrgetter("calls")(self),  # here
    lambda self, x: self.a(x) * self.__getattribute__("calls"),  # here
    warns,
    lambda self, x: self.a(x) * random.random(),  # here
    lambda self, x: self.a(x) * np.random.rand(),  # here
    lambda self, x: self.a(x) * next(SAMPLES),  # here
    lambda self, x: self.a(x) if x.sum() > 0 else self.b(x),  # here
    lambda self, x: self.a(x) * len(x[x > 0].tolist()),  # here
    lambda self, x: self.a(x) * (2 if len(x[x > 0]) > 5 else 3),  # here
    lambda self, x: self.a(x) + torch.Tensor([1.0]),  # here
]


@pytest.mark.filterwarnings("ignore:old")
@pytest.mark.parametrize("examples", [None, (torch.ones(3, 4),)])
@pytest.mark.parametrize("forward", GUARDED)
def test_is_guarded_with_the_line_and_leaves_no_mark(forward, examples, capsys):
    model = net(forward, calls=0, log=[])

    def state():
        streams = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        python = COUNTER, repr(SAMPLES), len(LOG), model.calls, len(model.log), sorted(vars(model))
        return streams, python, torch_state(), sorted(globals())

    before = state()
    fixed = make_autograd_safe(model, examples)
    assert state() == before and capsys.readouterr().out == ""
    report = analyze(model)
    assert report.tier == "guard" and "here" in comment_at(report.obstacle.place)
    assert tier_of(fixed, batch()) == "guard"


def test_a_swallowed_stop_still_stops():
    def forward(self, x):
        with Swallow():
            print("forward")
        return self.a(x)

    class Swallow:
        def __enter__(self):
            return self

        def __exit__(self, *error):
            return True

    assert analyze(net(forward)).tier == "guard"


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x) * (2 if x.dtype is torch.float32 else 3),
        lambda self, x: self.a(x) * (2 if isinstance(x.size(0), int) else 3),
        lambda self, x: self.a(x) * (2 if type(x.size(0)) is int else 3),
        lambda self, x: self.a(x) * (2 if str(x.device) == "cpu" else 3),
        lambda self, x: self.a(x) * (2 if x.dim() == 2 else 3),
        lambda self, x: sum(self.a(row) for row in x),
    ],
)
def test_questions_about_an_input_need_examples(forward):
    checked(net(forward), tier="guard")
    checked(net(forward), examples=True)


def test_a_tensor_as_a_default_is_not_taken_for_the_argument():
    ones = torch.ones(4)
    model = net(lambda self, x, gain=ones: self.a(x) * gain)
    verify(model, make_autograd_safe(model), (batch(), torch.rand(4)))


def test_identity_of_tensors_is_not_guessed():
    def forward(self, x):
        y = x.contiguous()
        return self.a(x) * (2 if y is x else 3)

    checked(net(forward), tier="guard", examples=True)


def test_a_shape_that_depends_on_data_stays_symbolic():
    def forward(self, x):
        kept = self.a(x)[x > 0]
        return kept.sum() / kept.size(0)

    model, other = net(forward), batch()
    fixed = checked(model, examples=True)
    torch.testing.assert_close(fixed(other), model(other))


@pytest.mark.parametrize("guarded", [False, True])
def test_a_tensor_kept_on_the_context_is_protected(guarded):
    def forward(self, x):
        h = self.a(x)
        square = KeepsOnContext.apply(h)
        h.add_(1)
        return square + h

    model, x = net(forward), batch()
    if guarded:
        model.a.register_forward_hook(lambda *_: None)
    (actual,) = torch.autograd.grad(make_autograd_safe(model)(x).sum(), model.a.bias)
    torch.testing.assert_close(actual, (2 * model.a(x) + 1).sum(0))


def test_an_exception_in_a_region_closes_it():
    def failing(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            return self.a(x)

    fixed, before = checked(net(failing)), torch_state()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fixed(torch.randn(2, 5))
    assert torch_state() == before


def test_other_threads_do_not_feel_a_trace():
    results, model = [], Residual()

    def forward(self, x):
        return self.a(x)

    def work():
        results.extend(model.a(torch.zeros(2, 4)).shape for _ in range(300))

    thread = threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        make_autograd_safe(net(forward))
    assert results == [(2, 4)] * 300


def test_nodes_carry_their_source_line():
    lines = [
        node.stack_trace for node in make_autograd_safe(Residual()).graph.nodes if node.stack_trace
    ]
    assert lines and all("helpers.py" in line for line in lines)


def test_a_graph_past_the_limit_is_guarded(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPS", 10)
    model = nn.Sequential(*(Residual() for _ in range(5)))
    assert "over 10 ops" in analyze(model).obstacle.reason
    checked(model, tier="guard")


def test_traceable_parts_of_a_guarded_model_are_analysed():
    model = net(lambda self, x: self.inner(x) if x.sum() > 0 else x, inner=Residual())
    report = analyze(model)
    assert not report.complete and "written" in comment_at(report.hazards[0].written_at)


def test_an_unknown_op_is_never_taken_for_clean():
    @torch.library.custom_op("fx_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_autograd(
        lambda ctx, gradient: gradient * 2 + 0 * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    model = net(lambda self, x: torch.ops.fx_test.double(self.a(x)).add_(1))
    checked(model, tier="guard")
    checked(model, examples=True)
