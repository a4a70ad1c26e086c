import linecache
import os
import pickle
import shutil
import subprocess
import textwrap

import pytest
import torch
from helpers import ROOT, batch
from programs import load

from fx_inplace_fix import UsageError, analyze, verify
from fx_inplace_fix.backends.source import files
from fx_inplace_fix.backends.source.files import write_changes
from fx_inplace_fix.backends.source.fixes import Edit, Fix, Outcome
from fx_inplace_fix.backends.source.patch import Patch

HEAD = """\
import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.relu = nn.ReLU(inplace=True)
        self.tail = nn.Sequential(nn.Tanh(), nn.ELU(1.0, True))

    def half(self, t):
        return t.mul_(0.5)

    def forward(self, x, flag=False):
"""


def source_with(body):
    return HEAD + textwrap.indent(body, " " * 8) + "\n"


def patched(path, examples=True):
    """Applies the patch, checks the result, and returns the new bytes."""
    original, x = load(path), batch()
    patch = analyze(original, x if examples else None).source_patch
    assert patch.left == {}
    write_changes(patch.changes)
    model = load(path)
    for flag in (False, True):
        verify(original, model, (x, flag))
    assert analyze(model, x).patch() == ""
    return path.read_bytes()


H = "h = self.a(x).tanh()\n"
EDITS = {
    "comment stays": (H + "h += x  # skip\nreturn h", "h += x", "h = h + x"),
    "brackets are added": (H + "h *= x + 1\nreturn h", "h *= x + 1", "h = h * (x + 1)"),
    "brackets are kept": (H + "h -= (x\n      - 1)\nreturn h", "h -= (x", "h = h - (x"),
    "two statements on a line": (
        H + "h -= x - 1; y = h\nreturn y",
        "h -= x - 1",
        "h = h - (x - 1)",
    ),
    "method": ("return self.a(x).norm(dim=1).div_(4)", "div_", "div"),
    "method on its own line": ("return (self.a(x)\n    .exp()\n    .div_(4))", "div_", "div"),
    "method as a statement": (H + "h.mul_(x)\nreturn h", "h.mul_(x)", "h = h.mul(x)"),
    "functional flag": (
        H + "return F.relu(h, inplace=True)",
        "h, inplace=True",
        "h, inplace=False",
    ),
    "layer flag": (H + "return self.relu(h)", "ReLU(inplace=True", "ReLU(inplace=False"),
    "layer in a Sequential": ("return self.tail(self.a(x))", "1.0, True", "1.0, False"),
    "item assignment": (H + "h[0] = 0\nreturn h", "h[0] = 0", "h = h.clone()\n        h[0] = 0"),
    "body on the line of its if": (
        H + "if x.dim(): h[0] = 0\nreturn h",
        "h[0] = 0",
        "h = h.clone(); h[0] = 0",
    ),
    "view is read": (H + "view = h.T\nh += x\nreturn view", "x).tanh()", "x).tanh().clone()"),
    "argument is written": ("y = self.a(x)\nx.mul_(2)\nreturn y", "self.a(x)", "self.a(x.clone())"),
    "slices of one tensor": (
        "h = self.a(x)\nh[:, :2] *= h[:, 2:]\nreturn h",
        "*= h[:, 2:]",
        "*= h[:, 2:].clone()",
    ),
    # In place, a float64 operand leaves the result in float32.
    "wider operand": (H + "h += x.double()\nreturn h", "h += x", "h = h.clone()\n        h += x"),
    # Another use of the layer relies on its write.
    "shared layer": (
        "y = self.a(x)\nself.relu(y)\nreturn self.relu(y.tanh())",
        "y.tanh())",
        "y.tanh().clone())",
    ),
    # Another call from the line relies on its write.
    "shared method": (
        "y = self.a(x)\nself.half(y)\nreturn self.half(y.exp())",
        "y.exp()",
        "y.exp().clone()",
    ),
    # The line also extends a list, which another name holds.
    "line also extends a list": (
        "def grow(a, b):\n    a += b\n    return a\nn = [1]\ngrow(n, [2])\n"
        "return grow(self.a(x).tanh(), x) * len(n)",
        "x).tanh()",
        "x).tanh().clone()",
    ),
    "loop also extends a list": (
        "n = [1]\nfor a, b in (n, [2]), (self.a(x).tanh(), x):\n    a += b\nreturn a * len(n)",
        "x).tanh()",
        "x).tanh().clone()",
    ),
    # Other code looks at the flag, or at an attribute of the tensor.
    "flag is read": (H + "return self.relu(h) * self.relu.inplace", "relu(h)", "relu(h.clone())"),
    "tensor has an attribute": (
        H + "h.gain = 2\ng = h.gain\nh += x\nreturn h * g",
        "x).tanh()",
        "x).tanh().clone()",
    ),
    # Branches that the trace did not take read the written tensor.
    "branch reads the operand": (
        H + "y = self.relu(h)\nreturn y + h if flag else y",
        "y = self",
        "h = h.clone()\n        y = self",
    ),
    "argument on one arm": (
        "h = x if flag else self.a(x).exp()\nh += 1\nreturn h",
        "exp()",
        "exp().clone()",
    ),
    "argument on one branch": (
        "if not flag:\n    x = self.a(x).exp()\nx += 1\nreturn x",
        "exp()",
        "exp().clone()",
    ),
    "alias on one arm": (
        H + "old = h if flag else x\nh += x\nreturn h + old",
        "x).tanh()",
        "x).tanh().clone()",
    ),
    "split": (
        "h = self.a(x)\na, b = h.split([1, 3], 1)\nb *= 2\nreturn h",
        "split([1, 3], 1)",
        "tensor_split([1], 1)",
    ),
    "unbind": (
        "h = self.a(x)\nrows = h.unbind(1)\nrows[0].mul_(2)\nreturn h",
        "h.unbind(1)",
        "tuple(h.select(1, i) for i in range(h.size(1)))",
    ),
    "indices of sort": (
        "values, order = self.a(x).sort()\norder.zero_()\nreturn values",
        "order.zero_()",
        "order = order.clone()\n        order.zero_()",
    ),
}


@pytest.mark.parametrize("examples", [True, False], ids=["examples", "bare"])
@pytest.mark.parametrize(("body", "old", "new"), EDITS.values(), ids=EDITS)
def test_the_edit_is_minimal_and_right(body, old, new, examples, tmp_path):
    body = body if examples else body.replace("x.dim()", "not None")
    path = tmp_path / "model.py"
    path.write_text(source_with(body))
    assert patched(path, examples).decode() == source_with(body).replace(old, new)


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        ("kept = (lambda t: lambda: t)(h)", "kept()"),
        ("kept = lambda t=h: t", "kept()"),
        ("kept = h.mul", "kept(2)"),
        ("kept = iter([h])", "next(kept)"),
        ("kept = (t for t in [h])", "next(kept)"),
        ("kept = [[[[[h]]]]]", "kept[0][0][0][0][0]"),
        ("kept = [None] * 999 + [h]", "kept[-1]"),
        ("kept = h.detach().numpy()", "float(kept.sum())"),
    ],
    ids=["closure", "default", "method", "iterator", "generator", "nested", "long list", "array"],
)
def test_a_write_stays_where_a_branch_not_taken_can_see_it(keep, read, tmp_path):
    path = tmp_path / "model.py"
    path.write_text(source_with(f"{H}{keep}\nh += x\nreturn h + {read} if flag else h"))
    assert b"h += x" in patched(path)


@pytest.mark.parametrize("holder", ["STACK", "self.stack"])
def test_a_write_stays_where_a_global_or_an_attribute_holds_it_for_a_while(holder, tmp_path):
    path = tmp_path / "model.py"
    body = f"{H}{holder}.append(h)\nh += x\nold = {holder}.pop()\nreturn h + old if flag else h"
    source = source_with(body).replace("self.a = ", "self.stack = []\n        self.a = ")
    path.write_text(source + "STACK = []\n")
    assert b"h += x" in patched(path)


def test_a_write_stays_where_an_exception_handler_can_see_it(tmp_path):
    path = tmp_path / "model.py"
    body = "old = h\ntry:\n    h += x\n    return [h][flag]\nexcept IndexError:\n    return old"
    path.write_text(source_with(H + body))
    assert b"h += x" in patched(path)


def test_out_becomes_a_copy(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(source_with("y = torch.empty_like(x)\ntorch.exp(self.a(x), out=y)\nreturn y"))
    assert b"y.copy_(torch.exp(self.a(x)))" in patched(path)


def test_a_forward_that_cannot_be_traced(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(source_with(H + "if h.sum() < 99 and x.numpy().any():\n    h += x\nreturn h"))
    assert b"h = h + x" in patched(path)


BODY = H + "é = 'ñ'; h += x  # größe\ng = h.exp()\ng[0] = 0\nreturn g"
FIXED = BODY.replace("h += x", "h = h + x").replace("g[0] = 0", "g = g.clone()\ng[0] = 0")
FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
    "form feed": lambda text: text.replace("\n\nclass", "\n\f\nclass").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my models").mkdir()
    path, expected = tmp_path / "my models" / "the model.py", FORMS[form](source_with(FIXED))
    path.write_bytes(FORMS[form](source_with(BODY)))
    if shutil.which("git"):
        diff = bytes(analyze(load(path), batch()).source_patch)
        subprocess.run(["git", "apply"], input=diff, check=True, capture_output=True)
        assert path.read_bytes() == expected
        path.write_bytes(FORMS[form](source_with(BODY)))
    assert patched(path) == expected


def test_a_model_without_source_gets_its_report_and_a_plain_statement():
    namespace = {}
    exec(compile(source_with(H + "h += x\nreturn h"), "<stdin>", "exec"), namespace)
    report = analyze(namespace["Model"]())
    assert "<stdin>:18" in str(report)
    assert report.patch() == "# Not patched: <stdin>:18: there is no source file to patch.\n"


def test_what_cannot_be_patched_is_listed_with_the_reason(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(source_with("h = self.a(x)\nself.a.weight.detach().mul_(2)\nreturn h"))
    assert (
        "model.py:18: no edit is provably right"
        in analyze(load(path), batch().requires_grad_()).patch()
    )


def changes_for(path):
    path.write_text(source_with(H + "h += x\nreturn h"))
    return analyze(load(path)).source_patch.changes


def test_the_mode_is_kept_and_a_link_stays_a_link(tmp_path):
    real, link = tmp_path / "real.py", tmp_path / "link.py"
    real.touch(0o750)
    link.symlink_to(real)
    write_changes(changes_for(link))
    assert (
        link.is_symlink()
        and real.stat().st_mode & 0o777 == 0o750
        and "h = h + x" in real.read_text()
    )


def test_a_file_that_changed_is_refused(tmp_path):
    first, second = changes_for(tmp_path / "a.py"), changes_for(tmp_path / "b.py")
    (tmp_path / "b.py").write_text("# edited")
    with pytest.raises(UsageError, match="has changed since it was read"):
        write_changes(first + second)
    assert (tmp_path / "a.py").read_bytes() == first[0].before


def test_a_read_only_file_is_refused(tmp_path):
    (change,) = changes_for(tmp_path / "a.py")
    change.path.chmod(0o444)
    with pytest.raises(UsageError, match="read-only"):
        write_changes([change])
    assert change.path.read_bytes() == change.before


def test_a_hard_link_gets_the_edit_too(tmp_path):
    changes = changes_for(tmp_path / "a.py")
    os.link(tmp_path / "a.py", tmp_path / "b.py")
    write_changes(changes)
    assert (tmp_path / "b.py").read_bytes() == changes[0].after


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    ("folder", "name", "applied_in"),
    [("lib", "model.py", "lib"), ("runs", "../lib/model.py", "."), (".", "link.py", ".")],
    ids=["same folder", "sibling folder", "link"],
)
def test_git_takes_the_names_in_the_diff(folder, name, applied_in, tmp_path, monkeypatch):
    for part in "lib", "runs":
        (tmp_path / part).mkdir()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    path = tmp_path / "lib" / "model.py"
    path.write_text(source_with(H + "h += x\nreturn h"))
    (tmp_path / "link.py").symlink_to(path)
    monkeypatch.chdir(tmp_path / folder)
    diff = bytes(analyze(load(tmp_path / folder / name)).source_patch)
    assert (b"# Apply this patch in" in diff) == (folder != applied_in)
    subprocess.run(["git", "apply"], input=diff, cwd=tmp_path / applied_in, check=True)
    assert "h = h + x" in path.read_text()


def test_a_model_from_a_cell_gets_a_diff_and_no_file(monkeypatch):
    name, text, namespace = "<cell-7>", source_with(H + "h += x\nreturn h"), {}
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    exec(compile(text, name, "exec"), namespace)
    report = analyze(namespace["Model"]())
    assert "+        h = h + x" in report.patch()
    with pytest.raises(UsageError, match="is not a file"):
        write_changes(report.source_patch.changes)


def test_each_hazard_has_its_own_fix(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(source_with(H + "h += x\ng = h.exp()\ng[0] = 0\nreturn g"))
    report = analyze(load(path))
    patch = report.source_patch
    fixes = [patch.fix_for(hazard) for hazard in report.hazards]
    assert [fix.description for fix in fixes] == [
        "Compute `h` out of place.",
        "Copy `g` before it is written.",
    ]
    assert [
        [(x.sign, x.number, x.text.strip()) for x in patch.changed_lines(f)] for f in fixes
    ] == [
        [("-", 18, "h += x"), ("+", 18, "h = h + x")],
        [("+", 20, "g = g.clone()")],
    ]


def test_patches_from_several_processes_add_up(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(source_with(H + "h += x\nh = h.exp()\nif flag:\n    h *= 2\nreturn h"))
    patches = [analyze(load(path), (batch(), flag)).source_patch for flag in (False, True)]
    (change,) = Patch.merged(pickle.loads(pickle.dumps(patch)) for patch in patches).changes
    assert change.after.count(b"h = h + x") == change.after.count(b"h = h * 2") == 1


def test_a_fix_that_clashes_with_another_is_left_out(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(source_with(H + "h += x\nreturn h"))
    patch = analyze(load(path)).source_patch
    (edit,) = patch.outcomes[0].fix.edits
    rival = Fix("Subtract.", (Edit(edit.file, edit.start, edit.end + 1, "-= "),))
    both = Patch.merged([patch, Patch((Outcome(None, None, rival),))])
    assert both.changes == patch.changes and "overlaps" in both.left[None]


def test_all_or_none(tmp_path, monkeypatch):
    changes, replace = changes_for(tmp_path / "a.py") + changes_for(tmp_path / "b.py"), os.replace

    def full_disk(source, target):
        if target.name == "b.py":
            raise OSError("no space left")
        replace(source, target)

    monkeypatch.setattr(files.os, "replace", full_disk)
    with pytest.raises(OSError, match="no space"):
        write_changes(changes)
    assert [change.path.read_bytes() for change in changes] == [c.before for c in changes]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.py", "b.py"]


def test_an_installed_package_is_never_edited(tmp_path):
    (tmp_path / "site-packages").mkdir()
    path = tmp_path / "site-packages" / "model.py"
    with pytest.raises(UsageError, match="make_autograd_safe"):
        write_changes(changes_for(path))
    patch = analyze(load(path)).patch()
    assert "Use make_autograd_safe(model)" in patch and "+        h = h + x" in patch


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_whole_zoo_is_patched(tmp_path):
    path = tmp_path / "patterns.py"

    def patterns():
        namespace = {"__name__": "patterns"}
        exec(compile(path.read_bytes(), path, "exec"), namespace)
        torch.manual_seed(0)
        return [pattern() for pattern in namespace["PATTERNS"]]

    shutil.copy(ROOT / "models_zoo/patterns.py", path)
    originals = patterns()
    for position, original in enumerate(originals):
        write_changes(analyze(patterns()[position], original.inputs()).source_patch.changes)
    for original, model in zip(originals, patterns()):
        assert analyze(model, model.inputs()).hazards == []
        verify(original, model, model.inputs())
