"""SRGAN: the critic's optimizer steps before the generator's backward through the old score."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


def train(by_hand=False):
    generator = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.PixelShuffle(2), nn.PReLU())
    critic = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.LeakyReLU(0.2),
        nn.Conv2d(8, 1, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Sigmoid(),
    )
    generator_optimizer = torch.optim.Adam(generator.parameters())
    critic_optimizer = torch.optim.Adam(critic.parameters())
    for real in torch.rand(2, 4, 3, 16, 16):
        fake = generator(F.avg_pool2d(real, 2))
        fake_score = critic(fake).mean()  # saved
        critic_optimizer.zero_grad()
        (1 - critic(real).mean() + fake_score).backward(retain_graph=True)
        critic_optimizer.step()  # written
        if by_hand:
            fake_score = critic(fake).mean()
        loss = F.mse_loss(fake, real) + 1e-3 * (1 - fake_score)
        generator_optimizer.zero_grad()
        loss.backward()
        generator_optimizer.step()
    return loss.item()


if __name__ == "__main__":
    print(train("--by-hand" in sys.argv))
