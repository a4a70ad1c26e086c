"""One command mends the two founding reports that are written as ordinary scripts."""

import runpy
import shutil
import sys

import pytest
import torch
from helpers import ROOT, VERSION_ERROR, run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def copy(name):
        return shutil.copyfile(ROOT / "models_zoo/founding" / name, tmp_path / "train.py")

    return copy


def fix(script, *options):
    command = "-m", "fx_inplace_fix", "run", "--fix", "--write", *options, script.name
    return run_python(*command, cwd=script.parent)


def run(script):
    return runpy.run_path(str(script), run_name="__main__")


def test_srgan_is_mended_safely_and_learns_the_same(copy_of):
    script = copy_of("srgan_script.py")
    with pytest.raises(RuntimeError, match=VERSION_ERROR):
        run(script)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        expected = run(script)
    result = fix(script)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "backward(inputs=list(generator.parameters()))" in script.read_text()
    actual = run(script)
    for name in ("generator", "critic"):
        torch.testing.assert_close(actual[name].state_dict(), expected[name].state_dict())


def test_the_feature_volume_is_detached_only_on_request(copy_of, capsys):
    script = copy_of("feature_volume_script.py")
    before, detach = script.read_text(), "model.volume = model.volume.detach()"
    shown = fix(script)
    assert shown.returncode == 1 and script.read_text() == before
    assert detach in shown.stdout + shown.stderr and "self.volume" in shown.stdout + shown.stderr
    result = fix(script, "--unsafe-fixes")
    assert result.returncode == 0, result.stdout + result.stderr
    assert detach in script.read_text() and "retain_graph" not in script.read_text()
    run(script)
    assert "frame 5: loss" in capsys.readouterr().out
