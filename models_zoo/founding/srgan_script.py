"""The SRGAN report as an ordinary script: the critic steps before the generator's backward.

fx-inplace-fix run --fix models_zoo/founding/srgan_script.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.PReLU())
        self.upsample = nn.Sequential(nn.Conv2d(8, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, small):
        return self.upsample(self.head(small)).sigmoid()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(0.2))
        self.score = nn.Linear(8, 1)

    def forward(self, image):
        return self.score(self.features(image).mean((2, 3))).sigmoid()


class GeneratorLoss(nn.Module):
    """Pixel, perceptual and adversarial terms. A frozen convolution stands in for VGG."""

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 4, 3).requires_grad_(False)

    def forward(self, fake_score, fake, real):
        perceptual = F.mse_loss(self.features(fake), self.features(real))
        return F.mse_loss(fake, real) + 0.01 * perceptual + 0.1 * (1 - fake_score)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()

torch.manual_seed(0)
loader = DataLoader(torch.rand(8, 3, 16, 16), batch_size=4, shuffle=True)
generator, critic, criterion = Generator(), Critic(), GeneratorLoss()
generator_optimizer = torch.optim.Adam(generator.parameters())
critic_optimizer = torch.optim.Adam(critic.parameters())

for epoch in range(options.epochs):
    for real in loader:
        fake = generator(F.avg_pool2d(real, 2))

        critic.zero_grad()
        real_score = critic(real).mean()
        fake_score = critic(fake).mean()
        critic_loss = 1 - real_score + fake_score
        critic_loss.backward(retain_graph=True)
        critic_optimizer.step()

        generator.zero_grad()
        generator_loss = criterion(fake_score, fake, real)
        generator_loss.backward()
        generator_optimizer.step()
    print(f"epoch {epoch}: critic {critic_loss.item():.4f}, generator {generator_loss.item():.4f}")
