"""A graph is trusted only after a real call has done the same, op for op."""

import gc
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Residual, batch, net, tier_of, torch_state
from torch import nn

from fx_inplace_fix import make_autograd_safe
from fx_inplace_fix.capture.symbolic.match import ExpectedCall
from fx_inplace_fix.capture.symbolic.signature import Call
from fx_inplace_fix.effects import table
from fx_inplace_fix.pipeline import trace_and_plan


class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, gain: x * gain)


scale = Scale.apply


def traced(self, x):
    return self.a(x).view(x.size(0), 2, 2).add(1, alpha=2) * self.scale[0], "name"


def without_gradient(self, x):
    with torch.no_grad():
        return traced(self, x)


def difference(forward, real):
    model, x = net(forward), batch()
    analysis = trace_and_plan(model, Call((x,), {}), nn.Module(), shape_specialized=False)
    assert analysis.obstacle is None
    output, found = ExpectedCall(analysis.trace).compare(model, {"x": x}, lambda: real(model, x))
    assert output is not None
    return found


def changed(layer="a", size=0, number=1, alpha=2, index=0, name="name", op="add"):
    def forward(self, x):
        y = getattr(self, layer)(x).view(x.size(0) if size == 0 else -1, 2, 2)
        return getattr(y, op)(number, alpha=alpha) * self.scale[index], name

    return forward


DIFFERENT = {
    "layer": changed(layer="b"),
    "op": changed(op="sub"),
    "size": changed(size=-1),
    "constant": changed(number=2),
    "type of a constant": changed(number=1.0),
    "keyword": changed(alpha=3),
    "index": changed(index=1),
    "output": changed(name="other"),
    "container": lambda self, x: list(traced(self, x)),
    "wiring": lambda self, x: traced(self, torch.from_numpy(x.numpy())),
    "one more op": lambda self, x: (traced(self, x), x.sum())[0],
    "one op less": lambda self, x: self.a(x),
    "no_grad": without_gradient,
}
SAME = {
    "plain": traced,
    "no_grad": without_gradient,
    "function": lambda self, x: Scale.apply(self.a(x), 2) + 1,
    "bound function": lambda self, x: self.b(scale(self.a(x), 2)) * scale(x, 3).size(0),
    "new layer": lambda self, x: nn.Softmax(dim=1)(x),
    "sizes": lambda self, x: torch.zeros(x.size(0), 4) + x.T.T[: len(x)] * x.sum().item(),
    "tuple": lambda self, x: (x.max(1), x.chunk(2)[1], {"y": F.relu(x)}),
}


@pytest.mark.parametrize("real", DIFFERENT.values(), ids=DIFFERENT)
def test_a_difference_is_found(real):
    assert difference(traced, changed()) is None
    assert "graph" in difference(traced, real)


@pytest.mark.parametrize("forward", SAME.values(), ids=SAME)
def test_the_forward_matches_its_own_trace(forward):
    assert difference(forward, forward) is None


def test_an_error_of_the_forward_passes_and_leaves_nothing_on():
    before = torch_state()
    with pytest.raises(ZeroDivisionError):
        difference(traced, lambda self, x: self.a(x) * (1 // 0))
    assert torch_state() == before


def test_a_wrong_graph_never_runs(monkeypatch, caplog):
    """The table is made to take a tuple of indices for a tensor."""
    row = table._corrected
    monkeypatch.setattr(
        table, "_corrected", lambda key: row("torch.argwhere" if "where" in key else key)
    )
    model = net(lambda self, x: self.a(x).tanh().mul_(2)[torch.where(x[:, 0] > -9)[0]])
    fixed, x = make_autograd_safe(model), batch()
    assert fixed._fx.current().runs_graph
    with caplog.at_level(logging.INFO, "fx_inplace_fix"):
        assert tier_of(fixed, x) == "guard"
    assert "differs from a real call" in caplog.text
    torch.testing.assert_close(fixed(x), model(x))


def test_what_is_expected_keeps_no_weight_alive():
    model = Residual()
    analysis = trace_and_plan(model, Call((batch(),), {}), nn.Module(), shape_specialized=False)
    expected, weight = ExpectedCall(analysis.trace), weakref.ref(model.a.weight)
    del analysis
    gc.collect()
    x = batch()
    gc.disable()
    try:
        assert expected.compare(model, {"x": x}, lambda: model.forward(x))[1] is None  # noqa: F821
        del model
        assert weight() is None
    finally:
        gc.enable()
