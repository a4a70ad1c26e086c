"""A trace runs on stand-ins. Python code must not be able to tell, or else must run guarded."""

import builtins
import operator
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import batch, checked, net
from torch import nn

from fx_inplace_fix import make_autograd_safe, verify


class Doubling(namedtuple("Pair", "first second")):
    def __new__(cls, first):
        return super().__new__(cls, first * 2, 1)


class CountsElements(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, size):
        return x * size.numel()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 6, None


def assigns_rows(self, y):
    y[range(2)] = 0
    return y


def assigns_real_part(self, y):
    z = torch.complex(y, y).exp()
    z.real = y * 2
    return z.abs()


def reshapes_buffer(self, y):
    rank = self.scale.unsqueeze_(0).dim()
    self.scale.squeeze_(0)
    return y * rank


def resizes_buffer_as_out(self, y):
    torch.neg(y.detach(), out=self.scale.resize_(0))
    return y * self.scale.shape[0]


def splits_by_axis(self, y):
    left, right = y.chunk(2, axis=1)
    return left.mul_(right), y.unbind(axis=1)[0].add_(1)


def updates_statistics_natively(self, y):
    scaled = y * self.scale
    return torch.batch_norm(scaled, None, None, self.scale, torch.ones(4), True, 0.5, 1e-5, False)


def repeats_tensor(self, y):
    repeated, saver = (y,) * y.size(0), y.sin()
    y += 1
    return repeated, saver


def extends_list(self, y):
    sizes = alias = [1] * y.size(0)
    sizes += y.shape
    return y * len(alias)


def extends_list_of_known_length(self, y):
    sizes = alias = [1]
    sizes += y.shape
    return y * len(alias)


def returns_from_finally(self, y):
    try:
        y = y.view(4, 3)
    finally:
        return y  # noqa: B012


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        return kind is not None


def forgives(self, y):
    with Forgiving():
        y = y.view(4, 3)
    return y * 2


ALWAYS_A_GRAPH = [
    lambda self, y: y[range(2)],
    lambda self, y: y[range(2), range(1, 3)],
    lambda self, y: y * torch.tensor(np.float64(0.1)),
    lambda self, y: (y, torch.as_tensor([np.int32(1), np.int32(2)])),
    lambda self, y: y.view(np.int64(2), -1) * np.float32(0.1),
    lambda self, y: y * torch.tensor(np.float64(0.1) * y.size(0)),
    lambda self, y: y.view((y.size(0),) + (1,) * (y.dim() - 1) + (4,)),
    lambda self, y: y * torch.ones([y.shape[0]] + [1] * (y.ndim - 1)),
    lambda self, y: y * len(y.__class__.__name__) * y.size(0),
    lambda self, y: CountsElements.apply(y, torch.Size([2, 3])),
    lambda self, y: Doubling(y),
    assigns_rows,
    updates_statistics_natively,
    splits_by_axis,
    assigns_real_part,
    reshapes_buffer,
    resizes_buffer_as_out,
]
A_GRAPH_WITH_EXAMPLES = [
    lambda self, y: y * (2 if (lambda size: hasattr(size, "__len__"))(y.size(0)) else 3),
    lambda self, y: y * (2 if (y.size(0) > 2) is True else 3),
    lambda self, y: y * (2 if ((None,) * y.size(0))[0] is None else 3),
    lambda self, y: y * len(y.size(0).__class__.__name__),
    lambda self, y: torch.relu_(input=y.exp()),
    repeats_tensor,
    extends_list,
    extends_list_of_known_length,
]
NEVER_A_GRAPH = [
    lambda self, y: y * (2 if isinstance(y, torch.FloatTensor) else 3),
    lambda self, y: y * (2 if isinstance(y, (list, torch.FloatTensor | tuple)) else 3),
    lambda self, y: y * (2 if isinstance(self.a.bias.float(), nn.Parameter) else 3),
    lambda self, y: y * (2 if builtins.type(y.size(0)) is int else 3),
    lambda self, y, test=isinstance: y * (2 if test(y.size(0), int) else 3),
    lambda self, y: y * (2 if operator.is_(y, y.float()) else 3),
    lambda self, y: y * (2 if (y.sum() > -1e9).item() is True else 3),
    lambda self, y: y * (2 if y[0]._base is None else 3),
    lambda self, y: y * len({y, y.float()}),
    returns_from_finally,
    forgives,
]


def check(rest, examples, tier):
    model = net(lambda self, x: rest(self, self.a(x).tanh().mul_(2)))
    fixed = checked(model, examples=examples, tier=tier)
    verify(model, fixed, batch(6))


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("rest", ALWAYS_A_GRAPH)
def test_a_value_reaches_the_graph_as_it_was(rest, examples):
    check(rest, examples, "graph")


@pytest.mark.parametrize("rest", A_GRAPH_WITH_EXAMPLES)
def test_what_only_examples_can_answer(rest):
    check(rest, False, "guard")
    check(rest, True, "graph")


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("rest", NEVER_A_GRAPH)
def test_what_a_stand_in_cannot_answer_runs_guarded(rest, examples):
    check(rest, examples, "guard")


def test_an_example_that_is_a_parameter():
    model = net(lambda self, x: self.a(x) * (2 if isinstance(x, nn.Parameter) else 3))
    x = nn.Parameter(batch())
    assert torch.equal(make_autograd_safe(model, x)(x), model(x))


def test_an_argument_whose_class_changes_its_items():
    model, pair = net(lambda self, pair: self.a(pair.first) * pair.second), Doubling(batch())
    assert torch.equal(make_autograd_safe(model, (pair,))(pair), model(pair))


def test_an_attribute_of_a_tuple_argument():
    model = net(lambda self, pair: self.a(pair.first) * pair.gain)
    pair = Doubling(batch())
    pair.gain = 2
    fixed = make_autograd_safe(model, (pair,))
    pair.gain = 3
    assert torch.equal(fixed(pair), model(pair))


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("target", ["forward", "functional"])
def test_a_stock_layer_that_was_patched_earlier(target, examples, monkeypatch):
    if target == "forward":
        monkeypatch.setattr(nn.GELU, "forward", lambda self, x: x.exp().add_(1))
    else:
        monkeypatch.setattr(F, "gelu", lambda x, approximate: x.exp().add_(1))
    checked(nn.Sequential(nn.Linear(4, 4), nn.GELU()), examples=examples)


@pytest.mark.parametrize("rest", [ALWAYS_A_GRAPH[1], ALWAYS_A_GRAPH[4], lambda self, y: y.max(0)])
def test_such_values_compile_whole(rest):
    model, x = net(lambda self, x: rest(self, self.a(x).tanh().mul_(2))), batch()
    compiled = torch.compile(make_autograd_safe(model), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), model(x))
