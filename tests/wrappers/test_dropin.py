import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from helpers import (
    BOTH_TIERS,
    ROOT,
    Residual,
    batch,
    checked,
    gradients,
    loss_of,
    needs_torchscript,
    net,
    tier_of,
    true_output,
)
from torch import fx, nn

from fx_inplace_fix import UsageError, analyze, make_autograd_safe, verify
from fx_inplace_fix.wrappers import pickling
from models_zoo.patterns import ResidualAfterRelu


def assert_trains(fixed, call=None):
    x = batch()
    actual = gradients(loss_of((call or fixed)(x)), fixed)
    torch.testing.assert_close(actual, gradients(loss_of(true_output(fixed, x)), fixed))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("cls", BOTH_TIERS)
class TestEitherTier:
    def test_is_the_model_and_a_graph_module(self, cls):
        model = cls()
        keys = set(vars(model))
        fixed = make_autograd_safe(model)
        assert isinstance(fixed, fx.GraphModule) and isinstance(fixed, cls)
        assert type(model) is cls and set(vars(model)) == keys
        assert list(map(id, fixed.parameters())) == list(map(id, model.parameters()))
        assert str(fixed) == str(model) and type(fixed).__name__ == cls.__name__
        assert inspect.signature(fixed.forward) == inspect.signature(model.forward)
        assert "def forward" in fixed.code and "class" in fixed.print_readable(print_output=False)
        cls().load_state_dict(fixed.state_dict(), strict=True)
        fixed.load_state_dict(cls().state_dict(), strict=True)
        assert_trains(fixed, fx.Interpreter(fixed).run if cls is Residual else None)

    def test_an_earlier_optimizer_trains_it(self, cls):
        model = cls()
        optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model.a.weight.clone()
        fixed = make_autograd_safe(model)
        fixed(batch()).sum().backward()
        optimizer.step()
        assert not torch.equal(fixed.a.weight, before)

    @pytest.mark.parametrize("examples", [None, (torch.ones(3, 4),)])
    @pytest.mark.parametrize(
        "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
    )
    def test_copies_are_whole_and_independent(self, cls, duplicate, examples):
        fixed = make_autograd_safe(cls(), examples, outside_writes=True)
        fixed.itself = [fixed]
        twin = duplicate(fixed)
        assert isinstance(twin, cls) and twin.itself[0] is twin and twin._fx.outside_writes
        assert twin.a.weight is not fixed.a.weight and torch.equal(twin.a.weight, fixed.a.weight)
        assert tier_of(twin, batch()) == tier_of(fixed, batch())
        assert_trains(twin)

    def test_a_shallow_copy_shares_the_layers(self, cls):
        fixed = make_autograd_safe(cls())
        assert copy.copy(fixed).a is fixed.a
        assert_trains(copy.copy(fixed))

    def test_converting_twice(self, cls):
        twice = make_autograd_safe(make_autograd_safe(cls(), outside_writes=True))
        assert_trains(twice)
        assert twice._fx.outside_writes and analyze(twice, batch()).hazards == []

    def test_as_a_part_of_another_model(self, cls):
        assert_trains(fixed := make_autograd_safe(cls()), make_autograd_safe(nn.Sequential(fixed)))

    def test_a_replica(self, cls):
        replica = make_autograd_safe(cls())._replicate_for_data_parallel()
        replica.a, replica.b = nn.Linear(4, 4), nn.Linear(4, 4)
        assert_trains(replica)

    def test_double_backward(self, cls):
        fixed = make_autograd_safe(cls().double())
        assert torch.autograd.gradgradcheck(fixed, batch().double().requires_grad_())

    def test_torch_func(self, cls):
        model, x = cls(), batch()
        fixed = make_autograd_safe(model)
        for transform in (torch.func.grad, lambda f: torch.func.jacrev(torch.func.grad(f))):
            actual = transform(lambda x: fixed(x).sin().sum())(x)
            torch.testing.assert_close(
                actual, transform(lambda x: true_output(model, x).sin().sum())(x)
            )

    def test_inference_mode_and_no_grad(self, cls):
        fixed, x = make_autograd_safe(cls()), batch()
        for context in (torch.inference_mode, torch.no_grad):
            with context():
                assert not fixed(x).requires_grad
                assert_close = torch.testing.assert_close
                assert_close(make_autograd_safe(fixed)(x), true_output(fixed, x))
        assert_trains(fixed)

    def test_a_forward_set_on_the_instance(self, cls):
        model = cls()
        inner = model.forward
        model.forward = lambda x: inner(x)
        fixed = make_autograd_safe(model)
        assert_trains(fixed)
        assert_trains(fixed, fixed.forward)

    def test_a_forward_wrapped_later(self, cls):
        fixed, calls = make_autograd_safe(cls()), []
        inner = fixed.forward
        fixed.forward = lambda x: (calls.append(1), inner(x))[1]
        assert_trains(fixed)
        assert calls == [1]

    def test_a_forward_replaced_later_on_the_original(self, cls):
        model = cls()
        fixed = make_autograd_safe(model)
        model.forward = lambda x: Residual.forward(model, x)
        assert_trains(fixed)

    def test_a_parametrized_root(self, cls):
        model = cls()
        nn.utils.parametrize.register_parametrization(model, "scale", nn.Softplus())
        fixed = make_autograd_safe(model)
        assert torch.equal(fixed.scale, model.scale)
        assert_trains(fixed)

    def test_a_trained_weight_can_be_swapped(self, cls):
        """`.to()` and `load_state_dict` do this to tensor subclasses."""
        fixed = make_autograd_safe(cls())
        fixed(batch().requires_grad_()).sum().backward()
        torch.utils.swap_tensors(fixed.b.weight, nn.Parameter(torch.eye(4)))
        torch.utils.swap_tensors(fixed.a.weight, nn.Parameter(torch.eye(4)))
        assert_trains(fixed)

    @needs_torchscript
    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_scripting_says_what_to_do(self, cls):
        with pytest.raises(UsageError, match="script the original"):
            torch.jit.script(nn.Sequential(make_autograd_safe(cls())))

    def test_is_freed(self, cls):
        fixed = make_autograd_safe(cls(), batch())
        fixed(batch()).sum().backward()
        weight = weakref.ref(fixed.a.weight)
        del fixed
        gc.collect()
        assert weight() is None


def test_a_models_own_graph_meta_and_code_win():
    model = net(
        lambda self, x: self.a(x @ self.graph).tanh().mul_(self.meta["gain"]), meta={"gain": 2}
    )
    model.register_buffer("graph", torch.eye(4))
    model.code = "ABC"
    fixed = checked(model)
    assert fixed.graph is model.graph and fixed.meta is model.meta and fixed.code == "ABC"
    fixed.code = "DEF"
    assert model.code == "DEF"


@pytest.mark.parametrize("kind", [staticmethod, classmethod])
def test_a_forward_that_takes_no_instance(kind):
    model = net(kind(lambda *args: args[-1].exp().add_(1)))
    verify(model, make_autograd_safe(model), batch().requires_grad_())


def test_a_slice_of_a_sequential():
    fixed = checked(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True)))
    assert type(fixed[:2]) is nn.Sequential and fixed[0] is fixed[:2][0]


def test_a_graph_module_as_the_model():
    model = fx.symbolic_trace(net(lambda self, x: self.a(x).tanh().add_(1)))
    verify(model, pickle.loads(pickle.dumps(make_autograd_safe(model))), batch())


def test_a_bound_method_as_the_model():
    model = Residual()
    fixed = make_autograd_safe(model.forward)
    assert tier_of(fixed, batch()) == "graph"
    assert_trains(model, fixed)


def test_an_edited_graph_runs_after_recompile():
    fixed, x = make_autograd_safe(Residual()), batch()
    fixed.graph.find_nodes(op="call_method", target="tanh")[0].target = "sigmoid"
    fixed.recompile()
    torch.testing.assert_close(fixed(x), fixed.a(x).sigmoid() + fixed.b(x))


def test_the_models_registry_of_subclasses_stays_as_it_is():
    class Registered(Residual):
        known = []

        def __init_subclass__(cls):
            cls.known.append(cls)

    make_autograd_safe(Registered())
    assert Registered.known == []


def test_format_1_still_loads():
    fixed = torch.load(ROOT / "tests/stored/format_1.pt", weights_only=False)
    twin, x = ResidualAfterRelu(by_hand=True), torch.ones(3, 6)
    twin.load_state_dict(fixed["module"].state_dict())
    actual = gradients(loss_of(fixed["module"](x)), fixed["module"])
    torch.testing.assert_close(actual, gradients(loss_of(twin(x)), twin))
    assert fixed["module"]._fx.outside_writes and torch.equal(fixed["function"](x), x.relu())


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(UsageError, match="Upgrade"):
        pickling.unpack({"format": pickling.FORMAT + 1})


def compiled_in_place():
    model = Residual()
    model.compile(backend="eager")
    return model


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("verb", [make_autograd_safe, analyze])
@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (lambda: (3,), "Pass an `nn.Module` or a function"),
        (lambda: (Residual().state_dict(),), "load it into its model"),
        (lambda: (Residual,), r"Pass an instance of it, such as `Residual\(...\)`"),
        pytest.param(
            lambda: (torch.jit.script(nn.Linear(2, 2)),),
            "Pass the eager model",
            marks=needs_torchscript,
        ),
        (lambda: (nn.ModuleList(),), "has no `forward`"),
        (lambda: (compiled_in_place(),), "compile the result"),
        (lambda: (torch.compile(Residual()),), "compile the result"),
        (lambda: (Residual(), (batch(), batch())), r"do not fit `forward\(x\)`"),
        (lambda: (Residual(), torch.ones(3, 5)), "shapes, dtypes and device of a real batch"),
        (lambda: (Residual(), {"x": batch()}), "example_kwargs"),
        (lambda: (Residual(), None, [batch()]), "Pass a dict"),
        (lambda: (Residual(), ("text",)), "shapes, dtypes and device"),
    ],
)
def test_bad_input_says_what_to_pass(verb, arguments, advice):
    with pytest.raises(UsageError, match=advice):
        verb(*arguments())


def test_a_lazy_root_is_refused():
    with pytest.raises(UsageError, match="Run one batch through it first"):
        make_autograd_safe(nn.LazyLinear(4))
