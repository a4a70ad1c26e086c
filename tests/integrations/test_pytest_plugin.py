"""`pytest --inplace-hazards`, in a pytest of its own."""

import re

import pytest
from helpers import run_python

pytestmark = pytest.mark.slow

TESTS = """\
import unittest

import pytest
import torch


def saved():
    return torch.ones(2, requires_grad=True).exp()


def wrong_gradient(y):
    y.data.mul_(2)
    y.sum().backward()


@pytest.fixture
def output():
    return saved()


def test_healthy():
    saved().sum().backward()


@pytest.mark.parametrize("time", [1, 2])
def test_silent(time):
    wrong_gradient(saved())


def test_saved_in_a_fixture(output):
    wrong_gradient(output)


class Classic(unittest.TestCase):
    def test_in_a_class(self):
        wrong_gradient(saved())


@pytest.mark.allow_inplace_hazards
def test_exempt():
    wrong_gradient(saved())


def test_expects_the_error():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved().add_(1).sum().backward()


def test_raises():
    y = saved()
    y -= 1
    y.sum().backward()
"""


@pytest.fixture
def run_pytest(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def invoke(tests, *options):
        (tmp_path / "test_model.py").write_text(tests)
        plugin = "-p", "fx_inplace_fix.integrations.pytest_plugin"
        return run_python(
            "-m", "pytest", "--strict-markers", *plugin, *options, cwd=tmp_path
        ).stdout

    return invoke


@pytest.mark.parametrize("options", [(), ("-p", "xdist", "-n", "1")], ids=["alone", "xdist"])
def test_a_silently_wrong_gradient_fails_its_test(run_pytest, options):
    output = run_pytest(TESTS, "--inplace-hazards", *options)
    assert re.findall(r"^FAILED \S+::(\S+)", output, re.MULTILINE) == [
        "test_silent[1]",
        "test_silent[2]",
        "test_saved_in_a_fixture",
        "test_in_a_class",
        "test_raises",
    ]
    assert "5 failed, 3 passed" in output and "y.data.mul_(2)" in output
    error = "".join(re.findall(r"^E .*", output, re.MULTILINE))
    assert "test_model.py:8" in error and "test_model.py:51" in error


def test_without_the_option_torch_is_not_imported(run_pytest):
    test = """\
import pytest, sys

@pytest.mark.allow_inplace_hazards
def test_modules():
    assert "torch" not in sys.modules
"""
    assert "1 passed" in run_pytest(test)
