"""The conversion script tells its story in order, on a small stand-in for the full-size models."""

import importlib.util
import sys

import pytest
from helpers import ROOT
from torch import nn

from models_zoo.founding.xnor import binarised

pytest.importorskip("torchvision")


def small():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8, 2))


@pytest.mark.parametrize("form", [[], ["--nodes"]], ids=["code", "nodes"])
def test_failure_then_diff_then_proof_within_100_columns(form, monkeypatch, capsys, tmp_path):
    spec = importlib.util.spec_from_file_location(
        "convert", ROOT / "scripts/convert_torchvision.py"
    )
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    subject = script.Subject("Small", small, 4, "binary weights", lambda: binarised(small()), "")
    monkeypatch.setattr(script, "SUBJECTS", {"small": subject})
    monkeypatch.setattr(sys, "argv", ["convert", "--save", str(tmp_path), *form])
    script.main()

    output = capsys.readouterr().out
    parts = ["already train", "RuntimeError", "+++ after", "equal.", "Summary", "trains, verified"]
    assert sorted(parts, key=output.index) == parts
    assert max(map(len, output.splitlines())) <= 100
    assert ("call_module[" in output) == bool(form)
    assert ".div(" in (tmp_path / "small.founding.after.py").read_text()
