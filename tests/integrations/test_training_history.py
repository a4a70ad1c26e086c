"""Two runs are told apart by their sketches, and rounding is let through."""

import pytest
import torch

from fx_inplace_fix.integrations.runner.history import Event, first_difference
from fx_inplace_fix.integrations.runner.recorder import sketch


def history(*gradients, is_restricted=False):
    sketches = [sketch(gradient, is_of_parameter=True) for gradient in gradients]
    return {"passes": [Event("pass 1", [], sketches, is_restricted)]}


CHANGES = {
    "scaled": lambda t: t * 1.01,
    "negated": lambda t: -t,
    "transposed": lambda t: t.T,
    "blocks swapped": lambda t: t.roll(32, 0),
    "one element": lambda t: t.index_put((torch.tensor(5), torch.tensor(7)), torch.tensor(9.0)),
    "not a number": lambda t: t * torch.nan,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_gradient_is_noticed(change):
    gradient = torch.randn(64, 64)
    difference = first_difference(history(gradient), history(CHANGES[change](gradient)), False)
    assert difference == "the gradient of a tensor of shape [64, 64] differs in pass 1"


def test_rounding_order_and_noise_in_a_zero_gradient_pass():
    first, second = torch.randn(2, 5000)
    expected = history(first, second, torch.randn(3) * 1e-8)
    actual = history(torch.randn(3) * 1e-8, second / 3 * 3, first)
    assert first_difference(expected, actual, False) is None


def test_only_a_restricted_pass_may_leave_a_parameter_out():
    actor, critic = torch.randn(2, 4)
    expected = history(actor, critic)
    assert "gets no gradient" in first_difference(expected, history(actor), False)
    assert first_difference(expected, history(actor, is_restricted=True), False) is None


KINDS = {
    "sparse": lambda: torch.eye(3).to_sparse(),
    "complex": lambda: torch.randn(3, dtype=torch.complex64).conj(),
    "bfloat16": lambda: torch.randn(3, dtype=torch.bfloat16),
    "scalar": lambda: torch.tensor(2.0),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_tensor_is_sketched_without_a_random_draw(kind):
    tensor = KINDS[kind]()
    stream = torch.get_rng_state()
    assert sketch(tensor).matches(sketch(tensor.clone()), 1)
    assert not sketch(tensor).matches(sketch(tensor * 2), 1)
    assert torch.equal(stream, torch.get_rng_state())
