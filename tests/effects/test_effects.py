import importlib
import sys
from dataclasses import fields

import pytest
import torch
from helpers import ROOT

from fx_inplace_fix.effects import table
from fx_inplace_fix.effects.writes import written_by


@pytest.fixture
def measure_effects(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    yield importlib.import_module("measure_effects")
    del sys.modules["measure_effects"]


@pytest.mark.slow
def test_the_shipped_table_covers_what_the_installed_torch_does(measure_effects):
    measured = measure_effects.measure_all()
    assert len(measured) > 1400
    unknown = [key for key in measured if table.row(key) is None]
    assert len(unknown) < len(measured) / 50  # Such an op is guarded, which is safe.
    lacking = {
        (key, field.name): getattr(effects, field.name) - getattr(table.row(key), field.name)
        for key, effects in measured.items()
        for field in fields(effects)
        if key not in unknown
    }
    assert {key: facts for key, facts in lacking.items() if facts} == {}


def test_measuring_can_interrupt_a_call_that_seeds(measure_effects):
    """The collector may close one of torch's sample generators anywhere, which calls torch."""
    with torch.cuda._initialization_lock, measure_effects.Recorder() as recorder:
        torch.ones(2).tanh()
    assert dict(recorder.rows())["Tensor.tanh"].saves == {("->", "0")}


@pytest.mark.parametrize(
    ("key", "fact", "expected"),
    [
        ("Tensor.tanh", "saves", {("->", "0")}),
        ("Tensor.add", "saves", set()),
        ("Tensor.mul", "saves", {("0", "1"), ("1", "0")}),
        ("Tensor.chunk", "aliases", {("->", "0", "piece")}),
        ("Tensor.data", "aliases", {("->", "0", "data")}),
        ("Tensor.float", "aliases", {("->", "0", "itself")}),
        ("nn.ReLU inplace training", "writes", {"input"}),
        ("nn.Dropout inplace", "writes", set()),
        ("F.batch_norm training", "unseen", {"running_mean", "running_var"}),
    ],
)
def test_known_facts(key, fact, expected):
    assert getattr(table.row(key), fact) == expected


def test_writes_are_known_before_the_call():
    x, y = torch.ones(2), torch.ones(2)

    def ids(function, *args, **kwargs):
        return [id(tensor) for tensor in written_by(function, args, kwargs)]

    assert ids(torch.Tensor.add_, x, y) == ids(torch.ops.aten.add_.Tensor, x, y) == [id(x)]
    assert ids(torch.add, x, x, out=y) == ids(torch.distributed.all_reduce, y) == [id(y)]
    assert ids(torch._foreach_mul_, [x, y], 2) == [id(x), id(y)]
    assert ids(torch.nn.functional.relu, x, inplace=True) == [id(x)]
    assert ids(torch.nn.functional.relu, x) == ids(torch.Tensor.requires_grad_, x) == []
