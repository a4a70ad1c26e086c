import pytest
import torch
from helpers import Residual, batch, net

from fx_inplace_fix import UsageError, VerificationError, make_autograd_safe, verify
from models_zoo.patterns import SILENT


def like(model, forward):
    other = net(forward)
    other.load_state_dict(model.state_dict())
    return other


def right(self, x):
    return self.a(x).tanh() + self.b(x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: right(self, x) * 1.01, "Output 0 differs"),
        (lambda self, x: right(self, x).double(), "Output 0 differs"),
        (lambda self, x: right(self, x).T.contiguous().T, "strides"),
        (lambda self, x: [right(self, x)], "type differs"),
        (lambda self, x: (right(self, x), x.data.add_(0.1))[0], "Argument 0 differs"),
        (lambda self, x: (right(self, x), self.scale.add_(1))[0], "`scale` differs"),
        (lambda self, x: (right(self, x), torch.rand(1))[0], "random stream differs"),
        (lambda self, x: self.a(x).tanh() + self.b(x).detach(), "`b.weight` is not the true one"),
        (Residual.forward, "The fixed model raises RuntimeError"),
    ],
)
def test_each_kind_of_difference_is_a_clear_failure(forward, message):
    model = Residual()
    with pytest.raises(VerificationError, match=message):
        verify(model, like(model, forward), batch())


@pytest.mark.parametrize("pattern", SILENT)
def test_a_silently_wrong_gradient_fails(pattern):
    model = pattern()
    with pytest.raises(VerificationError, match="not the true one"):
        verify(model, model, model.inputs())
    verify(model, make_autograd_safe(model), model.inputs())


def test_state_gradients_and_the_random_stream_stay():
    model = net(lambda self, x: self.a(x.mul_(2)) * self.scale.add_(torch.rand(4)))
    x = batch()
    before = x.clone(), model.scale.clone(), torch.get_rng_state()
    verify(model, make_autograd_safe(model), x)
    torch.testing.assert_close((x, model.scale, torch.get_rng_state()), before)
    assert model.a.weight.grad is None


def test_it_needs_inputs():
    with pytest.raises(UsageError, match="Pass example inputs"):
        verify(Residual(), Residual())
