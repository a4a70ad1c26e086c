"""Random forwards that mix saving ops, views and writes, as source files."""

import importlib.util
import itertools
import sys

import torch
from hypothesis import strategies as st

# Every tensor is 4 x 4, so that any statement fits any variable.
FRESH = [
    "{a}.tanh()", "{a}.sigmoid()", "{a}.sin()", "{a} * {b}", "{a} + {b}", "{a} @ {b} / 4",
    "{a}.softmax(-1)", "F.silu({a})", "{a}.clone()", "self.fc({a}.double())", "{a} * self.scale",
    "{a} / ({b}.square() + 1)", "{a}.norm(dim=0).expand(4, 4) * 0.5",
    "torch.cat([{a}[:2], {b}[2:]])",
    "Square.apply({a})", "{a}.sort(0).values", "self.norm({a}.double())", "self.smooth({a})",
    "torch.zeros(4, 4, dtype=torch.float64)", "{a} * torch.rand(4)", "{a}.float().double()",
    "torch.zeros(4, 4, dtype=torch.float64, requires_grad=True)", "{a}.detach() * {b}",
]  # fmt: skip
ALIASES = [
    "{a}", "{a}.t()", "{a}.T", "{a}.contiguous()", "{a}.reshape(2, 8).reshape(4, 4)", "{a}[:]",
    "{a}.double()", "{a}.view_as({a})", "self.same({a})", "{a}.mul_(0.5)", "self.act({a})",
    "torch.stack([{a}, {b}]).unbind(0)[1]", "torch.cat([{a}, {b}], 1).chunk(2, 1)[0]",
    "Pass.apply({a})", "self.hooked({a}.double())", "Double.apply({a})",
]  # fmt: skip
WRITES = [
    "{a} += {b}.sin()", "{a} *= {b}.cos()", "{a} -= 0.25", "{a}.tanh_()", "{a}.sigmoid_()",
    "{a}.div_(2)", "{a}[0] = {b}[1].sin()", "{a}[:, 1:3] *= 0.5", "{a}[1:3].add_({b}[:2].cos())",
    "{a}[self.mask] = 0.5", "{a}.masked_fill_(self.mask, 0.1)", "{a}.copy_({b}.sin())",
    "{a}[:2] *= {a}[2:]", "self.act({a})", "F.elu({a}, inplace=True)", "{a}.fill_diagonal_(0.3)",
    "F.dropout({a}, 0.3, self.training, inplace=True)", "{a}.addcmul_({b}.sin(), {b}.cos())",
    "p, q = {a}.chunk(2); q *= p.sin()", "p, q = {a}.split(2, 1); p.tanh_(); {a} = {a} + q.sum()",
    "p = {a}.unbind(1); {a}.mul_(0.5); {a} = {a} * p[2]", "{a} += torch.ones(4)", "{a}.t_()",
    "torch.mul({b}.sin(), 2, out={a})", "self.scale.lerp_({a}.detach().double().mean(0), 0.1)",
    "with torch.no_grad(): {a}.mul_(0.9)", "{a}.data.add_(0.1)", "{a}.detach().mul_(1.1)",
    "with torch.no_grad(): self.scale.mul_(0.9)",
    "{a} = {a}.float(); {a} += {b}.cos(); {a} = {a}.double()",
]  # fmt: skip

TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x / 4

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / 2


class Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.hooked, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.act = nn.ELU(inplace=True)
        self.smooth, self.same = nn.Tanh(), nn.Identity()
        self.register_buffer("scale", torch.rand(4) + 0.5)
        self.register_buffer("mask", torch.rand(4, 4) < 0.3)
        self.double()
        self.hooked.register_full_backward_hook(lambda *_: None)

    def forward(self, x):
        v0 = self.fc(x)
{body}
        return {outputs}
"""


@st.composite
def programs(draw):
    names, lines = ["x", "v0"], []
    for _ in range(draw(st.integers(2, 9))):
        group = draw(st.sampled_from([FRESH, FRESH, ALIASES, WRITES, WRITES]))
        # Recent variables are the likeliest, so that saves and writes meet.
        a, b = (draw(st.sampled_from([*names[-2:], *names[-2:], *names])) for _ in range(2))
        line = draw(st.sampled_from(group)).format(a=a, b=b)
        if group is not WRITES:
            names.append(f"v{len(names) - 1}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    outputs = draw(st.lists(st.sampled_from(names[1:]), max_size=2)) + [f"{names[-1]} * v0"]
    body = "\n".join(" " * 8 + line for line in lines)
    return TEMPLATE.format(body=body, outputs=", ".join(outputs) + ",")


_numbers = itertools.count()


def load(path):
    """A fresh `Model` from the file, with the same weights each time."""
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(f"program_{next(_numbers)}", path)
    )
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    sys.modules.pop(module.__name__, None)
    torch.manual_seed(0)
    return module.Model()


def two_calls(model, inputs):
    """The outputs and the written arguments of two calls, before any backward."""
    torch.manual_seed(1)
    arguments = [tensor.clone() for tensor in inputs]
    return [tensor for x in arguments for tensor in (*model(x), x)]


def loss_of(tensors):
    weights = torch.linspace(-1, 2, 16, dtype=torch.float64).view(4, 4)
    return sum((tensor * weights.roll(shift)).sum() for shift, tensor in enumerate(tensors))
