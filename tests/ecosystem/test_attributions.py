"""Attributions of a converted model equal those of the model with `inplace=False`."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models import AlexNet, vgg

from fx_inplace_fix import copy_on_write, make_autograd_safe

pytestmark = pytest.mark.filterwarnings("ignore")


def with_small_head(model, channels):
    model.avgpool = nn.AvgPool2d(1)
    layers = nn.Dropout(), nn.Linear(channels, 16), nn.ReLU(inplace=True), nn.Linear(16, 3)
    model.classifier = nn.Sequential(*layers)
    for layer in model.to_empty(device="cpu").modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.normal_(layer.bias, std=0.1)
    return model.eval()


@pytest.fixture(scope="module", params=["AlexNet", "VGG"])
def models(request):
    """The stock model, its twin without in-place layers, and the size of an image."""
    torch.manual_seed(0)
    with torch.device("meta"):
        is_alexnet = request.param == "AlexNet"
        model = AlexNet() if is_alexnet else vgg.VGG(vgg.make_layers(vgg.cfgs["A"]), 3, False)
    model = with_small_head(model, 256 if is_alexnet else 512)
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = False
    return model, twin, 64 if is_alexnet else 32


def last_convolution(model):
    return [layer for layer in model.features if isinstance(layer, nn.Conv2d)][-1]


def grad_cam_by_hand(model, images):
    kept, layer = {}, last_convolution(model)
    with (
        layer.register_forward_hook(lambda _, i, output: kept.update(values=output.detach())),
        layer.register_full_backward_hook(lambda _, i, slopes: kept.update(slopes=slopes[0])),
    ):
        model(images)[:, 1].sum().backward()
    return kept["values"] * kept["slopes"].mean((2, 3), keepdim=True)


def grad_cam_package(model, images):
    package = pytest.importorskip("pytorch_grad_cam")
    with package.GradCAM(model, [model.features[-2]]) as method:
        return torch.as_tensor(method(images, targets=None))


def deep_shap(model, images):
    explainer = pytest.importorskip("shap").DeepExplainer(model, images[:1] * 0)
    return torch.as_tensor(explainer.shap_values(images[1:], check_additivity=False))


def captum(name):
    def attribute(model, images):
        method = getattr(pytest.importorskip("captum.attr"), name)
        layers = [last_convolution(model)] if "Cam" in name else []
        return method(model, *layers).attribute(images, target=1)

    return pytest.param(attribute, id=name)


CAPTUM = [captum(name) for name in ("GuidedBackprop", "DeepLift", "LayerGradCam", "GuidedGradCam")]


@pytest.mark.slow
@pytest.mark.parametrize("method", [grad_cam_by_hand, grad_cam_package, deep_shap, *CAPTUM])
def test_attributions(models, method):
    model, twin, size = models
    images = torch.randn(2, 3, size, size)
    expected = method(twin, images.clone().requires_grad_())
    actual = method(make_autograd_safe(model), images.clone().requires_grad_())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def test_the_model_itself_still_sees_the_write():
    """A skip connection relies on the write, and the hook keeps what it was shown."""

    class Skip(nn.Linear):
        def forward(self, x):
            h = self.inner(x)
            return self.relu(h) + h

    model, x, kept = Skip(1, 1), torch.randn(3, 4, requires_grad=True), []
    model.inner, model.relu = nn.Linear(4, 4), nn.ReLU(inplace=True)
    shown = model.inner(x)
    model.inner.register_forward_hook(lambda _, i, output: kept.append(output))
    model.inner.register_full_backward_hook(lambda *_: None)
    with copy_on_write():
        outputs = [model(x), kept[0] * 1]
    outputs += make_autograd_safe(model)(x), kept[1]
    torch.testing.assert_close(outputs, [2 * shown.relu(), shown] * 2)
