"""`%%diagnose`, in a real Jupyter kernel."""

import os
from dataclasses import dataclass

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

MODEL = """\
import torch
def block(x):
    h = x.relu()
    h += x
    return h
x = torch.ones(2, requires_grad=True)
"""


@dataclass
class Cell:
    number: int
    error: str | None
    text: str
    """All that the notebook shows below the cell."""


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    kernels = manager.KernelManager(transport="ipc", ip=str(folder / "socket"))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder)}
    kernels.start_kernel(cwd=folder, env=environment)
    client = kernels.client()

    def run(code):
        shown = []

        def collect(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain", ""))

        reply = client.execute_interactive(code, output_hook=collect, timeout=200)["content"]
        return Cell(reply["execution_count"], reply.get("evalue"), "".join(shown))

    try:
        client.start_channels()
        client.wait_for_ready(timeout=200)
        assert run("%load_ext fx_inplace_fix").error is None
        yield run
    finally:
        client.stop_channels()
        kernels.shutdown_kernel(now=True)


def test_a_cell_that_fails_shows_its_hazard_and_its_error(run_cell):
    model = run_cell(MODEL)
    cell = run_cell("%%diagnose\nblock(x).sum().backward()")
    assert "modified by an inplace operation" in cell.error
    assert f"Cell {model.number}, line 4" in cell.text and "h += x" in cell.text


def test_lines_count_the_magic_and_blank_lines(run_cell):
    run_cell(MODEL)
    cell = run_cell("%%diagnose --keep-going\n\n\ny = x.exp()\ny *= 2\ny.sum().backward()")
    assert cell.error is None and f"Cell {cell.number}, line 5" in cell.text


def test_a_model_from_a_cell_gets_its_patch(run_cell):
    run_cell(MODEL)
    assert "+    h = h + x" in run_cell("%%diagnose --fix\nblock(x).sum().backward()").text


def test_variables_the_value_and_the_report_are_kept(run_cell):
    run_cell(MODEL)
    cell = run_cell("%%diagnose report\nloss = x.sum()\nloss.backward()\n6 * 7")
    assert "No hazards found" in cell.text and cell.text.endswith("42")
    assert run_cell("report.hazards, loss.item()").text == "([], 2.0)"


@pytest.mark.parametrize("code", ["x + 1", "x.sum().backward(); 1 / 0"], ids=["idle", "fails"])
def test_a_cell_that_does_not_train_is_not_cleared(run_cell, code):
    run_cell(MODEL)
    text = run_cell(f"%%diagnose\n{code}").text
    assert "Not examined" in text and "No hazards found" not in text
