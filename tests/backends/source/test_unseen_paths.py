"""An edit must keep the results of paths and callers that no trace has run.

Each program has a `Model` with a hazard, and a `probe(x)` that uses the code in another way. The
patch is made from `Model()(x)` alone.
"""

import sys
import textwrap

import pytest
import torch
from helpers import batch, gradients, loss_of

from fx_inplace_fix import analyze
from fx_inplace_fix.backends.source.files import write_changes

HEAD = """\
import numpy as np
import torch
import torch as th
import torch.nn.functional as F
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
"""
FLAGGED = "def probe(x):\n    return Model()(x, True)\n"


def run_file(path):
    namespace = {"__name__": path.stem}
    exec(compile(path.read_bytes(), path, "exec"), namespace)
    torch.manual_seed(0)
    return namespace


def probed(path):
    probe, x = run_file(path)["probe"], batch()
    with torch.no_grad():
        return probe(x), x


def trained(path):
    model = run_file(path)["Model"]()
    return gradients(loss_of(model(batch())), model)


def check_patch(tmp_path, program, examples=True):
    """Patches `program`, checks both uses of it, and returns its new text."""
    path = tmp_path / "model.py"
    program = textwrap.dedent(program)
    path.write_text(HEAD + program + ("" if "def probe" in program else FLAGGED))
    before = probed(path)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        expected = trained(path)
    patch = analyze(run_file(path)["Model"](), batch() if examples else None).source_patch
    assert patch.changes and not patch.left, str(patch)
    write_changes(patch.changes)
    torch.testing.assert_close(probed(path), before, check_stride=True)
    torch.testing.assert_close(trained(path), expected)
    return path.read_text()


def forward(body, extra=""):
    head = "class Model(Base):\n    def forward(self, x, flag=False):\n"
    lines = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    return f"{textwrap.dedent(extra)}\n{head}{lines}\n"


H = "h = self.a(x).tanh()\n"
ALIASES = {
    "function of torch": H + "v = torch.flatten(h, 1) if flag else x\nh += x\nreturn h, v",
    "cast": H + "v = x\nif flag:\n    v = h.float()\nh += x\nreturn h, v",
    "identity layer": H + "v = nn.Identity()(h) if flag else x\nh += x\nreturn h, v",
    "dropout in eval": H + "v = F.dropout(h, 0.5, False) if flag else x\nh += x\nreturn h, v",
    "list": H + "kept = []\nif flag:\n    kept += [h]\nh += x\nreturn h, kept",
    "alias of a list": H + "a = []\nb = a\nif flag:\n    a.append(h)\nh += x\nreturn h, b",
    "list in a list": H + "a = [[]]\nif flag:\n    a[0].append(h)\nh += x\nreturn h, a",
    "dict": H + "d = {}\nif flag:\n    d.update(old=h)\nh += x\nreturn h, d",
    "dict item": H + "d = {}\nif flag:\n    d['old'] = h\nh += x\nreturn h, d",
    "attribute": H + "if flag:\n    self.old = h\nh += x\nreturn h, getattr(self, 'old', x)",
    "setattr": H + "if flag:\n    setattr(self, 'v', h)\nh += x\nreturn h, getattr(self, 'v', x)",
    "walrus": H + "v = x\nif flag and (v := h[:1]) is None:\n    pass\nh += x\nreturn h, v",
    "short circuit": H + "v = flag and [h] or [x]\nh += x\nreturn h, v",
    "loop with no turns": H + "v = x\nfor _ in range(flag):\n    v = h\nh += x\nreturn h, v",
    "while": H + "v = x\nwhile flag:\n    v, flag = h, False\nh += x\nreturn h, v",
    "handler": H + "try:\n    v = [x][flag]\nexcept IndexError:\n    v = h\nh += x\nreturn h, v",
    "match": H + "v = x\nmatch flag:\n    case True:\n        v = h\nh += x\nreturn h, v",
    "comprehension": H + "v = [h[i] for i in range(flag)]\nh += x\nreturn h, v",
    "pieces": H + "v = w = x\nif flag:\n    v, w = h.chunk(2, 1)\nh += x\nreturn h, v, w",
    "earlier turn": (
        "outs = []\nh = self.a(x).tanh()\nfor _ in range(2):\n    h += x\n"
        "    if flag:\n        outs.append(h)\nreturn h, outs"
    ),
    "nested function": (
        H + "kept = []\ndef keep():\n    kept.append(h)\nif flag:\n    keep()\n"
        "h += x\nreturn h, kept"
    ),
    "argument by an early branch": "h = x\nif not flag:\n    h = self.a(x).exp()\nh += 1\nreturn h",
    "argument by no turns": "for _ in range(1 - flag):\n    x = self.a(x).exp()\nx += 1\nreturn x",
    "waiting operand": H + "return (h if flag else x) + h.mul_(2)",
    "one tensor at two indices": (
        "outs = [self.a(x).tanh()]\nouts.append(outs[0] if flag else x * 2)\n"
        "outs[0] += x\nreturn outs"
    ),
    "written through the old name": (H + "y = h.add_(1)\nif flag:\n    h.mul_(2)\nreturn y"),
    "numpy": H + "v = h.numpy() if flag else np.ones(1)\nh += x\nreturn h + float(v.sum())",
}
TYPES = {
    "double on a branch": H + "y = x\nif flag:\n    y = x.double()\nh += y\nreturn h",
    "number on a branch": ("h = 0 if flag else self.a(x).tanh()\nh += x\nh[0] = 1\nreturn h"),
    "transposed on a branch": (
        "h = self.a(x[:2].repeat(2, 1))\nif flag:\n    h = h.T\nh = h.tanh()\n"
        "h.masked_fill_(h > 0.1, 0)\nreturn h"
    ),
    "slice that is returned": "h = self.a(x).tanh()[:, :2]\nh += 1\nreturn h",
    "slice that is made contiguous": (
        "h = self.a(x).tanh()[:, :2]\nh *= 2\ny = h.contiguous()\ny += 1\nreturn y * 1, h * 1"
    ),
}


@pytest.mark.parametrize("name", ALIASES | TYPES)
def test_another_path_keeps_its_result(name, tmp_path):
    check_patch(tmp_path, forward((ALIASES | TYPES)[name]))


CALLERS = {
    "helper that keeps": forward(
        H + "kept = []\nif flag:\n    keep(kept, h)\nh += x\nreturn h, kept",
        "def keep(into, t):\n    into.append(t)",
    ),
    "helper that hands back": forward(
        H + "v = pick(h, flag)\nh += x\nreturn h, v",
        "def pick(t, same):\n    return t if same else t * 2",
    ),
    "helper that caches": forward(
        "h = make(self, x, flag)\nh += x\nreturn h, getattr(self, 'last', x)",
        """
        def make(owner, x, flag):
            h = owner.a(x).tanh()
            if flag:
                owner.last = h
            return h
        """,
    ),
    "second caller": forward(
        "return shift(self.a(x).tanh())",
        """
        def shift(t):
            t += 1
            return t

        def probe(x):
            shift(t=x)
            return x
        """,
    ),
    "caller of a caller": forward(
        "return outer(self.a(x).tanh())",
        """
        def shift(t):
            t += 1
            return t

        def outer(t):
            return shift(t)

        def probe(x):
            y = x * 2
            alias = outer
            alias(y)
            return y
        """,
    ),
    "caller through map": forward(
        "return shift(self.a(x).tanh())",
        """
        def shift(t):
            t += 1
            return t

        def probe(x):
            rows = [x * 2, x * 3]
            list(map(shift, rows))
            return rows
        """,
    ),
    "caller with an array": forward(
        "return blank(self.a(x).tanh())",
        """
        def blank(t):
            t[0] = 0
            return t

        def probe(x):
            return torch.from_numpy(blank(np.ones((2, 2))))
        """,
    ),
    "caller with a wider operand": forward(
        "return shift(self.a(x).tanh(), x)",
        """
        def shift(t, by):
            t += by
            return t

        def probe(x):
            return shift(x * 2, x.double())
        """,
    ),
    "caller with other strides": forward(
        "return mask(self.a(x).tanh())",
        """
        def mask(t):
            return t.masked_fill_(t > 0.1, 0)

        def probe(x):
            return mask((x * 2).T)
        """,
    ),
    "caller under autocast": forward(
        "h = self.a(x).tanh()\nh += x\nreturn h",
        """
        def probe(x):
            with torch.autocast("cpu"):
                return Model()(x)
        """,
    ),
    "block in another model": """
        class Shift(nn.Module):
            def forward(self, t):
                t += 1
                return t

        class Model(Base):
            def __init__(self):
                super().__init__()
                self.shift = Shift()

            def forward(self, x):
                return self.shift(self.a(x).tanh())

        class Other(Base):
            def __init__(self, block=Shift):
                super().__init__()
                self.blocks = nn.ModuleList(block() for _ in range(2))

            def forward(self, x):
                h = self.a(x)
                return sum(block(h) for block in self.blocks) + h

        def probe(x):
            return Other()(x)
    """,
    "layer in a subclass": """
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.act = nn.ReLU(inplace=True)

            def forward(self, x):
                return self.act(self.a(x).tanh())

        class Sub(Model):
            def forward(self, x):
                h = self.a(x)
                self.act(h)
                return h

        def probe(x):
            return Sub()(x)
    """,
    "layer in another method": """
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.head = nn.Sequential(nn.ReLU(True), nn.Linear(4, 4))

            def forward(self, x):
                return self.head(self.a(x).tanh())

            def both(self, x):
                h = self.a(x)
                return self.head(h), h

        def probe(x):
            return Model().both(x)
    """,
    "layer of a class": """
        class Model(Base):
            act = nn.ReLU(inplace=True)

            def forward(self, x):
                return self.act(self.a(x).tanh())

        def probe(x):
            Model.act(x)
    """,
    "container that is filled later": """
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential()
                for index in range(2):
                    self.net.add_module(str(index), nn.Linear(4, 4))
                self.net.append(nn.Tanh())

            def forward(self, x, flag=False):
                h = self.net(x)
                h += x
                return h
    """,
    "layer that is an identity in another setup": """
        class Model(Base):
            def __init__(self, plain=False):
                super().__init__()
                self.act = nn.Identity() if plain else nn.Tanh()

            def forward(self, x):
                h = self.a(x)
                y = self.act(h)
                y += 1
                return y + h

        def probe(x):
            return Model(True)(x)
    """,
}
UNPATCHABLE = ["layer that is an identity in another setup"]


@pytest.mark.parametrize("name", [name for name in CALLERS if name not in UNPATCHABLE])
def test_another_caller_keeps_its_result(name, tmp_path):
    check_patch(tmp_path, CALLERS[name])


DOUBTS = {
    "identity in another setup": (CALLERS[UNPATCHABLE[0]], "`h` may read the write"),
    "number by default": (
        forward("by = 1.0 if flag else x\ny = self.a(x) * by\nx.mul_(2)\nreturn y"),
        "`by` may not always be a tensor",
    ),
    "none on a branch": (
        forward(
            "w = None if flag else x[0]\ny = F.layer_norm(self.a(x), (4,), w)\nx.mul_(2)\nreturn y"
        ),
        "`w` may not always be a tensor",
    ),
    "layers that are run one by one": (
        """
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(True))

            def forward(self, x):
                return self.net(x)

            def features(self, x):
                outs = []
                for layer in self.net:
                    x = layer(x)
                    outs.append(x)
                return outs
        """,
        "`outs` may read the write",
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_an_edit_that_is_in_doubt_is_unsafe_and_says_why(name, tmp_path):
    program, reason = DOUBTS[name]
    path = tmp_path / "model.py"
    path.write_text(HEAD + textwrap.dedent(program))
    patch = analyze(run_file(path)["Model"](), batch()).source_patch
    assert patch.left and reason in str(patch)
    write_changes(patch.with_unsafe().changes)
    assert any(gradient is not None for gradient in trained(path))


def test_a_caller_in_another_file_counts(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "decode.py").write_text(
        "from model import shift as move\n\ndef decode(h):\n    move(h)\n    return h"
    )
    helper = "def shift(t):\n    t += 1\n    return t"
    assert "t += 1" in check_patch(tmp_path, forward("return shift(self.a(x).tanh())", helper))


@pytest.mark.parametrize(
    "operand",
    ["torch.from_numpy(np.linspace(0, 1, 4))", "torch.ones(4, dtype=torch.float64)"],
    ids=["numpy", "dtype"],
)
def test_a_wider_constant_keeps_the_write_without_examples(operand, tmp_path):
    program = forward(H + "h += WIDE\nreturn self.b(h)", f"WIDE = {operand}")
    assert "h += WIDE" in check_patch(tmp_path, program, examples=False)


def test_strides_stay_without_examples(tmp_path):
    body = "h = self.a(x).tanh().T\nh.masked_fill_(h > 0.1, 0)\nreturn h.T.view(-1) * 1"
    assert "masked_fill_" in check_patch(tmp_path, forward(body), examples=False)


PLAIN = {
    "a branch that only reads": (
        H + "if flag:\n    print(h.mean().item(), h.shape)\nh += x\nreturn h",
        "h = h + x",
    ),
    "results that are collected": (
        "outs = []\nfor _ in range(2):\n    h = self.a(x).tanh()\n    h += x\n    outs.append(h)\n"
        "return outs",
        "h = h + x",
    ),
    "an item of a list": (
        "outs = [self.a(x).tanh(), self.b(x).tanh()]\nouts[1] += outs[0]\nreturn outs",
        "outs[1] = outs[1] + outs[0]",
    ),
    "an item of a dict": (
        "losses = {'a': self.a(x).tanh()}\nlosses['a'] *= 2\nreturn losses",
        "losses['a'] = losses['a'] * 2",
    ),
    "a legacy constructor": (H + "h += torch.Tensor([1.0]) if flag else x\nreturn h", "h = h + ("),
    "a norm": ("h = self.a(x)\nh /= h.norm(dim=-1, keepdim=True)\nreturn h", "h = h / h.norm("),
    "a mask after softmax": (
        "p = self.a(x).softmax(-1)\np.masked_fill_(x > 0, 0)\nreturn p",
        "p = p.masked_fill(",
    ),
    "a chain": (
        "h = self.a(x).abs()\nh.sqrt_().mul_(2).tanh_()\nreturn h",
        "h = h.sqrt_().mul(2).tanh_()",
    ),
    "torch under another name": (
        "h = self.a(x).exp()\nth.relu_(h)\nreturn h",
        "h = th.relu(h)",
    ),
    "a slice": (H + "h[:, :2] *= 2\nreturn h", "h = h.clone()\n        h[:, :2] *= 2"),
    "writes in a loop": (
        H + "for i in range(3):\n    h[i, i] = 0\nreturn h",
        "h = h.clone()\n        for i in range(3):",
    ),
    "a write after a loop of layers": (
        "h = x * 1\nfor layer in (self.a, self.b):\n    h = layer(h).tanh()\n"
        "F.relu(h[:, :2], True)\nreturn h",
        "h = h.clone()\n        F.relu(",
    ),
}


@pytest.mark.parametrize("examples", [True, False], ids=["examples", "bare"])
@pytest.mark.parametrize("name", PLAIN)
def test_caution_does_not_spoil_the_plain_edit(name, examples, tmp_path):
    body, expected = PLAIN[name]
    text = check_patch(tmp_path, forward(body), examples)
    assert expected in text and text.count("clone") == expected.count("clone")


def test_a_copy_goes_to_the_caller_that_reads_on(tmp_path):
    body = H + "y = shift(h)\nreturn y, self.b(h)"
    text = check_patch(tmp_path, forward(body, "def shift(t):\n    t += 1\n    return t * 2"))
    assert "h = h.clone()\n        y = shift(h)" in text


def test_a_layer_that_writes_its_callers_tensor_again_and_again(tmp_path):
    program = """
        class Model(Base):
            def __init__(self):
                super().__init__()
                self.act = nn.ReLU(inplace=True)

            def forward(self, x, flag=False):
                x += self.a.bias
                for _ in range(3):
                    x = self.act(x)
                return x
    """
    assert "x = x.copy_(self.act(x.clone()))" in check_patch(tmp_path, program)


UNIT = """
    class Unit(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, t, flag=False):
            {first}
            t = self.fc(t)
            return t.tanh()

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.units = nn.ModuleList(Unit() for _ in range(2))
            self.first = Unit()

        def forward(self, x, flag=False):
            h = self.first(x, flag)
            x.mul_(2)
            for unit in self.units:
                h = unit(h)
            return h
"""


def test_a_shared_layer_is_spared_its_callers_copy(tmp_path):
    text = check_patch(tmp_path, UNIT.format(first="pass"))
    assert "self.first(x.clone(), flag)" in text and text.count("clone") == 1


def test_a_layer_that_may_write_its_argument_gets_the_tensor_itself(tmp_path):
    text = check_patch(tmp_path, UNIT.format(first="if flag: t[0] = 1"))
    assert "self.fc(t.clone())" in text


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("h = self.unit(x)\nh[0] = 0\nreturn h", "h = h.clone()"),
        ("h = self.unit(x)\nv = h.T\nh[0] = 0\nreturn v", "self.unit(x).clone()"),
        ("h = self.unit(x)\nx.mul_(2)\nreturn h", "self.unit(x.clone())"),
    ],
    ids=["result", "result with a view", "operand"],
)
def test_an_installed_layer_is_not_edited(body, expected, tmp_path, monkeypatch):
    package = tmp_path / "site-packages"
    package.mkdir()
    unit = textwrap.dedent(UNIT.format(first="pass")).partition("class Model")[0]
    (package / "installed_unit.py").write_text(HEAD + unit)
    monkeypatch.syspath_prepend(package)
    monkeypatch.delitem(sys.modules, "installed_unit", raising=False)
    setup = """
        from installed_unit import Unit

        class Base(nn.Module):
            def __init__(self):
                super().__init__()
                self.unit = Unit()
    """
    assert expected in check_patch(tmp_path, forward(body, setup))
