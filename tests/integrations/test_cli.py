"""`check`, `diff` and `fix`, on targets of every kind."""

import json
import sys

import pytest
from click.testing import CliRunner
from helpers import run_python

from fx_inplace_fix.integrations.cli.main import main

MODELS = """\
from torch import nn

print("loading")


class Net(nn.Module):
    def __init__(self, width, broken=True):
        super().__init__()
        self.embed, self.broken = nn.Embedding(2, width), broken

    def forward(self, ids, scale=None):
        out = self.embed(ids).tanh()
        if self.broken:
            out *= 2
        return out

    def encode(self, ids):
        return self.embed(ids).exp().neg_()

    @classmethod
    def small(cls):
        return cls(2)


def build():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True))


def loss(scores):
    return scores.exp().sub_(1)


def sized(classes):
    return Net(3)


def scaled(x, times: int):
    return x.exp() * len(range(times)) * (type(times) is int or 1 / 0)


instance = Net(3)
partly = __import__("functools").partial(Net, 3)
"""
HALF_TRACEABLE = """\
import torch

weight = torch.ones(4, requires_grad=True)


def forward(x):
    h = (x * weight).tanh()
    FIRST
    if h.sum() > -100:
        h = h.relu()
        h += x
    return h
"""


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Runs a command in this process, in a folder with models."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "nets.py").write_text(MODELS)
    (tmp_path / "failing.py").write_text("import torch\nimport no_such_package\n")
    (tmp_path / "train.py").write_text("import sys\nsys.exit(7)\n")

    def invoke(line):
        try:
            return CliRunner().invoke(main, line.split(), catch_exceptions=False)
        finally:
            for name in list(sys.modules):
                if name.partition(".")[0] in ("nets", "pkg", "train"):
                    del sys.modules[name]

    return invoke


@pytest.mark.parametrize(
    ("target", "status"),
    [
        ("nets.py:Net -a 4", 1),
        ("nets.py:Net -a width=4 -a broken=False", 0),
        ("nets:Net -a 4 -i 2x3:int64 -i scale=1:float64:grad", 1),
        ("nets.py:build", 1),
        ("nets.py:instance --eval", 1),
        ("nets.py:loss -i 3:grad", 1),
        ("nets.py:Net.small", 1),
        ("nets.py:partly", 1),
        ("nets.py:sized -a 10", 1),
        ("nets.py:Net.encode -a 4 -i 3:long", 1),
        ("nets.py:instance.encode -i 3:long", 1),
        ("nets.py:scaled -i 3:grad -i 2", 0),
        ("nets.py:build -i 2x4 --device cpu", 1),
        ("torch.nn:Linear -a 2 -a 2 -i 2", 0),
    ],
)
def test_check(tool, target, status):
    result = tool(f"check {target} --format json")
    assert result.exit_code == status == len(json.loads(result.stdout)["hazards"])


def test_each_format_and_the_diff(tool):
    assert "^^^^^^^^ written here" in tool("check nets.py:instance").stdout
    assert tool("check nets.py:instance --format github").stdout.startswith(
        "::error file=nets.py,line=14"
    )
    assert tool("check nets.py:instance --format html").stdout.startswith("<!doctype html>")
    assert "target=mul]" in tool("diff nets.py:instance").stdout
    assert "= tanh.mul(2)" in tool("diff nets.py:instance --code").stdout
    clean = tool("diff nets.py:Net -a 4 -a False")
    assert (clean.exit_code, clean.stdout) == (0, "") and "nothing to repair" in clean.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check nets.py", "Write `file.py:Name`"),
        ("check absent.py:Net", "There is no file `absent.py`"),
        ("check absent.module:Net", "No module named 'absent'"),
        ("check nets.py:Nett", "Did you mean `Net`?"),
        ("check failing.py:Net", "failed at failing.py:2: ModuleNotFoundError"),
        ("check train.py:Net", "__main__"),
        ("check nets.py:Net", "--arg NAME=VALUE"),
        ("check nets.py:instance -a 3", "does not take these"),
        ("check nets.py:nn", "not callable"),
        ("check nets.py:build -i 2by4", "Write a shape"),
        ("check nets.py:build -i 2x4:float31", "Write a shape"),
        ("check nets.py:build -i 2x4:int64:grad", "cannot be made"),
        ("check nets.py:build -i 2x5", "fails on the example inputs"),
        ("check nets.py:sized", "builds a model, and lacks arguments"),
        ("check nets.py:sized -i 2x4", "builds a model, and lacks arguments"),
        ("check nets.py:build --device abacus", "cannot be used"),
        ("check nets.py:loss -i scores=3 -i scores=4", "given twice"),
        ("run --write train.py", "belongs to `--fix`"),
        ("run --fix --repair train.py", "Choose one"),
        ("run -m json.absent", "There is no module"),
        ("run absent.py", "There is no file"),
        ("run -m absent", "There is no module"),
    ],
)
def test_misuse_gets_one_message(tool, line, message):
    result = tool(line)
    assert result.exit_code == 2 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "command",
    ["check", "check --format json", "check --format github", "check --format html", "diff", "fix"],
)
def test_a_part_that_was_not_examined_is_no_all_clear(tool, command, tmp_path):
    (tmp_path / "nets.py").write_text(HALF_TRACEABLE.replace("FIRST", "pass"))
    result = tool(f"{command} nets.py:forward")
    assert result.exit_code == 3
    assert "--input" in result.output and "No hazards found" not in result.output


def test_fix_does_not_write_half_a_patch(tool, tmp_path):
    before = HALF_TRACEABLE.replace("FIRST", "h += x")
    (tmp_path / "nets.py").write_text(before)
    result = tool("fix nets.py:forward --write")
    assert result.exit_code == 1 and "Nothing was written" in result.stderr
    assert (tmp_path / "nets.py").read_text() == before


@pytest.mark.parametrize("command", ["check", "fix --write"])
def test_a_hazard_that_is_only_possible_is_neither_found_nor_edited(tool, command, tmp_path):
    result = tool(f"{command} nets.py:loss")
    assert result.exit_code == 3 and "1 possible hazard" in result.output
    assert (tmp_path / "nets.py").read_text() == MODELS


def test_a_file_that_parses_arguments_gets_its_defaults(tool, tmp_path):
    (tmp_path / "nets.py").write_text(
        f"import argparse\nargparse.ArgumentParser().parse_args()\n{MODELS}"
    )
    argv = list(sys.argv)
    assert tool("check nets.py:build").exit_code == 1 and sys.argv == argv


@pytest.mark.parametrize("folder", [".", "pkg", "pkg/models"])
def test_relative_imports_work_without_init_files(tool, folder, tmp_path, monkeypatch):
    (tmp_path / "pkg/models").mkdir(parents=True)
    (tmp_path / "pkg/parts.py").write_text(MODELS)
    (tmp_path / "pkg/models/top.py").write_text("from ..parts import build\n")
    monkeypatch.chdir(tmp_path / folder)
    assert tool(f"check {tmp_path}/pkg/models/top.py:build").exit_code == 1


@pytest.mark.slow
def test_fix_writes_a_file_that_can_be_imported_only_once(tool, tmp_path):
    once = "import sys\nassert not hasattr(sys, 'nets_is_loaded')\nsys.nets_is_loaded = True\n"
    (tmp_path / "nets.py").write_text(once + MODELS)
    try:
        assert tool("fix nets.py:build -i 2x4 --write").exit_code == 0
    finally:
        del sys.nets_is_loaded
    assert "inplace=True" not in (tmp_path / "nets.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["nets.py:build -i 2x4", "nets.py:build"])
def test_fix_prints_then_writes_then_has_nothing_left(tool, target, tmp_path):
    shown = tool(f"fix {target}")
    assert shown.exit_code == 1 and shown.stdout.startswith("--- a/nets.py\n")
    assert (tmp_path / "nets.py").read_text() == MODELS
    written = tool(f"fix {target} --write")
    assert written.exit_code == 0 and "Patched nets.py" in written.stderr
    again = tool(f"fix {target} --write")
    assert (again.exit_code, again.stdout) == (0, "")


@pytest.mark.slow
def test_fix_patches_a_file_that_the_target_imports(tool, tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__init__.py").touch()
    (tmp_path / "pkg/parts.py").write_text(MODELS)
    (tmp_path / "pkg/top.py").write_text("from .parts import Net\n")
    result = tool("fix pkg/top.py:Net -a 4 -i 3:long --write")
    assert result.exit_code == 0, result.output
    assert "out = out * 2" in (tmp_path / "pkg/parts.py").read_text()


@pytest.mark.slow
def test_fix_writes_nothing_if_the_patched_copy_differs(tool, tmp_path):
    reads_own_code = "return out * len(self.forward.__code__.co_names[3])"
    before = MODELS.replace("out *= 2", "out.mul_(2)").replace("return out", reads_own_code)
    (tmp_path / "nets.py").write_text(before)
    result = tool("fix nets.py:Net -a 4 -i 3:long --write")
    assert result.exit_code == 1 and "Output 0 differs" in result.stderr
    assert (tmp_path / "nets.py").read_text() == before


@pytest.mark.slow
def test_help_does_not_import_torch():
    result = run_python("-X", "importtime", "-m", "fx_inplace_fix", "check", "--help")
    assert result.returncode == 0 and "TARGET" in result.stdout and " torch" not in result.stderr
