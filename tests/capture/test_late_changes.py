"""Whatever Python saw during the trace may change afterwards, and the model must follow."""

from dataclasses import dataclass
from types import FunctionType, SimpleNamespace

import pytest
import torch
from helpers import Residual, batch, checked, net, tier_of
from torch import nn

from fx_inplace_fix import make_autograd_safe, verify


def plain_weight(layer):
    """As weight dropout and the older FSDP do it."""
    weight = layer.weight.detach() * 2
    del layer.weight
    layer.weight = weight


@pytest.mark.parametrize(
    "change",
    [
        plain_weight,
        lambda layer: setattr(layer, "weight", None),
        lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(4))),
    ],
)
def test_a_layer_that_gains_or_loses_a_parameter(change):
    model = nn.Sequential(Residual(), nn.LayerNorm(4, bias=False))
    fixed = checked(model)
    change(model[1])
    verify(model, fixed, batch())
    assert tier_of(fixed, batch()) == "guard"


@pytest.mark.parametrize(
    "target", ["forward", "helper", "__call__", "__getitem__", "special", "functional"]
)
@pytest.mark.parametrize("is_root", [True, False])
def test_code_that_is_patched_later(target, is_root, monkeypatch):
    class Base(Residual):
        def helper(self, x):
            return torch.special.expit(nn.functional.gelu(x))

    class Model(Base):
        def __getitem__(self, x):
            return x

        def forward(self, x):
            return self[self.helper(super().forward(x))]

    model = Model() if is_root else nn.Sequential(Model())
    fixed, x = checked(model), batch()
    before = fixed(x)
    if target == "special":
        monkeypatch.setattr(torch.special, "expit", torch.cos)
    elif target == "__call__":
        monkeypatch.setattr(nn.Linear, target, lambda self, x: x.cos(), raising=False)
    elif target == "functional":
        monkeypatch.setattr(nn.functional, "gelu", torch.cos)
    else:
        monkeypatch.setattr(Model, target, lambda self, x: self.a(x).cos())
    assert torch.equal(fixed(x), model(x)) and not torch.equal(fixed(x), before)


def scaled_by(factor, **attributes):
    def forward(self, x):
        h = self.a(x).tanh()
        h += x
        return h * factor(self)

    return net(forward, **attributes)


def assert_follows(model, change, examples=False):
    fixed, x = checked(model, examples=examples), batch()
    before = fixed(x)
    change(model)
    assert torch.equal(fixed(x), model(x)) and not torch.equal(fixed(x), before)
    verify(model, fixed, x)


@pytest.mark.parametrize("part", ["__code__", "__defaults__", "__kwdefaults__"])
def test_a_function_that_a_notebook_reloads(part):
    def old(model, a=2.0, *, b=3.0):
        return a + b

    def new(model, a=4.0, *, b=5.0):
        return a * b

    assert_follows(scaled_by(old), lambda _: setattr(old, part, getattr(new, part)))


@dataclass
class Config:
    gain: float = 2.0

    def factor(self):
        return self.gain


class Halved(Config):
    def factor(self):
        return self.gain / 2


@pytest.mark.parametrize("part", [("__class__", Halved), ("__dict__", {"gain": 3.0})])
def test_a_config_that_is_swapped_from_within(part):
    model = scaled_by(lambda m: m.config.factor(), config=Config())
    assert_follows(model, lambda m: setattr(m.config, *part))


def test_a_renamed_layer():
    model = scaled_by(lambda m: 1 + ("x" in m.heads), heads=nn.ModuleDict({"x": nn.ReLU()}))
    assert_follows(model, lambda m: m.heads.update({"y": m.heads.pop("x")}))


def test_a_stock_layer_that_gains_a_child():
    model = scaled_by(lambda m: sum(p.sum() for p in m.parameters()))
    assert_follows(model, lambda m: m.a.add_module("adapter", nn.Linear(4, 4)))


def marked(gain):
    weight = nn.Parameter(torch.ones(4))
    weight.gain = gain
    return weight


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize(
    "factor", [lambda m: m.scale.gain, lambda m: getattr(m.scale, "gain", 1.0)]
)
def test_a_parameter_whose_attribute_was_read(factor, examples):
    model = scaled_by(factor, scale=marked(2.0))
    assert_follows(model, lambda m: setattr(m, "scale", marked(3.0)), examples)


def test_a_parameter_whose_class_was_asked_for():
    model = scaled_by(lambda m: 1 + isinstance(m.scale, nn.Parameter), scale=marked(1.0))
    fixed, x, swapped = checked(model), batch(), {"scale": torch.ones(4)}
    outputs = [torch.func.functional_call(m, swapped, x) for m in (fixed, model)]
    assert torch.equal(*outputs) and not torch.equal(outputs[0], fixed(x))


def test_weights_that_are_compared_and_tied_later():
    model = scaled_by(lambda m: 1 + (m.a.weight is m.b.weight))
    fixed, x = make_autograd_safe(model), batch()
    model.b.weight = model.a.weight
    assert torch.equal(fixed(x), model(x))


def test_state_that_comes_to_share_memory():
    def forward(self, x):
        h = self.a(x) * self.read
        self.written.data.add_(1)
        return h

    model = net(forward, read=torch.ones(4), written=torch.ones(4))
    fixed = checked(model)
    model.written = model.read[:]
    verify(model, fixed, batch())


def test_a_layer_that_is_compiled_later():
    model, graphs = nn.Sequential(Residual(), net(lambda self, x: x.sin())), []
    fixed = checked(model)
    model[1].compile(backend=lambda graph, _: graphs.append(graph) or graph)
    verify(model, fixed, batch())
    graphs.clear()
    torch.compiler.reset()
    fixed(batch())
    assert len(graphs) == 1


def test_an_attribute_that_a_format_string_reads():
    model = scaled_by(lambda m: float("{0.gain}".format(m)), gain=2)  # noqa: UP030, UP032
    assert_follows(model, lambda m: setattr(m, "gain", 3))


def test_a_key_that_changes_its_type():
    model = scaled_by(lambda m: len(str([*m.table])), table={1: None})
    assert_follows(model, lambda m: (m.table.clear(), m.table.update({1.0: None})))


@pytest.mark.parametrize(
    ("owner", "factor"),
    [
        (nn.Linear, lambda m: m.a.gain[0]),
        (nn.Module, lambda m: m.gain[0]),
        (torch, lambda m: torch.gain[0]),
        (torch.Tensor, lambda m: m.scale.gain[0]),
    ],
)
def test_state_that_is_kept_on_torch_itself(owner, factor, monkeypatch):
    monkeypatch.setattr(owner, "gain", [2], raising=False)
    assert_follows(scaled_by(factor), lambda _: owner.gain.insert(0, 3))


def test_a_builtin_that_a_global_shadows_later(monkeypatch):
    model = scaled_by(lambda m: abs(-2))
    assert_follows(model, lambda _: monkeypatch.setitem(globals(), "abs", lambda _: 3))


def test_one_code_object_with_two_sets_of_globals():
    code, tables = eval("lambda: gain").__code__, [{"gain": 2}, {"gain": 3}]
    first, second = (FunctionType(code, table) for table in tables)
    assert_follows(scaled_by(lambda m: first() * second()), lambda _: tables[1].update(gain=4))


def test_an_object_that_is_a_key_or_the_end_of_a_slice():
    class Key:
        gain = 2.0

    key, end = Key(), Key()
    model = scaled_by(
        lambda m: [*m.table][0].gain * m.span.stop.gain, table={key: 1}, span=slice(end)
    )
    assert_follows(model, lambda _: setattr(key, "gain", 3.0))
    assert_follows(model, lambda _: setattr(end, "gain", 3.0))


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize(
    "factor",
    [lambda m: m.a.weight[:3].size(m.dim), lambda m: torch.zeros(m.count, 2).size(0) + 1],
)
def test_a_tensor_that_stands_for_a_size(factor, examples):
    model = scaled_by(factor, count=torch.tensor([0]), dim=torch.tensor(0))
    assert_follows(model, lambda m: (m.count.fill_(1), m.dim.fill_(1)), examples)


def test_a_namespace_that_is_read_as_a_whole():
    model = scaled_by(lambda m: len(str(m.options)), options=SimpleNamespace(gain=2))
    assert_follows(model, lambda m: setattr(m.options, "gain", 20))
