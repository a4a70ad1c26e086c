import json
import pickle
import sys
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
import torch
from helpers import Residual, batch, comment_at, net
from programs import load
from rich.console import Console
from torch import nn

from fx_inplace_fix import Place, Report, analyze, diagnose
from fx_inplace_fix.ir.hazard import HazardLog, Unexamined
from fx_inplace_fix.report.picture import pictures_of

SOURCE = """\
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        größe = "幅"; out = x.exp()
        out += 1
        return out
"""
EXPECTED = """\
error[overwritten]: `add_` overwrites a tensor that `exp` saved for backward
 --> a,b.py:6:28
6 |         größe = "幅"; out = x.exp()
  |                             ------- saved here
 --> a,b.py:7:9
7 |         out += 1
  |         ^^^^^^^^ written here
  = tensor: result of exp
  = help: Rewrite this op out of place (`x = x + y`, `inplace=False`), or clone the tensor before
          the write. `make_autograd_safe(model)` does this without an edit.
  = fix: {description}
7 -         out += 1
7 +         out = out + 1

Found 1 hazard.
Tier: graph."""


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    path = tmp_path / "a,b.py"
    path.write_text(SOURCE, encoding="utf-8")
    return analyze(load(path), batch().requires_grad_())


def description(report):
    return report.source_patch.fix_for(report.hazards[0]).description


def test_text(report):
    assert str(report) == EXPECTED.format(description=description(report))


def test_each_format_shows_the_hazards_own_fix(report):
    (hazard,) = json.loads(report.to_json())["hazards"]
    lines = [(line["line"], line["sign"], line["text"].strip()) for line in hazard["fix"]["lines"]]
    assert hazard["fix"]["safe"] and lines == [(7, "-", "out += 1"), (7, "+", "out = out + 1")]
    assert "7 +         out = out + 1" in Page(report.to_html()).text


def test_a_report_shows_the_fixes_of_another_process(report):
    hazards, patch = pickle.loads(pickle.dumps((report.hazards, report.source_patch)))
    assert "out = out + 1" in str(Report(hazards, patch=patch))


def test_json(report):
    document = json.loads(report.to_json())
    (hazard,) = document["hazards"]
    assert (document["schema_version"], document["tier"]) == (1, "graph")
    assert (hazard["kind"], hazard["cause"], hazard["writer"]) == (
        "overwritten",
        "inplace-op",
        "add_",
    )
    assert (hazard["saved_at"]["line"], hazard["saved_at"]["column"]) == (6, 28)


def test_github(report):
    (line,) = report.to_github().splitlines()
    assert line.startswith("::error file=a%2Cb.py,line=7,col=9,title=") and "%0Asaved at" in line


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", ["<script>", "[bold]", "a&amp;b\\n", 'x"y', "%0A::error"])
def test_a_layers_name_stays_text_everywhere(name):
    model = nn.Sequential()
    model.add_module(name, nn.Tanh())
    model.append(nn.ReLU(inplace=True))
    report = analyze(model)
    console = Console(force_terminal=True, width=200, record=True)
    with console.capture():
        console.print(report)
    assert name in str(report) and name in report.diff()
    assert name in json.loads(report.to_json())["hazards"][0]["tensor"]
    assert name.replace("%", "%25") in report.to_github()
    page = Page(report.to_html())
    assert (
        "script" not in page.tags
        and f"{name} (Tanh)" in page.text
        and f"output of {name}" in page.text
    )


def test_markup_and_control_characters_do_not_reach_the_terminal():
    model = nn.Sequential()
    model.add_module("[bold]\x1b[2J", nn.Tanh())
    model.append(nn.ReLU(inplace=True))
    console = Console(width=200)
    with console.capture() as captured:
        console.print(analyze(model))
    assert "output of [bold]\\x1b[2J" in captured.get()


def test_the_page_is_self_contained_and_a_notebook_shows_the_same(report):
    page = Page(report.to_html())
    assert page.tags.count("svg") == 2 and page.links == [] and "Graph diff" in page.text
    assert report._repr_html_() in report.to_html()


def test_a_picture_marks_saver_aliases_write_and_repair():
    def forward(self, x):
        h = self.a(x).tanh()
        h.T[0].mul_(2)
        return h

    report = analyze(net(forward))
    pictures = pictures_of(report.hazards[0], report.traces)
    before = [role for _, role in pictures.before.nodes(data="role") if role]
    assert before == ["saver", "alias", "alias", "write"]
    assert "repair" in dict(pictures.after.nodes(data="role")).values()


def test_a_changed_flag_is_marked_as_the_repair():
    report = analyze(net(lambda self, x: nn.functional.relu(self.a(x).tanh(), inplace=True)))
    after = pictures_of(report.hazards[0], report.traces).after
    assert after.nodes["relu"] == {"label": "relu(inplace=False)", "role": "repair"}


def test_a_picture_stays_small_in_a_large_model():
    report = analyze(nn.Sequential(*(Residual() for _ in range(200))))
    pictures = pictures_of(report.hazards[0], report.traces)
    assert len(pictures.before) < 10 and len(pictures.after) < 10


def test_an_observed_hazard_has_a_picture():
    with pytest.raises(RuntimeError), diagnose() as report:
        Residual()(batch()).sum().backward()
    assert Page(report.to_html()).tags.count("svg") == 1 and report.tier is None


def test_without_the_extra_the_page_says_what_to_install(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert "install the picture extra" in Page(report.to_html()).text


def test_a_clean_report():
    report = analyze(nn.Linear(4, 4), torch.ones(4))
    assert str(report) == "No hazards found.\nTier: graph."
    assert report.diff() == report.patch() == report.to_github() == ""


def test_a_report_follows_its_log_until_it_is_closed(report):
    log = HazardLog()
    live = Report(log)
    assert live.hazards == []
    log.add(report.hazards[0])
    assert live.hazards == report.hazards
    live.close()
    log.skip(Unexamined("a thread", "Join it."))
    live.hazards.clear()
    assert live.hazards == report.hazards and live.complete


@pytest.mark.parametrize("show", [str, Report.to_json, Report.to_github, Report.to_html])
def test_what_was_not_examined_is_never_an_all_clear(show):
    report = Report([], unexamined=[Unexamined("compiled code", "Run it eagerly.")])
    shown = show(report)
    assert "compiled code" in shown and "Run it eagerly." in shown
    assert "No hazards found" not in shown and not report.complete


def test_text_wraps_at_the_terminals_width(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    assert max(map(len, str(report).splitlines())) <= 60
    assert str(report).split() == EXPECTED.format(description=description(report)).split()


@pytest.mark.parametrize("marker", ["git", "workspace"])
def test_annotation_paths_start_at_the_repositorys_root(report, tmp_path, monkeypatch, marker):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    if marker == "git":
        (tmp_path / ".git").mkdir()
    else:
        monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    (tmp_path / "scripts").mkdir()
    monkeypatch.chdir(tmp_path / "scripts")
    assert report.to_github().startswith("::error file=a%2Cb.py,")


def test_a_report_does_not_change_after_its_block_and_backward_still_names_both_lines():
    with diagnose() as report:
        loss = Residual()(batch()).sum()
    shown = str(report)
    with pytest.raises(RuntimeError, match=r"saved .*helpers.py.*\n.*written .*helpers.py"):
        loss.backward()
    assert report.hazards == [] and str(report) == shown


def test_a_possible_hazard_is_no_error(report):
    possible = Report([replace(report.hazards[0], possible=True)])
    assert str(possible).startswith("possible[") and "Found 1 possible hazard." in str(possible)
    assert possible.to_github().startswith("::warning ")


def test_the_diff_is_also_offered_as_python(report):
    changed = [line for line in report.diff(as_code=True).splitlines()[2:] if line[0] in "+-"]
    assert "exp.add_(1)" in changed[0] and "exp.add(1)" in changed[1]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 4),
            nn.Tanh(),
            nn.Dropout(0.5, inplace=True),  # made
        )

    def forward(self, x):
        return self.layers(x)


def observed(model):
    with pytest.raises(RuntimeError), diagnose() as report:
        model(batch()).sum().backward()
    return report


@pytest.mark.parametrize("examine", [analyze, observed])
def test_a_layer_in_a_sequential_is_shown_with_the_line_that_made_it(examine):
    report = examine(Stack())
    (hazard,) = report.hazards
    assert "made" in comment_at(hazard.layer.made_at) and "layer layers.2 made here" in str(report)


def test_a_place_in_a_notebook_names_its_cell(monkeypatch):
    compiler = pytest.importorskip("IPython.core.compilerop").CachingCompiler()
    file = compiler.cache("x = 1\ny = 2\nz = 3\n", 7)
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(compile=compiler))
    assert str(Place(file, 3)) == "Cell 7, line 3" and str(Place("a.py", 3)) == "a.py:3"
