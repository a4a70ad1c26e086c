"""A graph is traced for ordinary, separate arguments. Any other call must be right too."""

import pytest
import torch
from helpers import gradients, loss_of, net
from torch.autograd import forward_ad

from fx_inplace_fix import make_autograd_safe


def outcome(model, call):
    generator = torch.Generator().manual_seed(0)
    a, b = (model.b(torch.randn(4, 4, generator=generator)) for _ in "ab")
    output = call(model, a, b)
    return output, gradients(loss_of(output), model)


def assert_right(forward, call, by_hand=None):
    """The oracle runs `by_hand`, or else the same forward, and clones all that it saves."""
    torch.manual_seed(0)
    fixed = make_autograd_safe(net(forward))
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        expected = outcome(net(by_hand or forward), call)
    torch.testing.assert_close(outcome(fixed, call), expected)


def test_a_later_call_writes_what_an_earlier_one_read():
    assert_right(lambda self, a, b: a.add_(1).tanh() * b, lambda m, a, b: (m(a, b), m(b, a)))


def test_a_later_call_writes_what_an_earlier_one_returned():
    assert_right(lambda self, a: a.add_(1).exp(), lambda m, a, b: m(m(a)))


def test_an_argument_that_is_a_buffer_which_the_forward_writes():
    def forward(self, a, b):
        product = a * b
        self.scale.mul_(0.5)
        return product

    assert_right(forward, lambda m, a, b: m(a, m.scale[:]))


def test_an_argument_that_shares_a_weight_which_the_forward_writes_unseen():
    def forward(self, a, b):
        product = a * b
        self.a.weight.data.mul_(0.5)
        return product

    assert_right(forward, lambda m, a, b: m(a, m.a.weight.detach()))


def with_tangent(model, a, b):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(a, torch.ones(4, 4)))))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_backward_through_a_tangent():
    def forward(self, a):
        result = a.exp()
        a += 1
        return result * 2

    assert_right(forward, with_tangent)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "call",
    [
        lambda m, a, b: torch.view_as_real(m(torch.complex(a, b).conj())),
        lambda m, a, b: m(torch.complex(a, b).conj().imag),
        with_tangent,
    ],
)
def test_a_written_piece_of_an_unusual_view(call):
    def forward(self, a):
        first, second = a.chunk(2 if a.isfinite().all() else 1)  # It runs guarded.
        return first.mul_(3) + second

    assert_right(forward, call, by_hand=lambda self, a: a[:2].mul_(3) + a[2:])
