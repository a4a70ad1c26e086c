"""The call that made a layer is found, however its `Sequential` was built."""

import re
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import batch
from programs import load

from fx_inplace_fix import analyze, verify
from fx_inplace_fix.backends.source.constructors import with_layer_places
from fx_inplace_fix.backends.source.files import write_changes
from fx_inplace_fix.backends.source.source import Source

# `nn.ReLU( True)`, with its extra space, marks the one harmful layer.
TEMPLATE = """\
from collections import OrderedDict
from torch import nn

{top}

class Model(nn.Module):
    def __init__(self, inplace=True):
        super().__init__()
        self.other = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True))
{body}

    def forward(self, x):
        return self.other(self.net(x))
"""
MAKE_LAYERS = """
def make_layers(config, squash):
    layers = []
    for width in config:
        linear = nn.Linear(4, width)
        if squash:
            layers += [linear, nn.Tanh(), nn.ReLU( True)]
        else:
            layers += [linear, nn.ReLU(True)]
    return nn.Sequential(*layers)
"""
SUBCLASS = """
class Unit(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.ReLU(True), nn.Tanh(), nn.ReLU( True))
"""
ADDED = """
class Unit(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.add_module("fc", nn.Linear(4, 4))
        self.add_module("first", nn.ReLU(True))
        self.add_module("tanh", nn.Tanh())
        self.add_module("second", nn.ReLU( True))
"""
WAYS = {
    "make_layers": (MAKE_LAYERS, "self.net = make_layers([4, 4], True)"),
    "subclass": (SUBCLASS, "self.net = Unit()"),
    "add_module": (ADDED, "self.net = Unit()"),
    "lists": (
        "",
        """
        layers = [nn.Linear(4, 4), nn.ReLU(True)]
        layers += [nn.Linear(4, 4), nn.Tanh(), nn.ReLU( True)]
        self.net = nn.Sequential(*layers)
        """,
    ),
    "append": (
        "",
        """
        layers = []
        for _ in range(2):
            layers.append(nn.Linear(4, 4))
            layers.append(nn.ReLU(True))
        layers.append(nn.Tanh())
        layers.append(nn.ReLU( True))
        self.net = nn.Sequential(*layers)
        """,
    ),
    "append to the container": (
        "",
        """
        self.net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), nn.Tanh())
        self.net.append(nn.ReLU( True))
        """,
    ),
    "ordered dict": (
        "",
        """
        self.net = nn.Sequential(OrderedDict([
            ("fc", nn.Linear(4, 4)), ("a", nn.ReLU(True)), ("t", nn.Tanh()), ("b", nn.ReLU( True)),
        ]))
        """,
    ),
    "variables": (
        "",
        """
        tanh = nn.Tanh()
        relu = nn.ReLU( True)
        self.net = nn.Sequential(nn.Linear(4, 4), tanh, relu)
        """,
    ),
    "nested": (
        "def unit():\n    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU( True))",
        "self.net = nn.Sequential(*[unit() for _ in range(2)], nn.Linear(4, 4), nn.ReLU(True))",
    ),
    "class as an argument": (
        "def unit(act=nn.ReLU):\n    return [nn.Linear(4, 4), nn.Tanh(), act( True)]",
        "self.net = nn.Sequential(*unit())",
    ),
    "partial": (
        "from functools import partial\nact = partial(nn.ReLU,  True)",
        "self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), act())",
    ),
    "class from a table": (
        "KINDS = {'relu': getattr(nn, 'ReLU')}",
        "self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), KINDS['relu'](inplace= True))",
    ),
    "choice": (
        "",
        """
        act = nn.ReLU( True) if inplace else nn.GELU()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), act)
        """,
    ),
}


def write_model(path, top, body):
    lines = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    path.write_text(TEMPLATE.format(top=top, body=lines))
    return path.read_text()


def patched(path):
    original = load(path)
    patch = analyze(original, batch()).source_patch
    assert not patch.left
    write_changes(patch.changes)
    verify(original, load(path), batch())
    return path.read_text()


@pytest.mark.parametrize("way", WAYS)
def test_only_the_harmful_flag_is_turned_off(way, tmp_path):
    path = tmp_path / "model.py"
    before = write_model(path, *WAYS[way])
    assert patched(path) == re.sub(r"(\( |,  |= )True", r"\1False", before)


def test_a_factory_in_another_file(tmp_path, monkeypatch):
    factory = tmp_path / "layer_factory.py"
    factory.write_text("from torch import nn\n" + MAKE_LAYERS)
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "model.py"
    write_model(path, "from layer_factory import make_layers", "self.net = make_layers([4], True)")
    (change,) = analyze(load(path), batch()).source_patch.changes
    assert change.path == factory and b"( False)" in change.after


def test_an_option_gets_another_default_and_stays_alive(tmp_path):
    path = tmp_path / "model.py"
    body = "self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=inplace))"
    before = write_model(path, "", body)
    assert patched(path) == before.replace("inplace=True", "inplace=False")


def test_dropout_keeps_its_kernel_off_the_cpu(tmp_path):
    path = tmp_path / "model.py"
    write_model(
        path, "", "self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.5, True))"
    )
    patch = analyze(load(path).to("meta")).source_patch
    assert not patch.changes and "other random numbers" in str(patch)


def test_a_hazard_names_its_layer_and_the_line_that_made_it(tmp_path):
    path = tmp_path / "model.py"
    lines = write_model(path, *WAYS["append"]).splitlines()
    model = load(path)
    (hazard,) = with_layer_places(analyze(model, torch.ones(2, 4)).hazards, [model])
    assert hazard.layer.path == "net.5"
    assert "( True)" in lines[hazard.layer.made_at.line - 1]


@pytest.fixture
def parsed(monkeypatch, tmp_path):
    """The names of the test's files that get parsed."""
    names, parse = set(), Source.__init__

    def noting(self, file, data):
        if Path(file).is_relative_to(tmp_path):
            names.add(Path(file).name)
        parse(self, file, data)

    monkeypatch.setattr(Source, "__init__", noting)
    return names


def model_with_importers(folder, count, line):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"user_{number}.py").write_text(f"import model\n{line}\n")
    body = "self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU( True))"
    write_model(folder / "model.py", "", body)
    return load(folder / "model.py")


def test_the_neighbours_of_an_installed_package_are_not_searched(tmp_path, parsed):
    model = model_with_importers(tmp_path / "site-packages", 3, "model.Model().net")
    (hazard,) = analyze(model, batch()).hazards
    assert hazard.layer.made_at and parsed == {"model.py"}


def test_only_the_files_that_spell_a_name_are_parsed(tmp_path, parsed):
    model = model_with_importers(tmp_path, 150, "network = None")
    (tmp_path / "caller.py").write_text("import user_0\nuser_0.model.Model().net\n")
    (change,) = analyze(model, batch()).source_patch.changes
    assert b"( False)" in change.after and parsed == {"model.py", "caller.py"}


def test_a_name_that_is_everywhere_is_not_followed_and_not_trusted(tmp_path, parsed):
    report = analyze(model_with_importers(tmp_path, 150, "thing.net"), batch())
    assert report.hazards[0].layer.made_at
    assert not report.source_patch.changes and "too many possible callers" in report.patch()
    assert parsed == {"model.py"}
