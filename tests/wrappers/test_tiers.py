"""A graph runs only while its assumptions hold."""

from types import SimpleNamespace

import pytest
import torch
from helpers import (
    BOTH_TIERS,
    VERSION_ERROR,
    Residual,
    batch,
    checked,
    gradients,
    loss_of,
    net,
    tier_of,
    true_output,
)
from torch import nn

from fx_inplace_fix import InplaceError, diagnose, make_autograd_safe, verify

SETTINGS = {"gain": 1.0}
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def configurable():
    offset = 0.0

    def forward(self, x):
        h = self.body(x).tanh()
        h *= self.config.gain * SETTINGS["gain"] * self.factors[0] * self.shared * self.helper()
        h += offset + getattr(self, "extra", 0) + self.a.weight.sum() + self.b.weight.mean()
        return h if self.mask is None else h * self.mask

    def set_offset(value):
        nonlocal offset
        offset = value

    body = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    model = net(forward, body=body, config=SimpleNamespace(gain=2.0), factors=[1.0], mask=None)
    type(model).shared, type(model).helper = 1.0, lambda self: 1.0
    model.b.weight = model.a.weight
    return model, set_offset


CHANGES = {
    "config": lambda m, _: setattr(m.config, "gain", 3.0),
    "global": lambda m, _: SETTINGS.update(gain=3.0),
    "list": lambda m, _: m.factors.insert(0, 3.0),
    "closure": lambda m, set_offset: set_offset(3.0),
    "class attribute": lambda m, _: setattr(type(m), "shared", 3.0),
    "shadowed class attribute": lambda m, _: setattr(m, "shared", 3.0),
    "method": lambda m, _: setattr(type(m), "helper", lambda self: 3.0),
    "new attribute": lambda m, _: setattr(m, "extra", 3.0),
    "None to tensor": lambda m, _: setattr(m, "mask", torch.rand(4)),
    "replaced layer": lambda m, _: m.body.__setitem__(1, nn.Sigmoid()),
    "added layer": lambda m, _: m.body.append(nn.Sigmoid()),
    "removed layer": lambda m, _: m.body.pop(1),
    "inplace flag": lambda m, _: setattr(m.body[1], "inplace", True),
    "layer's forward": lambda m, _: setattr(m.body[1], "forward", torch.sin),
    "untied weight": lambda m, _: setattr(m.b, "weight", nn.Parameter(torch.ones(4, 4))),
    "parametrization": lambda m, _: nn.utils.parametrizations.weight_norm(m.body[0]),
    "forward hook": lambda m, _: m.body.register_forward_hook(lambda m, i, out: out * 2),
    "backward hook": lambda m, _: m.body[0].register_full_backward_hook(lambda *_: None),
    "one layer's mode": lambda m, _: m.body[0].eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed(change, monkeypatch):
    monkeypatch.setitem(SETTINGS, "gain", 1.0)
    model, set_offset = configurable()
    fixed = checked(model)
    CHANGES[change](model, set_offset)
    verify(model, fixed, batch())
    assert tier_of(fixed, batch()) == "guard"


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "unrelated", 3),
        lambda m: setattr(m.config, "gain", float("2.0")),
        lambda m: setattr(m.body[0], "weight", nn.Parameter(torch.ones(4, 4))),
        lambda m: m.body.requires_grad_(False),
        lambda m: m.register_forward_hook(lambda m, i, out: out * 2),
        lambda m: m.eval(),
    ],
)
def test_a_harmless_change_keeps_the_graph(change):
    model, _ = configurable()
    fixed = checked(model)
    change(model)
    verify(model, fixed, batch())
    assert tier_of(fixed, batch()) == "graph"


def test_a_global_hook_is_followed():
    fixed, seen = checked(Residual()), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        fixed(batch())
    assert seen == [fixed.a, fixed.b, fixed]


def test_a_layer_unfrozen_later():
    model = Residual()
    model.a.requires_grad_(False)
    fixed = checked(model, examples=True)
    model.a.requires_grad_(True)
    verify(model, fixed, batch())


def test_a_cast_gets_a_new_graph():
    model = net(lambda self, x: self.a(x.to(self.a.weight.dtype)).tanh().add_(1))
    fixed = checked(model).double()
    assert tier_of(fixed, batch()) == "graph" and fixed(batch()).dtype == torch.float64


def test_a_weight_replaced_by_one_with_more_rows():
    model = net(lambda self, x: sum(x * row for row in self.a.weight.unbind()))
    fixed = checked(model)
    model.a.weight = nn.Parameter(torch.ones(6, 4))
    verify(model, fixed, batch())


def test_arguments():
    def forward(self, x, mask=None, *, gain=2):
        h = self.a(x).tanh()
        h *= gain
        return h if mask is None else h * mask

    model, x = net(forward), batch()
    fixed = make_autograd_safe(model)
    for args, kwargs, tier in [
        ((x,), {}, "graph"),
        ((), {"x": x, "gain": 2}, "graph"),
        ((x, batch()), {}, "graph"),
        ((x, x), {}, "guard"),
        ((x, 0.5), {}, "guard"),
        ((x,), {"gain": 2.0}, "guard"),
    ]:
        verify(model, fixed, args, kwargs)
        assert tier_of(fixed, *args, **kwargs) == tier
    with pytest.raises(TypeError, match="missing 1 required"):
        fixed()
    with pytest.raises(ValueError, match="traced for the argument None"):
        torch.fx.GraphModule(fixed, fixed.graph)(x, x)


def test_an_exact_graph_serves_only_its_own_shapes():
    model = net(lambda self, x: sum(self.a(row).tanh().add_(1) for row in x))
    fixed = checked(model, examples=True)
    verify(model, fixed, batch(5))
    assert tier_of(fixed, batch(5)) == "guard"


def test_arguments_that_share_memory():
    def forward(self, x, y):
        h = self.a(x)
        y.mul_(2)
        return h

    model, x = net(forward), batch()
    fixed = checked(model, batch(), batch())
    expected = gradients(loss_of(model.a(x.clone())), model)
    torch.testing.assert_close(gradients(loss_of(fixed(x, x[:1])), model), expected)


def test_an_eval_pass_keeps_its_statistics_through_a_train_pass():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.9)), batch()
    fixed = make_autograd_safe(model)
    expected = gradients(loss_of(model.eval()(x)), model)
    loss = loss_of(fixed(x))
    fixed.train()(5 * batch())
    torch.testing.assert_close(gradients(loss, model), expected)


def test_state_that_the_caller_passes_again():
    model, state = net(lambda self, x, state: self.a(x) * state.mul_(0.5)), torch.ones(4)
    fixed, x = make_autograd_safe(model), batch()
    loss = loss_of([fixed(x, state), fixed(x, state)])
    expected = gradients(loss_of([model.a(x) * 0.5, model.a(x) * 0.25]), model)
    torch.testing.assert_close(gradients(loss, model), expected)


def step_with(kind):
    def step(model):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
            if kind == "data":
                parameter.data.sub_(0.1)
        if kind != "data":
            torch.optim.Adam(model.parameters(), lr=0.1, **{kind: True}).step()

    return step


@pytest.mark.parametrize("kind", ["foreach", "fused", "data"])
@pytest.mark.parametrize("model", BOTH_TIERS)
class TestStepBeforeBackward:
    def test_is_an_error_with_the_choices(self, model, kind):
        if kind == "data":
            pytest.skip("only diagnose sees a write through .data from outside")
        fixed = make_autograd_safe(model())
        fixed(batch())
        loss = fixed(batch().requires_grad_()).sum()
        loss.backward(retain_graph=True)
        step_with(kind)(fixed)
        fixed(batch())
        with pytest.raises(InplaceError, match=f"(?s){VERSION_ERROR}.*outside_writes=True"):
            loss.backward()

    def test_is_allowed_on_request(self, model, kind):
        model, x = model(), batch().requires_grad_()
        expected = torch.autograd.grad(loss_of(true_output(model, x)), x)
        loss = loss_of(make_autograd_safe(model, outside_writes=True)(x))
        step_with(kind)(model)
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected)

    def test_is_no_error_if_backward_needs_no_weight(self, model, kind):
        model, x = model(), batch()
        expected = gradients(loss_of(true_output(model, x)), model)
        loss = loss_of(make_autograd_safe(model)(x))
        step_with(kind)(model)
        torch.testing.assert_close(gradients(loss, model), expected)


def test_a_callers_unseen_write_to_the_output_is_reported_by_diagnose():
    with diagnose() as report:
        out = make_autograd_safe(net(lambda self, x: self.a(x).tanh()))(batch())
        out.data.mul_(2)
        out.sum().backward()
    assert [hazard.cause for hazard in report.hazards] == ["data-write"]


def late_split(self, x):
    h = self.a(x)
    if self.late:
        left, right = h.chunk(2, 1)
        left *= 2
    return h * x.sum().tolist()


def test_a_refused_write_in_a_branch_that_is_first_taken_later():
    model = net(late_split, late=False)
    fixed = make_autograd_safe(model)
    for _ in range(3):
        fixed(batch())
    model.late = True
    verify(model, fixed, batch())


def test_a_refused_write_that_the_source_does_not_show():
    def forward(self, x):
        h = self.a(x) * x.sum().tolist()
        return self.then(h.chunk(2, 1)[0])

    fixed = make_autograd_safe(net(forward, then=torch.sin))
    fixed(batch())
    fixed.then = torch.Tensor.sin_
    verify(fixed, fixed, batch())
