"""Random forwards that mix saving ops, views and writes, as source files."""

import functools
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
    # Custom Functions.
    "square({a})", "Keep.apply({a}, self.is_oracle)", "Both.apply({a})[0]", "Both.apply({a})[1]",
    # Calls that give tuples.
    "{a}.max(1, keepdim=True).values * {b}", "torch.var_mean({a}, 0)[0] * {b}",
    "{a}.topk(4, 1)[0]", "self.cell({a}.double(), ({b}.double(), x))[1]",
    "self.cell({a}.double())[0]", "self.attend(x, x, {a}.double())[1]", "self.gru({a}.double())[0]",
    "{a}[torch.where(self.mask[0] | True)[0]]",
    # Sparse and NumPy-backed tensors.
    "torch.sparse.mm(self.sparse, {a}.double())", "({a} * self.mask).to_sparse().to_dense()",
    "{a} * self.table", "torch.from_numpy(np.full((4, 4), 0.5))",
    # A hook that keeps a tensor, and another thread.
    "self.watched({a})", "self.watched({a}) * self.kept[0]", "self.in_thread(lambda: {a}.tanh())",
]  # fmt: skip
ALIASES = [
    "{a}", "{a}.t()", "{a}.T", "{a}.contiguous()", "{a}.reshape(2, 8).reshape(4, 4)", "{a}[:]",
    "{a}.double()", "{a}.view_as({a})", "self.same({a})", "{a}.mul_(0.5)", "self.act({a})",
    "torch.stack([{a}, {b}]).unbind(0)[1]", "torch.cat([{a}, {b}], 1).chunk(2, 1)[0]",
    "Pass.apply({a})", "self.hooked({a}.double())", "Double.apply({a})",
    "self.in_thread(lambda: {a}.t())",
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
    "self.table.mul_(0.9)", "self.sparse.mul_(0.9)", "{a}.detach().numpy()[0] *= 0.5",
    "self.in_thread(lambda: {a}.mul_(0.5))", "p, q = Both.apply({a}); p *= 2; {a} = p * q",
    "p, q = {a}.sort(1); p *= 2; {a} = p + q",
]  # fmt: skip

# A model gets only the parts that its forward names, which keeps each program cheap.
PARTS = {
    "hooked": "nn.Linear(4, 4); self.hooked.register_full_backward_hook(lambda *_: None)",
    "watched": "nn.Tanh(); self.watched.register_forward_hook(lambda *a: self.kept.append(a[2]))",
    "norm": "nn.BatchNorm1d(4)",
    "act": "nn.ELU(inplace=True)",
    "smooth": "nn.Tanh()",
    "same": "nn.Identity()",
    "cell": "nn.LSTMCell(4, 4)",
    "gru": "nn.GRU(4, 4)",
    "attend": "nn.MultiheadAttention(4, 1)",
    "sparse": "torch.eye(4, dtype=torch.float64).roll(1, 0).to_sparse()",
    "table": "torch.from_numpy(np.linspace(0.5, 1.5, 4))",
}

TEMPLATE = """\
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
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


class Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, copies):
        ctx.x = x.clone() if copies else x
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x.cos(), None


class Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        sine, cosine = x.sin(), x.cos()
        ctx.save_for_backward(sine, cosine)
        return sine, cosine

    @staticmethod
    def backward(ctx, of_sine, of_cosine):
        sine, cosine = ctx.saved_tensors
        return of_sine * cosine - of_cosine * sine


square = Square.apply


class Model(nn.Module):
    is_oracle = False

    def __init__(self):
        super().__init__()
        self.fc, self.kept = nn.Linear(4, 4), []
{parts}
        self.register_buffer("scale", torch.rand(4) + 0.5)
        self.register_buffer("mask", torch.rand(4, 4) < 0.3)
        self.double()

    def train_step(self, inputs):
        arguments = [tensor.clone() for tensor in inputs]
        outputs = [tensor for x in arguments for tensor in (*self(x), x)]
        sum(tensor.sum() for tensor in outputs + self.kept).backward()

    def in_thread(self, work):
        def run(grad_enabled):
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy)
            with torch.set_grad_enabled(grad_enabled), hooks if self.is_oracle else nullcontext():
                return work()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run, torch.is_grad_enabled()).result()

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
    return program_of(lines, outputs)


def program_of(lines, outputs):
    """The source of a model whose forward has these statements, after `v0 = self.fc(x)`."""
    body = "\n".join(" " * 8 + line for line in lines)
    used = (name for name in PARTS if f"self.{name}" in body)
    parts = "\n".join(f"        self.{name} = {PARTS[name]}" for name in used)
    return TEMPLATE.format(parts=parts, body=body, outputs=", ".join(outputs) + ",")


_numbers = itertools.count()


@functools.lru_cache(maxsize=4)
def _compiled(source, path):
    return compile(source, path, "exec")


def load(path):
    """A fresh `Model` from the file, with the same weights each time."""
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(f"program_{next(_numbers)}", path)
    )
    exec(_compiled(path.read_bytes(), path), vars(module))
    sys.modules.pop(module.__name__, None)
    torch.default_generator.manual_seed(0)
    return module.Model()


def two_calls(model, inputs):
    """The outputs, the written arguments and what hooks kept, of two calls before any backward."""
    torch.default_generator.manual_seed(1)
    arguments = [tensor.clone() for tensor in inputs]
    return [tensor for x in arguments for tensor in (*model(x), x)] + model.kept


def loss_of(tensors):
    weights = torch.linspace(-1, 2, 16, dtype=torch.float64).view(4, 4)
    return sum((tensor * weights.roll(shift)).sum() for shift, tensor in enumerate(tensors))
