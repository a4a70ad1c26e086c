"""VGG19 and ResNet-18, binarised in the XNOR way. The scale is divided in place after `norm`."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import get_model


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * (x.abs() < 1)


class Binarised(nn.Module):
    """A convolution or a linear layer whose weights are a sign times one scale for each output."""

    def __init__(self, layer, by_hand):
        super().__init__()
        self.layer, self.by_hand = layer, by_hand

    def scale(self, weight):
        count = weight[0].numel()
        if weight.dim() == 4:
            return weight.norm(1, 3, keepdim=True).sum((1, 2), keepdim=True).div_(count)
        total = weight.norm(1, 1, keepdim=True)  # saved
        return total / count if self.by_hand else total.div_(count)  # written

    def forward(self, x):
        layer = self.layer
        weight = Sign.apply(layer.weight) * self.scale(layer.weight)
        if isinstance(layer, nn.Linear):
            return F.linear(x, weight, layer.bias)
        return F.conv2d(x, weight, layer.bias, layer.stride, layer.padding)


def binarised(model, by_hand=False):
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                setattr(parent, name, Binarised(layer, by_hand))
    return model


def train(by_hand=False, architecture="resnet18"):
    model = binarised(get_model(architecture, num_classes=10), by_hand)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss = F.cross_entropy(model(torch.randn(2, 3, 32, 32)), torch.tensor([1, 7]))
    loss.backward()
    optimizer.step()
    return loss.item()


if __name__ == "__main__":
    print(train("--by-hand" in sys.argv, "vgg19"))
