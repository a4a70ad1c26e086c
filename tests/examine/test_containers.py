"""Tensors are found, and kept from harm, in whatever object holds them."""

import weakref
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from helpers import batch, net

from fx_inplace_fix import VerificationError, analyze, make_autograd_safe, verify


@dataclass(slots=True, frozen=True)
class Slotted:
    value: torch.Tensor


CONTAINERS = {
    "slots": (Slotted, lambda held: held.value),
    "mapping proxy": (lambda value: MappingProxyType({0: value}), lambda held: held[0]),
}
each_container = pytest.mark.parametrize("wrap, unwrap", CONTAINERS.values(), ids=CONTAINERS)


def broken(wrap):
    def forward(self, x):
        hidden = self.a(x).tanh()
        if x.sum() > -1e9:
            hidden += x
        return wrap(hidden)

    return net(forward)


@each_container
def test_a_hazard_behind_such_an_output_is_found(wrap, unwrap):
    model = broken(wrap)
    assert len(analyze(model, batch()).hazards) == 1
    verify(model, make_autograd_safe(model), batch())
    with pytest.raises(VerificationError):
        verify(model, model, batch())


@each_container
def test_a_trial_leaves_such_state_alone(wrap, unwrap):
    calls = torch.zeros(())
    model = net(lambda self, x: self.a(x) + unwrap(self.state).add_(1), state=wrap(calls))
    analyze(model, batch())
    verify(model, make_autograd_safe(model, batch()), batch())
    assert unwrap(model.state) is calls and calls == 0


@each_container
def test_a_trial_leaves_such_an_argument_alone(wrap, unwrap):
    x = torch.ones(3, 4)
    analyze(net(lambda self, held: self.a(unwrap(held).mul_(2))), (wrap(x),))
    assert x.eq(1).all()


@pytest.mark.parametrize("wrap", [lambda h: None, lambda h: iter([h])], ids=["None", "iterator"])
def test_an_output_without_a_tensor_is_no_all_clear(wrap):
    report = analyze(broken(wrap), batch())
    assert "no tensor was found" in str(report) and "No hazards found" not in str(report)


def test_a_layer_may_refer_to_its_parent_by_a_weak_proxy():
    model = broken(lambda hidden: hidden)
    vars(model.a)["parent"] = weakref.proxy(model)
    verify(model, make_autograd_safe(model, batch()), batch())
