"""Which code a call runs, and what the user can see of that."""

import bdb
import logging
import sys
import traceback

import pytest
import torch
from helpers import (
    Branching,
    Residual,
    batch,
    checked,
    needs_torchscript,
    net,
    tier_of,
    true_output,
)

from fx_inplace_fix import InplaceError, make_autograd_safe


def runs_own_forward(fixed, forward):
    codes = []
    sys.setprofile(lambda frame, *_: codes.append(frame.f_code))
    try:
        fixed(batch())
    finally:
        sys.setprofile(None)
    return forward.__code__ in codes


def test_a_call_with_nothing_to_repair_runs_the_users_forward_without_the_guard():
    fixed = checked(net(true_output))
    assert runs_own_forward(fixed, true_output)


def test_a_graph_runs_only_after_a_real_call():
    fixed = make_autograd_safe(Residual())
    assert [runs_own_forward(fixed, Residual.forward) for _ in range(3)] == [True, False, False]


def test_a_debugger_stops_in_the_users_forward():
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            stops.append(frame.f_code)
            self.set_continue()

    fixed, stops, code = checked(Residual()), [], Residual.forward.__code__
    debugger = Debugger()
    debugger.set_break(code.co_filename, code.co_firstlineno + 1)
    try:
        debugger.runcall(lambda: fixed(batch()).sum().backward())
    finally:
        debugger.clear_all_breaks()
    assert code in stops


def test_an_error_in_a_graph_shows_the_users_line():
    def forward(self, x, other):
        h = self.a(x).tanh().add_(1)
        product = h @ other
        return product.sin()

    fixed = checked(net(forward), batch(), batch(4))
    with pytest.raises(RuntimeError, match="shapes") as error:
        fixed(batch(), batch(3))
    assert "product = h @ other" in "".join(traceback.format_exception(error.value))


def test_each_fall_to_the_guard_is_logged(caplog):
    fixed = checked(net(lambda self, x: self.a(x).tanh().mul_(self.gain), gain=2))
    with caplog.at_level(logging.INFO, "fx_inplace_fix"):
        for gain in (2, 3, 3, 2, 3):
            fixed.gain = gain
            fixed(batch())
        make_autograd_safe(Branching())(batch())
    assert [message.partition(",")[0] for message in caplog.messages] == [
        *["Model runs guarded"] * 2,
        "Branching runs guarded",
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda fixed: setattr(type(fixed), "gain", 3),
        lambda fixed: setattr(fixed, "__class__", type("Patched", (type(fixed),), {"gain": 3})),
    ],
    ids=["class attribute", "subclass"],
)
def test_a_change_to_the_converted_class_is_followed(change):
    model = net(lambda self, x: self.a(x).tanh().mul_(self.gain))
    type(model).gain = 2
    fixed, x = checked(model), batch()
    change(fixed)
    torch.testing.assert_close(fixed(x), model.a(x).tanh() * 3)


def test_a_hook_that_is_there_during_a_cast_does_not_cost_the_graph():
    fixed = checked(net(lambda self, x: self.a(x.to(self.a.weight.dtype)).tanh().add_(1)))
    with fixed.a.register_forward_hook(lambda *_: None):
        fixed.double()
    assert tier_of(fixed, batch()) == "graph"


def test_a_fused_step_raises_after_the_weights_were_logged_through_numpy():
    fixed = checked(Residual())
    assert all(weight.detach().numpy().size for weight in fixed.parameters())
    fixed(batch()).sum().backward()
    loss = fixed(batch().requires_grad_()).sum()
    torch.optim.Adam(fixed.parameters(), fused=True).step()
    with pytest.raises(InplaceError):
        loss.backward()


def test_a_fused_step_leaves_other_models_as_they_are():
    fixed, layer = make_autograd_safe(Residual()), torch.nn.Linear(4, 4)
    layer(batch()).sum().backward()
    before = layer.weight._version
    torch.optim.Adam([*layer.parameters(), *fixed.parameters()], fused=True).step()
    assert layer.weight._version == before


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [Residual, lambda: net(true_output)], ids=["broken", "healthy"])
def test_jit_trace(model):
    fixed, x = checked(model()), batch()
    torch.testing.assert_close(torch.jit.trace(fixed, x)(x), true_output(fixed, x))


@pytest.mark.parametrize("is_guarded", [False, True], ids=["graph", "guard"])
def test_export_keeps_the_names_of_keywords(is_guarded):
    model = net(lambda self, x, y: self.a(x).tanh().sub_(y))
    if is_guarded:
        model.a.register_forward_hook(lambda *_: None)
    keywords = {"y": batch(), "x": batch()}
    program = torch.export.export(make_autograd_safe(model), (), keywords)
    torch.testing.assert_close(program.module()(**keywords), model(**keywords))
