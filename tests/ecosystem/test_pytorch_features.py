"""A hazard beside each of PyTorch's less common features."""

from functools import partial

import pytest
import torch
from helpers import batch, net
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fx_inplace_fix import UsageError, analyze, make_autograd_safe, verify

pytestmark = pytest.mark.filterwarnings("ignore")


def broken(h):
    return h.tanh().add_(1)


def through(layer):
    return lambda: net(lambda self, x: broken(self.layer(x)) + self.layer(x), layer=layer())


def inner_gradient(self, x):
    x = x.requires_grad_()
    (slope,) = torch.autograd.grad(broken(self.a(x)).sum(), x, create_graph=True)
    return slope.square()


def packed(self, x):
    output, _ = self.lstm(rnn.pack_padded_sequence(x[:, None], [2]))
    return broken(rnn.pad_packed_sequence(output)[0])


def foreach(self, x):
    tensors = [self.a(x).exp(), self.b(x).exp()]
    torch._foreach_mul_(tensors, 2)
    return tensors


def selective_checkpoint(self, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    block = lambda y: broken(self.a(y)).sin()  # noqa: E731
    return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


def jagged(self, x):
    return broken(self.a(torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged))).values()


def several_outs(self, x):
    return torch.sort(broken(self.a(x)), out=(torch.empty(0), torch.empty(0, dtype=torch.long)))[0]


MODELS = {
    "spectral norm": through(lambda: parametrizations.spectral_norm(nn.Linear(4, 4))),
    "old spectral norm": through(lambda: nn.utils.spectral_norm(nn.Linear(4, 4))),
    "pruning": through(lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)),
    "compiled part": through(lambda: torch.compile(nn.Linear(4, 4), backend="aot_eager")),
    "transformer": through(lambda: nn.TransformerEncoderLayer(4, 2, 8)),
    "parameter list": lambda: net(
        lambda self, x: broken(sum(x * gain for gain in self.gains)),
        gains=nn.ParameterList([torch.randn(4), torch.randn(4)]),
    ),
    "own generator": lambda: net(
        lambda self, x: broken(self.a(x) * torch.rand(4, generator=self.source)),
        source=torch.Generator(),
    ),
    "packed sequence": lambda: net(packed, lstm=nn.LSTM(4, 4)),
    "complex": lambda: net(lambda self, x: torch.fft.fft(self.a(x)).exp().conj().mul_(2).abs()),
    "jacobian": lambda: net(lambda self, x: torch.func.jacrev(lambda r: broken(self.a(r)))(x[0])),
    **{
        forward.__name__: partial(net, forward)
        for forward in (inner_gradient, foreach, selective_checkpoint, jagged, several_outs)
    },
}
if hasattr(torch.jit, "script"):
    MODELS["scripted part"] = through(lambda: torch.jit.script(nn.Linear(4, 4)))


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_is_found_and_repaired_in_both_modes(name, examples):
    model, x = MODELS[name](), batch()
    fixed = make_autograd_safe(model, x if examples else None)
    for training in (True, False):
        verify(model.train(training), fixed, x)
    assert analyze(model, x).hazards


def test_a_parameter_list_gets_a_graph():
    assert analyze(MODELS["parameter list"]()).tier == "graph"


def test_a_backward_that_fails_is_not_called_healthy():
    def forward(self, x):
        h = self.a(x)
        return torch.special.zeta(h.abs() + 2, 2) if h.isfinite().all() else h

    with pytest.raises(UsageError, match="derivative"):
        analyze(net(forward), batch())
