"""A converted model is safe through any method that its own classes define."""

import copy
import inspect
import pickle

import pytest
import torch
from helpers import Residual, batch, checked, gradients, loss_of, true_output
from torch import nn

from fx_inplace_fix import InplaceError, make_autograd_safe


class Autoencoder(nn.Module):
    """It has no `forward`."""

    def __init__(self, by_hand=False):
        super().__init__()
        self.encoder, self.decoder, self.by_hand = nn.Linear(4, 4), nn.Linear(2, 4), by_hand

    def encode(self, x):
        mean, spread = self.encoder(x).chunk(2, 1)
        return mean, spread.exp() if self.by_hand else spread.exp_()

    def loss(self, x):
        mean, spread = self.encode(x)
        return (self.decoder(mean + spread * torch.randn_like(mean)) - x).square().mean()


class Flow(nn.Module):
    def __init__(self, by_hand=False):
        super().__init__()
        self.scales, self.by_hand = nn.ModuleList(nn.Linear(2, 2) for _ in range(2)), by_hand

    def log_prob(self, x):
        z, total = x.clone(), 0
        for layer in self.scales:
            scale = layer(z[:, :2]).tanh()
            if self.by_hand:
                z = torch.cat([z[:, :2], z[:, 2:] * scale.exp()], 1)
            else:
                z[:, 2:] *= scale.exp()
            total += scale.sum()
        return total - z.square().sum() / 2


class CalledLoss(nn.Module):
    def __init__(self, by_hand=False):
        super().__init__()
        self.layer, self.by_hand = nn.Linear(4, 4), by_hand

    def __call__(self, x):
        chance = self.layer(x).sigmoid()
        return (chance - 1 if self.by_hand else chance.sub_(1)).square().mean()


class Decorated(nn.Module):
    def __init__(self, by_hand=False):
        super().__init__()
        self.layer, self.by_hand = nn.Linear(4, 4), by_hand

    @make_autograd_safe
    def encode(self, x):
        h = self.layer(x).tanh()
        return h * 2 if self.by_hand else h.mul_(2)


def step(model, method):
    torch.manual_seed(1)
    return gradients(loss_of(getattr(model, method)(batch())), model)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "copy"])
@pytest.mark.parametrize(
    ("cls", "method"),
    [(Autoencoder, "encode"), (Autoencoder, "loss"), (Flow, "log_prob"), (CalledLoss, "__call__")],
)
def test_a_method_has_the_hand_fixs_gradients(cls, method, duplicate):
    model, twin = cls(), cls(by_hand=True)
    twin.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="inplace"):
        step(model, method)
    fixed = duplicate(make_autograd_safe(model))
    torch.testing.assert_close(step(fixed, method), step(twin, method))
    assert inspect.signature(getattr(fixed, method)) == inspect.signature(getattr(model, method))


def test_a_decorated_method():
    model, twin = Decorated(), Decorated(by_hand=True)
    twin.load_state_dict(model.state_dict())
    torch.testing.assert_close(
        step(pickle.loads(pickle.dumps(model)), "encode"), step(twin, "encode")
    )
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


def test_a_converted_function_in_a_class_is_not_bound():
    class Holder:
        other = make_autograd_safe(true_output)

    model, x = Residual(), batch()
    torch.testing.assert_close(Holder().other(model, x), true_output(model, x))


def test_a_method_that_forward_calls_is_not_guarded_again():
    class Split(Residual):
        def forward(self, x):
            return self.inner(x)

        def inner(self, x):
            return true_output(self, x)

    checked(Split(), tier="graph")


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_step_inside_a_method_before_backward_is_still_an_error(fused):
    class Trainer(Residual):
        def update(self, x):
            loss = self(x).sum()
            loss.backward(retain_graph=True)
            torch.optim.Adam(self.parameters(), fused=fused).step()
            return torch.autograd.grad(loss, x)

    model, x = Trainer(), batch().requires_grad_()
    with pytest.raises(InplaceError, match="outside_writes=True"):
        make_autograd_safe(model).update(x)
    expected = torch.autograd.grad(true_output(model, x).sum(), x)
    torch.testing.assert_close(make_autograd_safe(model, outside_writes=True).update(x), expected)
