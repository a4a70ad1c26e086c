"""ResNet-50 under DistributedDataParallel, with two forward passes and one backward.

DDP broadcasts the BatchNorm buffers before the second forward pass. That fails on torch 2.9;
torch 2.14 hides the write from autograd. Start it with `torchrun --nproc-per-node 2`.
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet50


def train(by_hand=False):
    dist.init_process_group("gloo")
    try:
        model = DistributedDataParallel(resnet50(num_classes=8), broadcast_buffers=not by_hand)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        first, second = torch.randn(2, 2, 3, 32, 32)
        anchor = model(first)  # saved
        positive = model(second)  # written
        loss = (anchor - positive).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    print(train("--by-hand" in sys.argv))
