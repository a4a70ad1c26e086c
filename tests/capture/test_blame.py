"""What a recorded hazard says: its lines, its names, and advice that works at its place."""

import contextlib
import gc
import json
import pickle
import weakref

import pytest
import torch
from helpers import comment_at, run_python
from torch import nn

from fx_inplace_fix import Cause, diagnose, make_autograd_safe


def diagnosed(train):
    with contextlib.suppress(RuntimeError), diagnose() as report:
        train()
    return report


def only_hazard(train):
    (hazard,) = diagnosed(train).hazards
    return hazard


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        x = self.a(x)
        x = self.b(x)
        return self.c(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.memory = nn.GRUCell(4, 4), torch.zeros(2, 4)

    def forward(self, x):
        self.memory = self.cell(x, self.memory)  # stored
        return self.memory.sum()


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.cache = nn.Linear(4, 4), torch.zeros(3, 4)

    def forward(self, x):
        self.cache[:2] = self.key(x)  # stored
        return self.cache.sum()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True))

    def forward(self, x):
        return self.layers(x)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, x):
        return self.encoder(x)

    def encode(self, x):
        return self.encoder(x)


def early_step():
    model, x = Deep(), torch.randn(2, 4, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stale = model(x)  # forward
    model(x).sum().backward()
    optimizer.step()  # step
    stale.sum().backward()  # backward


def steps_of(model, retain_graph):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(3, 2, 4):
        model(x).backward(retain_graph=retain_graph)  # backward
        optimizer.step()


def test_an_early_step_is_one_hazard_with_its_three_lines():
    report = diagnosed(early_step)
    (hazard,) = report.hazards
    places = hazard.forward_at, hazard.written_at, hazard.backward_at
    assert [comment_at(place).strip() for place in places] == ["forward", "step", "backward"]
    assert (hazard.cause, hazard.count) == (Cause.OPTIMIZER_STEP, 3) and "inputs=" in hazard.advice
    for shown in str(report), report.to_github(), report.to_html():
        assert all(f"test_blame.py:{place.line}" in shown for place in places)
    assert pickle.loads(pickle.dumps(hazard)).loop == hazard.loop


@pytest.mark.parametrize(
    ("retain_graph", "cause"), [(True, Cause.CARRIED_GRAPH), (False, Cause.SECOND_BACKWARD)]
)
def test_a_carried_tensor_is_named_with_the_place_to_detach_it(retain_graph, cause):
    with pytest.raises(RuntimeError, match="model.memory after"), diagnose() as report:
        steps_of(Recurrent(), retain_graph)
    (hazard,) = report.hazards
    assert (hazard.cause, hazard.carried.name) == (cause, "self.memory")
    assert "backward" in comment_at(hazard.carried.detach_at) and "`self.memory`" in hazard.advice
    assert json.loads(report.to_json())["hazards"][0]["carried"]["name"] == "self.memory"


@pytest.mark.parametrize("model", [Recurrent, Cache])
def test_a_second_backward_points_at_the_line_that_keeps_the_graph(model):
    assert "stored" in comment_at(only_hazard(lambda: steps_of(model(), False)).written_at)


def test_the_same_loss_twice_has_no_carried_tensor():
    def train():
        loss = Deep()(torch.randn(2, 4)).sum()
        loss.backward()
        loss.backward()  # again

    hazard = only_hazard(train)
    assert hazard.carried is None and "again" in comment_at(hazard.backward_at)


def test_clipping_under_a_gradient_penalty_is_one_weight_update():
    def train():
        model, x = Deep(), torch.randn(2, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        with torch.no_grad():
            model.b.weight.clamp_(-0.1, 0.1)
        slope.square().sum().backward()

    assert only_hazard(train).cause is Cause.OPTIMIZER_STEP


def test_a_buffer_that_one_call_reads_and_refills_is_state():
    class Bank(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.randn(4, 6))

        def forward(self, x):
            scores = x @ self.bank
            self.bank[:, :2] = x.detach().T
            return scores

    hazard = only_hazard(lambda: Bank()(torch.randn(2, 4, requires_grad=True)).sum().backward())
    assert (hazard.kind, hazard.cause) == ("overwritten", "state-update")


def test_a_layer_in_a_sequential_is_named():
    assert (
        only_hazard(lambda: Encoder()(torch.randn(2, 4)).sum().backward()).layer.path == "layers.2"
    )


def through_forward(x):
    Autoencoder()(x).sum().backward()


def through_a_method(x):
    Autoencoder().encode(x).sum().backward()


def through_a_submodule(x):
    fixed = make_autograd_safe(Autoencoder())
    fixed.encoder(x).sum().backward()


def in_the_loop(x):
    make_autograd_safe(Deep())(x).sigmoid().div_(2).sum().backward()


def refused_in_the_loop(x):
    Deep()(x).chunk(2)[0].add_(1)


def in_a_second_model(x):
    saver, writer = nn.Sequential(nn.Tanh()), nn.Sequential(nn.ReLU(True), nn.Linear(4, 4))
    writer(saver(x.requires_grad_())).sum().backward()


@pytest.mark.parametrize(
    ("train", "remedy"),
    [
        (through_forward, "`make_autograd_safe(model)`"),
        (through_a_method, "`make_autograd_safe(model)`"),
        (through_a_submodule, "`make_autograd_safe(fixed.encoder)`"),
        (in_the_loop, "`copy_on_write()`"),
        (refused_in_the_loop, "`copy_on_write()`"),
        (in_a_second_model, "`copy_on_write()`"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_advice_offers_the_remedy_that_works_there(train, remedy):
    advice = only_hazard(lambda: train(torch.randn(2, 4))).advice
    assert remedy in advice and advice.count("without an edit") == 1


def test_looking_at_the_loop_keeps_no_tensor_alive_and_runs_no_property():
    class Trainer:
        @property
        def surprise(self):
            raise AssertionError

        def step(self):
            output = Deep()(torch.randn(2, 4))
            output.sum().backward()
            watched = weakref.ref(output)
            del output
            return watched() is None

    gc.disable()
    try:
        with diagnose() as report:
            assert Trainer().step()
    finally:
        gc.enable()
    assert report.hazards == [] and report.complete


DEEP_GRAPH = """
import contextlib, torch
from fx_inplace_fix import diagnose
with contextlib.suppress(RuntimeError), diagnose() as report:
    h = torch.ones(2, requires_grad=True).exp()
    for _ in range(60_000):
        h = h + 1
    h.sum().backward()
    h.sum().backward()
del h
assert report.hazards[0].cause == "second-backward"
"""


@pytest.mark.slow
def test_a_very_deep_graph_can_still_be_freed_after_its_hazard():
    assert run_python("-c", DEEP_GRAPH).returncode == 0


def test_a_variable_that_holds_a_stale_view_does_not_stop_the_search():
    with diagnose() as report:
        whole = torch.ones(2, 2, requires_grad=True) * 2
        pieces = whole.unbind()
        whole.mul_(0.5)
        whole.sum().backward()
    assert len(pieces) == 2 and report.hazards == [] and report.complete
