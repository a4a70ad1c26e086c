"""A forward may name a device."""

import torch
from helpers import checked, net


def test_a_device_that_forward_makes():
    checked(net(lambda self, x: self.a(x).exp().add_(torch.ones(4, device=torch.device("cpu")))))


def test_a_device_as_a_block():
    def forward(self, x):
        with torch.device("cpu"):
            return self.a(x).exp().add_(torch.ones(4))

    checked(net(forward), tier="guard")
