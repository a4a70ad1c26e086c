"""Patches from a real run, for writes in losses, hooks and loop code."""

import textwrap
from importlib.util import module_from_spec, spec_from_file_location

import pytest
import torch

from fx_inplace_fix.backends.source.files import write_changes
from fx_inplace_fix.examine.diagnosis import diagnosis

HEAD = """\
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid())
data = torch.randn(3, 2, 4)
kept = []
"""
SCRIPTS = {
    "write at module level": (
        """
        for x in data:
            score = model(x)
            score -= 0.5
            score.square().mean().backward()
        """,
        "score = score - 0.5",
    ),
    "global that a function reads": (
        """
        def log():
            kept.append(old.detach().clone())

        for x in data:
            score = old = model(x)
            score -= 0.5
            log()
            score.square().mean().backward()
        """,
        "model(x).clone()",
    ),
    "loss whose caller reads on": (
        """
        def margin(scores):
            scores[:, 0] = 0
            return scores.square().sum()

        for x in data:
            scores = model(x)
            loss = margin(scores)
            kept.append(scores.detach())
            loss.backward()
        """,
        "scores = scores.clone()\n    loss = margin(scores)",
    ),
    "loss whose caller does not": (
        """
        def margin(scores):
            scores[:, 0] = 0
            return scores.square().sum()

        for x in data:
            margin(model(x)).backward()
        """,
        "scores = scores.clone()\n    scores[:, 0] = 0",
    ),
    "forward hook": (
        """
        def steer(module, args, output):
            for column in 0, 1:
                output[:, column] += 1

        model[1].register_forward_hook(steer)
        for x in data:
            model(x).square().mean().backward()
        """,
        "output[:, column] += 1\n    return output",
    ),
    "forward hook with a method": (
        """
        def scale(module, args, output):
            output.mul_(2)

        model[1].register_forward_hook(scale)
        for x in data:
            model(x).square().mean().backward()
        """,
        "output.mul_(2)\n    return output",
    ),
    "refilled buffer": (
        """
        staging, total = torch.empty(2, 4), 0
        for x in data:
            staging.copy_(x)
            total += model(staging).sum()
        total.backward()
        """,
        "model(staging.clone())",
    ),
    "cache that a second call extends": (
        """
        class Cached(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("keys", torch.zeros(3, 2, 4))

            def forward(self, x, step):
                self.keys[step] = model(x)
                return (self.keys[: step + 1] * model(x)).sum()

        cached = Cached()
        sum(cached(x, step) for step, x in enumerate(data)).backward()
        """,
        "self.keys[: step + 1].clone()",
    ),
    "two models": (
        """
        critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True))
        for x in data:
            critic(model(x)).sum().backward()
        """,
        "nn.ReLU(inplace=False)",
    ),
    "piece beside its siblings": (
        """
        def gated(x):
            gate, value = model[0](x).chunk(2, 1)
            gate *= 2
            return gate * value

        sum(model[2](gated(x).repeat(1, 2)).sum() for x in data).backward()
        """,
        "gate = gate * 2",
    ),
    "tensor on ctx beside a refused write": (
        """
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.x = x  # kept
                return x.sin()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.x.cos()

        h = model(data) * 2
        y = Sine.apply(h)
        h.chunk(2, 1)[0].add_(1)
        (y + h).sum().backward()
        """,
        "Sine.apply(h.clone())",
    ),
    "running sum": (
        """
        total = 0
        for x in data:
            total += model(x).sum()
            total = total.sigmoid()
        total.backward()
        """,
        "total = total + model(x).sum()",
    ),
}


def execute(path):
    script = module_from_spec(spec_from_file_location("script", path))
    exec(compile(path.read_bytes(), path, "exec"), vars(script))
    return [weight.grad for weight in script.model.parameters()], script.kept


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_patched_script_gets_the_true_gradients(name, tmp_path):
    script, edit = SCRIPTS[name]
    path = tmp_path / "train.py"
    source = HEAD + textwrap.dedent(script)
    # The oracle copies every saved tensor, and takes pieces that PyTorch lets it write.
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        path.write_text(source.replace(".chunk(", ".tensor_split(").replace("  # kept", " * 1"))
        expected = execute(path)
    path.write_text(source)
    with diagnosis(keep_going=True) as report:
        execute(path)
    assert not report.source_patch.left, report.patch()
    write_changes(report.source_patch.changes)
    assert edit in path.read_text(), report.patch()
    torch.testing.assert_close(execute(path), expected)
