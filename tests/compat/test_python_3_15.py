"""Models that use what Python 3.15 has added. Older Pythons cannot parse them, so they are text."""

import sys
import textwrap

import pytest
import torch
from helpers import batch, checked, gradients, loss_of, run_python, tier_of
from programs import load

from fx_inplace_fix import analyze, make_autograd_safe, verify
from fx_inplace_fix.backends.source.files import write_changes

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

TEMPLATE = """\
import torch
from torch import nn
{top}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        {init}

    def forward(self, x, option={default}):
{body}
"""
RESIDUAL = "h = self.a(x).tanh()\nh += self.b(x)\n"


def written(tmp_path, body, top="", init="", default=None):
    path, body = tmp_path / "model.py", textwrap.indent(body, " " * 8)
    path.write_text(TEMPLATE.format(top=top, init=init, default=default, body=body))
    return path


FEATURES = {
    "lazy import": {
        "top": "lazy import torch.nn.functional as F",
        "body": RESIDUAL + "return F.gelu(h)",
    },
    "lazy from": {
        "top": "lazy from torch.nn.functional import relu_",
        "body": "return relu_(self.a(x).tanh())",
    },
    "frozendict of settings": {
        "init": "self.config = frozendict(gain=2.0)",
        "body": RESIDUAL + 'return h * self.config["gain"] * self.config.get("other", 3)',
    },
    "frozendict of layers": {
        "init": "self.heads = frozendict(first=self.a)",
        "body": RESIDUAL + 'return self.heads["first"](h)',
    },
    "frozendict as the output": {"body": RESIDUAL + "return frozendict(h=h)['h']"},
    "sentinel": {
        "top": 'MISSING = sentinel("MISSING")',
        "default": "MISSING",
        "body": RESIDUAL + "return h if option is MISSING else h * option",
    },
    "list of a generator": {"body": RESIDUAL + "return torch.cat(list(t * 2 for t in (h, x)))"},
    "unpacked in a list": {"body": RESIDUAL + "return torch.cat([*p for p in ([h], [x, h])])"},
    "unpacked in a dict": {"body": RESIDUAL + "return {**d for d in ({'h': h}, {'x': x})}"},
    "an alias that is unpacked": {
        "body": "h = self.a(x).tanh()\nkept = [*p for p in ([h],)]\nh += x\nreturn kept[0]"
    },
    "an alias that is unpacked in a dict": {
        "body": "h = self.a(x).tanh()\nkept = {**d for d in ({0: h},)}\nh += x\nreturn kept[0]"
    },
    "an alias in a frozendict": {
        "body": "h = self.a(x).tanh()\nkept = frozendict(h=h)\nh += x\nreturn kept['h']"
    },
}


@pytest.mark.parametrize("parts", FEATURES.values(), ids=FEATURES)
class TestEachFeature:
    @pytest.mark.parametrize("examples", [False, True])
    def test_it_gets_a_graph(self, parts, examples, tmp_path):
        checked(load(written(tmp_path, **parts)), examples=examples)

    def test_it_gets_a_patch(self, parts, tmp_path):
        path = written(tmp_path, **parts)
        original = load(path)
        write_changes(analyze(load(path), batch()).source_patch.changes)
        patched = load(path)
        patched.load_state_dict(original.state_dict())
        verify(original, patched, batch())


def test_a_lazy_import_on_a_path_that_does_not_run_stays_lazy(tmp_path):
    body = RESIDUAL + "return h if option is None else not_installed.attend(h)"
    model = load(written(tmp_path, body, top="lazy import not_installed"))
    verify(model, make_autograd_safe(model), batch())
    assert analyze(model, batch()).patch()


def test_a_change_behind_a_frozendict_reaches_the_next_call(tmp_path):
    init, body = "self.config = frozendict(gains=[2.0])", 'return h * self.config["gains"][0]'
    model, x = load(written(tmp_path, RESIDUAL + body, init=init)), batch()
    fixed = checked(model)
    before = fixed(x)
    fixed.config["gains"][0] = 4.0
    torch.testing.assert_close(fixed(x), before * 2)


def test_a_trial_leaves_a_tensor_in_a_frozendict_alone(tmp_path):
    init = "self.state = frozendict(calls=torch.zeros(()))"
    model = load(written(tmp_path, RESIDUAL + 'self.state["calls"].add_(1)\nreturn h', init=init))
    verify(model, make_autograd_safe(model, batch()), batch())
    assert analyze(model, batch()).hazards and model.state["calls"] == 0


def test_a_frozendict_as_argument_and_output(tmp_path):
    body = "x = x['x']\nx.mul_(2)\n" + RESIDUAL + "return frozendict(h=h)"
    model, x = load(written(tmp_path, body)), batch()
    examples = (frozendict(x=x.clone()),)  # noqa: F821
    assert analyze(model, examples).hazards
    fixed = make_autograd_safe(model, examples)
    verify(model, fixed, examples)
    assert torch.equal(examples[0]["x"], x)
    tier_of(fixed, frozendict(x=x.clone()))  # noqa: F821
    output, expected = fixed(*examples), model.a(x * 2).tanh() + model.b(x * 2)
    assert type(output) is type(examples[0])
    torch.testing.assert_close(
        gradients(loss_of(output["h"]), model), gradients(loss_of(expected), model)
    )


@pytest.mark.slow
def test_a_script_that_imports_torch_lazily_is_mended(tmp_path):
    path = written(tmp_path, RESIDUAL + "return h")
    script = "lazy import torch\nlazy from model import Model\n"
    (tmp_path / "train.py").write_text(script + "Model()(torch.ones(4)).sum().backward()\n")
    done = run_python("-m", "fx_inplace_fix", "run", "--fix", "--write", "train.py", cwd=tmp_path)
    assert done.returncode == 0 and "h = h + self.b(x)" in path.read_text(), done.stderr
