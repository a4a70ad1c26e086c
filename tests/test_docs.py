"""The manual's examples run, and its output is the real output."""

import re

import pytest
from helpers import ROOT, run_python

from fx_inplace_fix import Cause, Kind

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.py").write_text(blocks(PAGES[0], "python")[0])
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, folder):
    (folder / "example.py").write_text("\n".join(blocks(page, "python")))
    result = run_python("example.py", cwd=folder)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("block", [b for page in PAGES for b in blocks(page, "console")])
def test_console_output_is_real(block, folder):
    command, _, expected = block.partition("\n")
    arguments = command.removeprefix("$ fx-inplace-fix").split()
    assert run_python("-m", "fx_inplace_fix", *arguments, cwd=folder).stdout == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./]+)[#)]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_kind_and_cause_is_explained():
    text = (ROOT / "docs/causes.md").read_text("utf-8")
    assert [name for name in (*Kind, *Cause) if f"`{name}`" not in text] == []
