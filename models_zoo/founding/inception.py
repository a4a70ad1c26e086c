"""Inception v3 under an adversarial loss.

Assigning to slices of the input fails once the scale is learned. So does a loss that writes to
the model's saved output.
"""

import sys

import torch
from torch import nn
from torchvision.models import Inception3


class LearnedScaleInception(Inception3):
    def __init__(self, by_hand=False, **options):
        super().__init__(init_weights=False, **options)
        self.scale = nn.Parameter(torch.tensor([0.458, 0.448, 0.45]))
        self.by_hand = by_hand

    def _transform_input(self, x):
        if self.by_hand:
            return x * self.scale[:, None, None] - 0.03
        x = x.clone()
        for channel in range(3):
            x[:, channel] = x[:, channel] * self.scale[channel] - 0.03  # saved, written
        return x


def margin_loss(scores, labels, by_hand):
    rows = torch.arange(len(labels))
    true = scores[rows, labels]
    scores = scores.clone() if by_hand else scores
    scores[rows, labels] = 0  # written
    return (true - scores.amax(1)).sum()


def train(by_hand=False):
    inception = Inception3(num_classes=10, aux_logits=False, init_weights=False)
    classifier = nn.Sequential(inception, nn.Softmax(dim=1)).eval().requires_grad_(False)
    image = torch.rand(1, 3, 96, 96)
    change = torch.zeros_like(image, requires_grad=True)
    optimizer = torch.optim.Adam([change], lr=0.01)
    scores = classifier(image + change)  # saved
    loss = margin_loss(scores, torch.tensor([3]), by_hand)
    loss.backward()
    optimizer.step()
    return loss.item()


if __name__ == "__main__":
    print(train("--by-hand" in sys.argv))
