"""Pieces that refuse writes are taken as ordinary views, of the same sizes for any length."""

import textwrap

import pytest
import torch
from helpers import gradients, loss_of
from programs import load

from fx_inplace_fix import analyze, make_autograd_safe
from fx_inplace_fix.backends.source.files import write_changes

HEAD = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.sizes, self.one = nn.Linear(4, 4), [1, 3], 1

    def forward(self, x):
        h = self.a(x)
"""
BODIES = {
    "iteration": "for row in h:\n    row *= 2\nreturn h",
    "enumerate": "for i, row in enumerate(h):\n    row *= i\nreturn h",
    "zip": "for scale, row in zip(self.sizes, h):\n    row *= scale\nreturn h",
    "list": "rows = list(h)\nrows[0] += 1\nreturn h",
    "unpacking": "first, *rest = h\nfirst += 1\nreturn h",
    "comprehension": "return [row.mul_(2) for row in h], h",
    "iteration of a result": "for row in h.view(-1, 2):\n    row *= 2\nreturn h",
    "unbind of a result": "a, b = h.view(-1, 2).unbind(dim=1)\na *= 2\nreturn h",
    "unbind as a function": "torch.unbind(h, 1)[0].mul_(2)\nreturn h",
    "chunk": "pieces = h.chunk(3)\npieces[1].mul_(2)\nreturn h, len(pieces) * pieces[-1]",
    "split by a size": "pieces = h.split(2)\npieces[1].mul_(2)\nreturn h, pieces[-1]",
    "split by a list": "a, b = torch.split(h, self.sizes, dim=1)\nb *= 2\nreturn h, a",
    "split by names": "a, b, c = h.split([self.one, 2, self.one], -1)\nb *= 2\nreturn h, a, c",
}


@pytest.mark.parametrize("name", BODIES)
def test_the_pieces_can_be_written_and_stay_the_same(name, tmp_path):
    path = tmp_path / "model.py"
    path.write_text(HEAD + textwrap.indent(BODIES[name], " " * 8))
    original = load(path)
    patch = analyze(original, torch.randn(6, 4)).source_patch
    assert not patch.left and "clone" not in str(patch)
    write_changes(patch.changes)
    model = load(path)
    for length in 4, 6, 7:
        x = torch.randn(length, 4)
        with torch.no_grad():
            expected = original(x)
        torch.testing.assert_close(model(x), expected)
    expected = gradients(loss_of(make_autograd_safe(original)(x)), original)
    torch.testing.assert_close(gradients(loss_of(model(x)), model), expected)
