"""The library among the tools that people train with."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BOTH_TIERS,
    ROOT,
    Net,
    Residual,
    batch,
    gradients,
    loss_of,
    net,
    tier_of,
    torchrun,
    true_output,
)
from torch import nn

from fx_inplace_fix import copy_on_write, diagnose, make_autograd_safe, verify
from fx_inplace_fix.compat.dynamo import CATCHES_OP_ERRORS
from models_zoo import workloads
from models_zoo.patterns import PATTERNS, UNTRACEABLE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_two_processes_get_a_single_processs_gradients(wrapper):
    result = torchrun(ROOT / "tests/ecosystem/sharded_training.py", wrapper)
    assert result.stdout.count("checked") == 2, result.stderr[-4000:]


def assert_true_gradient(model, call, **tolerance):
    x = batch()
    expected = gradients(loss_of(true_output(model, x)), model)
    torch.testing.assert_close(gradients(loss_of(call(x)), model), expected, **tolerance)


@pytest.mark.parametrize("cls", BOTH_TIERS)
def test_autocast(cls):
    fixed = make_autograd_safe(cls())
    with torch.autocast("cpu"):
        assert fixed(batch()).dtype == torch.bfloat16
        assert tier_of(fixed, batch()) == ("graph" if cls is Residual else "guard")
        assert_true_gradient(fixed, fixed)


def test_autocast_keeps_the_dtype_of_the_in_place_op():
    model = net(lambda self, x: self.a(x).tanh().add_(x))
    with torch.autocast("cpu"):
        assert make_autograd_safe(model)(batch()).dtype == torch.bfloat16


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_repaired_graph_compiles_whole(backend):
    fixed = make_autograd_safe(Residual())
    assert_true_gradient(fixed, torch.compile(fixed, backend=backend, fullgraph=True))


@pytest.mark.parametrize("cls", BOTH_TIERS)
def test_compile_in_place_leaves_the_original_alone(cls):
    model = cls()
    fixed = make_autograd_safe(model)
    fixed.compile(backend="aot_eager")
    assert_true_gradient(fixed, fixed)
    assert model._compiled_call_impl is None


def test_a_compiled_model_follows_a_later_change():
    model = net(lambda self, x: self.a(x).tanh().mul_(self.gain), gain=2.0)
    compiled, x = torch.compile(make_autograd_safe(model), backend="eager"), batch()
    for gain in (2.0, 3.0, 2.0):
        model.gain = gain
        output = compiled(x)
        output.sum().backward()
        torch.testing.assert_close(output, model.a(x).tanh() * gain)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern_under_compile(pattern):
    model = pattern()
    compiled = torch.compile(make_autograd_safe(model), backend="aot_eager")
    twin, (x,) = pattern(by_hand=True), model.inputs()
    twin.load_state_dict(model.state_dict())
    for call in (compiled, twin):
        torch.manual_seed(0)
        loss_of([call(x), call(x * 2)]).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("context", [copy_on_write, diagnose])
def test_compiled_code_inside_a_block(context):
    model = net(lambda self, x: true_output(self, x))
    with context():
        assert_true_gradient(model, torch.compile(model, backend="aot_eager", fullgraph=True))


def counted_ops(model, *args):
    """Compiles `model`, and returns it with the number of ops in each graph of one call."""

    def backend(module, examples):
        sizes.append(sum(node.op.startswith("call") for node in module.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(module, examples)

    sizes = []
    compiled = torch.compile(model, backend=backend)
    compiled(*args)
    return compiled, [size for size in sizes if size]


def overwrites_a_result(self, x):
    return self.a(x).exp().add_(1)


def overwrites_an_operand(self, x):
    h = self.a(x)
    saved = h.sin()
    h[:, 1:] *= h[:, :1].clone()
    return h, saved


def overwrites_an_in_place_result(self, x):
    return F.relu(self.a(x), inplace=True).mul_(self.b(x))


def overwrites_a_buffer(self, x):
    return self.a(x) * self.scale.mul_(0.5)


def writes_to_a_piece(self, x):
    return self.a(x).chunk(2, 1)[0].mul_(2)


def breaks_the_graph(self, x):
    h = self.a(x).exp()
    return h.add_(1) if h.sum() > 0 else h


@pytest.mark.parametrize(
    ("forward", "graphs"),
    [
        (overwrites_a_result, 1),
        (overwrites_an_operand, 1),
        (overwrites_an_in_place_result, 1),
        (overwrites_a_buffer, 0),
        (writes_to_a_piece, 0),
        (breaks_the_graph, 0),
    ],
)
def test_a_guarded_model_compiles_whole_or_runs_guarded(forward, graphs):
    model, x = net(forward), batch()
    model.a.register_forward_hook(lambda *_: None)
    compiled, sizes = counted_ops(make_autograd_safe(model), x)
    twin = make_autograd_safe(copy.deepcopy(model))
    found = [gradients(loss_of([call(x), call(-x)]), call) for call in (compiled, twin)]
    torch.testing.assert_close(*found)
    assert len(sizes) == (graphs if CATCHES_OP_ERRORS else 0)


@pytest.mark.skipif(not CATCHES_OP_ERRORS, reason="a guarded call is not compiled on this torch")
def test_a_method_compiles_whole():
    class Encoder(Net):
        encode = Residual.forward

    fixed = make_autograd_safe(Encoder())
    assert_true_gradient(fixed, torch.compile(fixed.encode, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("strict", [False, True])
def test_a_repaired_graph_exports(strict):
    if strict and torch.__version__ < (2, 10):
        pytest.skip("strict export in torch 2.9 cannot read a module's slots")
    fixed = make_autograd_safe(Residual())
    rows = torch.export.Dim("rows")
    program = torch.export.export(fixed, (batch(),), dynamic_shapes={"x": {0: rows}}, strict=strict)
    assert "add_.Tensor" not in str(program.graph)
    exported = program.module()
    x = batch()
    expected = gradients(loss_of(true_output(fixed, x)), fixed)
    torch.testing.assert_close(gradients(loss_of(exported(x)), exported), expected)
    assert exported(batch(7)).shape == (7, 4)


@pytest.mark.parametrize("pattern", [p for p in PATTERNS if p not in UNTRACEABLE])
def test_each_graph_passes_fx_lint_and_the_interpreter(pattern):
    fixed = make_autograd_safe(pattern())
    fixed.graph.lint()
    loss_of(torch.fx.Interpreter(fixed).run(*fixed.inputs())).backward()
    assert fixed.first.weight.grad.any()


@pytest.mark.parametrize("cls", [*BOTH_TIERS, None], ids=["graph", "guard", "no forward"])
def test_lightning(cls, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(cls or Net, lightning.LightningModule):
        def training_step(self, x):
            return (self(x) if cls else Residual.forward(self, x)).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class ByHand(Task):
        def training_step(self, x):
            return true_output(self, x).square().mean()

    model, twin, data = Task(), ByHand(), list(torch.randn(3, 2, 4))
    twin.load_state_dict(model.state_dict())
    for task in (make_autograd_safe(model), twin):
        options = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
        loader = torch.utils.data.DataLoader(data, batch_size=None)
        lightning.Trainer(max_epochs=1, accelerator="cpu", **options).fit(task, loader)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def small_gpt2(by_hand=False):
    pytest.importorskip("transformers")
    torch.manual_seed(0)
    return workloads.gpt2(by_hand, layers=1, width=16)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_transformers_trainer(tmp_path, checkpointing):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row, "unused": 1} for row in torch.randint(1000, (4, 6))]
    models = make_autograd_safe(small_gpt2()), small_gpt2(by_hand=True)
    for model in models:
        options = {"per_device_train_batch_size": 2, "max_steps": 2, "learning_rate": 0.1}
        options |= {"optim": "sgd", "use_cpu": True, "gradient_checkpointing": checkpointing}
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], **options)
        transformers.Trainer(model, arguments, train_dataset=data).train()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_generate_and_save_pretrained(tmp_path):
    model, prompt = small_gpt2().eval(), torch.tensor([[5, 6]])
    fixed = make_autograd_safe(model)
    assert torch.equal(*(m.generate(prompt, max_new_tokens=4) for m in (fixed, model)))
    fixed.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_peft_after_conversion():
    peft = pytest.importorskip("peft")
    tokens, found = torch.randint(1000, (2, 5)), []
    for model in (make_autograd_safe(small_gpt2()), small_gpt2(by_hand=True)):
        torch.manual_seed(1)
        model.enable_input_require_grads()
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
        adapted(tokens, labels=tokens).loss.backward()
        found.append([p.grad for p in adapted.parameters() if p.requires_grad])
    torch.testing.assert_close(*found)


def convolutions(inplace):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(inplace), nn.Flatten(), nn.Linear(8, 3)
    return make_autograd_safe(nn.Sequential(*layers)) if inplace else nn.Sequential(*layers)


def test_opacus():
    opacus = pytest.importorskip("opacus")
    images, found = torch.randn(2, 1, 4, 4), []
    for model in (convolutions(True), convolutions(False)):
        F.cross_entropy(opacus.GradSampleModule(model)(images), torch.tensor([0, 2])).backward()
        found.append([parameter.grad_sample for parameter in model.parameters()])
    torch.testing.assert_close(*found)


def test_captum():
    attr = pytest.importorskip("captum.attr")
    images = torch.randn(2, 1, 4, 4, requires_grad=True)
    for method in (attr.GuidedBackprop, attr.IntegratedGradients, attr.DeepLift):
        found = [method(convolutions(flag)).attribute(images, target=1) for flag in (True, False)]
        torch.testing.assert_close(*found)


def test_ctc_loss_and_rrelu_in_the_guard():
    def forward(self, x):
        scores = F.rrelu(self.a(x), training=True).log_softmax(-1)[:, None]
        return F.ctc_loss(scores, torch.tensor([[1, 2]]), [len(x.tolist())], [2])

    model = net(forward)
    verify(model, make_autograd_safe(model), batch(6))
