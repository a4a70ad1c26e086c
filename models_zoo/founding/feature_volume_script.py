"""The feature-volume report as an ordinary script: the volume keeps each earlier step's graph.

fx-inplace-fix run --fix models_zoo/founding/feature_volume_script.py
"""

import torch
import torch.nn.functional as F
from torch import nn

CELLS, CHANNELS = 64, 4


class FusedVolume(nn.Module):
    """Fuses the features of each new frame into the cells of a volume that it sees."""

    def __init__(self):
        super().__init__()
        self.fusion = nn.Sequential(nn.Linear(2 * CHANNELS, CHANNELS), nn.Tanh())
        self.decoder = nn.Linear(CHANNELS, 1)
        self.register_buffer("volume", torch.zeros(CELLS, CHANNELS))

    def forward(self, cells, features):
        self.volume[cells] = self.fusion(torch.cat([features, self.volume[cells]], 1))
        return self.decoder(self.volume)


def main():
    torch.manual_seed(0)
    model, distances = FusedVolume(), torch.randn(CELLS, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for frame in range(6):
        cells, features = torch.randperm(CELLS)[:16], torch.randn(16, CHANNELS)
        loss = F.mse_loss(model(cells, features), distances)
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()
        print(f"frame {frame}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
