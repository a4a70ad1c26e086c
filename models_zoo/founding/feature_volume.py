"""Learned fusion into a feature volume, whose graph is kept across optimizer steps.

The indexed write looks guilty, and is innocent.
"""

import sys

import torch
from torch import nn


def train(by_hand=False):
    fusion, head = nn.Linear(8, 4), nn.Linear(4, 1)
    optimizer = torch.optim.Adam([*fusion.parameters(), *head.parameters()])
    volume = torch.zeros(64, 4)
    for features, distances in zip(torch.randn(3, 16, 4), torch.randn(3, 64, 1)):
        cells = torch.randperm(64)[:16]
        volume = volume.detach() if by_hand else volume
        volume[cells] = fusion(torch.cat([features, volume[cells]], 1))  # saved
        loss = (head(volume) - distances).square().mean()
        optimizer.zero_grad()
        loss.backward(retain_graph=not by_hand)
        optimizer.step()  # written
    return loss.item()


if __name__ == "__main__":
    print(train("--by-hand" in sys.argv))
