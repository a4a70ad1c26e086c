import pytest
import torch
from helpers import Residual, batch, net

from fx_inplace_fix import UsageError, VerificationError, make_autograd_safe, verify
from fx_inplace_fix.examine import verification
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


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg_()


class KeepsMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        if hasattr(weight, "main_grad"):
            weight.main_grad += x.t() @ gradient
        return gradient @ weight.t(), None


def test_a_backward_that_corrupts_a_shared_gradient_fails():
    model = net(lambda self, x: (self.a(x) + Reverse.apply(self.b(x))).tanh())
    with pytest.raises(VerificationError, match="gradient of `a.weight`"):
        verify(model, model, batch())
    verify(model, make_autograd_safe(model), batch())


def test_a_backward_that_drops_main_grad_fails():
    def behind_hooks(self, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            return model.forward.__func__(self, x)

    model, twin = (
        net(lambda self, x: KeepsMainGrad.apply(self.a(x), self.b.weight)),
        net(behind_hooks),
    )
    model.b.weight.main_grad = torch.zeros(4, 4)
    twin.a, twin.b, twin.scale = model.a, model.b, model.scale
    with pytest.raises(VerificationError, match="main_grad"):
        verify(model, twin, batch())
    verify(model, make_autograd_safe(model), batch())
    assert not model.b.weight.main_grad.any()


def test_another_draw_on_an_accelerator_fails(monkeypatch):
    """A generator of the test's own stands in for that of a GPU."""
    generator = torch.Generator()
    monkeypatch.setattr(verification, "device_generator_states", lambda: [generator.get_state()])
    model = net(lambda self, x: self.a(x))
    draws = like(model, lambda self, x: (self.a(x), torch.rand(1, generator=generator))[0])
    with pytest.raises(VerificationError, match="random stream differs"):
        verify(model, draws, batch())
