import copy

import pytest
import torch
from helpers import VERSION_ERROR, comment_at, gradients, loss_of, tier_of, torchrun

from fx_inplace_fix import Cause, analyze, copy_on_write, diagnose, make_autograd_safe, verify
from models_zoo.founding import feature_volume, inception, srgan, xnor
from models_zoo.hooks import with_backward_hooks
from models_zoo.patterns import PATTERNS, SILENT, UNTRACEABLE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Full backward hook")]


def built(pattern, by_hand=False):
    torch.manual_seed(0)
    return pattern(by_hand)


def two_calls(model, call=None):
    torch.manual_seed(1)
    outputs = [(call or model)(*model.inputs(size)) for size in (3, 5)]
    loss_of(outputs).backward()
    return outputs, [p.grad for p in model.parameters()], list(model.buffers()), torch.rand(())


@pytest.mark.parametrize("pattern", PATTERNS)
class TestPatterns:
    def test_breaks_plain_pytorch(self, pattern):
        with pytest.raises(AssertionError if pattern in SILENT else RuntimeError):
            torch.testing.assert_close(two_calls(built(pattern)), two_calls(built(pattern, True)))

    @pytest.mark.parametrize("examples", [False, True])
    @pytest.mark.parametrize("training", [True, False])
    def test_converted_equals_the_hand_fix(self, pattern, examples, training):
        model = built(pattern)
        fixed = make_autograd_safe(model, model.inputs() if examples else None).train(training)
        twin = built(pattern, True).train(training)
        torch.testing.assert_close(two_calls(fixed), two_calls(twin))
        assert tier_of(fixed, *model.inputs()) == ("guard" if pattern in UNTRACEABLE else "graph")

    def test_copy_on_write_equals_the_hand_fix(self, pattern):
        with copy_on_write():
            actual = two_calls(built(pattern))
        torch.testing.assert_close(actual, two_calls(built(pattern, True)))

    def test_the_default_device_need_not_be_the_cpu(self, pattern):
        model = built(pattern)
        inputs = model.inputs()
        with torch.device("meta"):
            assert analyze(model, inputs).hazards
            verify(model, make_autograd_safe(model, inputs), inputs)

    def test_analyze_and_diagnose_name_the_lines(self, pattern):
        model = built(pattern)
        with pytest.raises(RuntimeError) if pattern not in SILENT else torch.enable_grad():  # noqa: SIM117
            with diagnose() as observed:
                two_calls(built(pattern))
        for report in (analyze(model, model.inputs()), observed):
            (hazard,) = report.hazards
            assert "written" in comment_at(hazard.written_at)
            assert hazard.saved_at is None or "saved" in comment_at(hazard.saved_at)

    def test_the_hand_fix_has_no_hazard(self, pattern):
        twin = built(pattern, True)
        assert analyze(twin, twin.inputs()).hazards == analyze(twin).hazards == []


@pytest.mark.parametrize("pattern", [p for p in PATTERNS if p not in UNTRACEABLE])
def test_the_bare_graph_trains(pattern):
    fixed = make_autograd_safe(built(pattern))
    bare = torch.fx.GraphModule(fixed, copy.deepcopy(fixed.graph))
    with torch.autograd.graph.disable_saved_tensors_hooks("no guard"):
        actual = two_calls(fixed, bare)
    torch.testing.assert_close(actual, two_calls(built(pattern, True)))


@pytest.mark.parametrize(
    ("report", "cause", "tensor", "advice"),
    [
        (xnor, Cause.INPLACE_OP, "result of norm in fc", "out of place"),
        (inception, Cause.LOSS, "output of classifier.1", "before the loss writes"),
        (srgan, Cause.OPTIMIZER_STEP, "critic.2.weight", "inputs="),
        (feature_volume, Cause.CARRIED_GRAPH, "fusion.weight", "Detach the carried state"),
    ],
)
def test_founding_report_gets_its_lines_and_then_trains(report, cause, tensor, advice):
    with pytest.raises(RuntimeError, match=VERSION_ERROR), diagnose() as found:
        report.train()
    (hazard,) = found.hazards
    assert (hazard.cause, hazard.tensor) == (cause, tensor)
    assert advice in hazard.advice
    assert "saved" in comment_at(hazard.saved_at) and "written" in comment_at(hazard.written_at)
    with diagnose() as found:
        assert torch.tensor(report.train(by_hand=True)).isfinite()
    assert found.hazards == []


def test_founding_report_under_ddp():
    command = "-m", "fx_inplace_fix", "run", "-m", "models_zoo.founding.ddp_two_forwards"
    result = torchrun(*command)
    if result.returncode or torch.__version__ < (2, 11):  # Later releases may hide the write.
        assert result.returncode != 0
        for text in (
            "model(first)",
            "model(second)",
            "broadcast_buffers=False",
            "layer4.2.bn3.running_",
        ):
            assert text in result.stdout
        result = torchrun(*command, "--by-hand")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("No hazards found.") == 2


def test_xnor_is_mended_by_one_changed_op():
    from torchvision.models import resnet18

    model = xnor.binarised(resnet18(num_classes=4))
    changed = [line for line in analyze(model).diff().splitlines()[2:] if line[0] in "+-"]
    assert "target=div_]" in changed[0] and "target=div]" in changed[1] and len(changed) == 3
    verify(model, make_autograd_safe(model), torch.randn(2, 3, 32, 32))


def test_inception_keeps_its_auxiliary_output():
    model = inception.LearnedScaleInception(num_classes=4)
    twin = inception.LearnedScaleInception(by_hand=True, num_classes=4)
    twin.load_state_dict(model.state_dict())
    fixed, images = make_autograd_safe(model), torch.randn(2, 3, 299, 299)
    assert tier_of(fixed, images) == "graph"
    assert fixed(images)._fields == ("logits", "aux_logits")
    twin.load_state_dict(model.state_dict())
    outputs = [m.eval()(images[:1]) for m in (fixed, twin)]
    assert type(outputs[0]) is torch.Tensor
    torch.testing.assert_close(*(gradients(o.sum(), m) for o, m in zip(outputs, (fixed, twin))))


def classifiers():
    from torchvision import models

    return models.list_models(module=models)


@pytest.mark.parametrize("name", [n for n in classifiers() if "regnet" not in n or "400mf" in n])
@pytest.mark.filterwarnings("ignore:The default weight initialization")
def test_stock_classifier_has_no_hazard_and_no_diff(name):
    from torchvision.models import get_model

    with torch.device("cpu" if "regnet" in name else "meta"):
        model = get_model(name)
    report = analyze(model)
    assert report.hazards == [] and report.diff() == ""


def test_hooked_resnet_gets_a_graph_and_its_hooks_fire():
    from torchvision.models import resnet18

    model = with_backward_hooks(resnet18(num_classes=4))
    fixed, images = make_autograd_safe(model), torch.randn(2, 3, 32, 32)
    verify(model, fixed, images)
    assert tier_of(fixed, images) == "graph"
    fixed(images).sum().backward()
    assert model.layer1[0].relu.gradient_norm > 0 and model.relu.inplace
