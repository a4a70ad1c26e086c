"""Without examples, a hazard that rests on a guess about the inputs is only possible."""

import pytest
import torch
from helpers import batch, checked, net

from fx_inplace_fix import Cause, Kind, analyze


def input_requires_grad(self, x):
    y = x.exp()
    y += 1
    return self.a(y)


def only_the_inputs_gradient_needs_it(self, x):
    y = x * self.scale
    self.scale.mul_(0.9)
    return self.a(y)


def reshape_is_a_view(self, x):
    h = self.a(x).tanh()
    return h.T.reshape(-1).mul_(2)


def cast_returns_its_operand(self, x):
    return self.a(x).tanh().float().mul_(2)


def argument_is_a_tensor(self, x):
    x[0] = self.a(x[0])
    return x


def piece_of_an_input(self, x):
    return x.chunk(2)[0].mul_(2) + self.a.bias


def weights_require_grad(self, x):
    return self.a(x).tanh().view(-1).mul_(2)


def the_weights_gradient_needs_it(self, x):
    y = self.a(x)
    x.mul_(2)
    return y


def only_a_list_takes_no_two_indices(self, x):
    y = self.a(x)
    x[:, 0] = 0
    return y


def a_fresh_leaf(self, x):
    return torch.zeros(4, requires_grad=True).add_(x[0])


POSSIBLE = [
    input_requires_grad,
    only_the_inputs_gradient_needs_it,
    reshape_is_a_view,
    cast_returns_its_operand,
    argument_is_a_tensor,
    piece_of_an_input,
]
CERTAIN = [
    weights_require_grad,
    the_weights_gradient_needs_it,
    only_a_list_takes_no_two_indices,
    a_fresh_leaf,
]


@pytest.mark.parametrize("forward", POSSIBLE)
def test_a_possible_hazard_gets_no_edit(forward):
    report = analyze(net(forward))
    assert report.hazards and all(hazard.possible for hazard in report.hazards)
    assert not report.source_patch.changes and not report.source_patch.left
    assert "only possible" in report.patch()


@pytest.mark.parametrize("forward", CERTAIN)
def test_a_certain_hazard_gets_its_edit(forward):
    report = analyze(net(forward))
    assert report.hazards and not any(hazard.possible for hazard in report.hazards)
    assert report.source_patch.changes


def test_examples_settle_it_either_way():
    assert analyze(net(input_requires_grad), batch()).hazards == []
    (hazard,) = analyze(net(input_requires_grad), batch().requires_grad_()).hazards
    assert not hazard.possible


def test_a_graph_still_repairs_it():
    checked(net(input_requires_grad), batch().requires_grad_())


def test_a_write_to_a_buffer_that_the_same_call_saved_is_a_state_update():
    def forward(self, x):
        y = self.a(x) * self.scale
        self.scale[:2] *= 0.9
        return y

    (hazard,) = analyze(net(forward)).hazards
    assert (hazard.kind, hazard.cause) == (Kind.OVERWRITTEN, Cause.STATE_UPDATE)
