"""Broken models of realistic size, for the benchmark. `by_hand=True` gives the fixed twin."""

import torch
from torch import nn


class ResidualBlock(nn.Module):
    """A ResNet block that adds its skip connection after the last ReLU."""

    def __init__(self, block, by_hand):
        super().__init__()
        self.block, self.by_hand = block, by_hand

    def forward(self, x):
        block = self.block
        out = block.relu(block.bn1(block.conv1(x)))
        out = block.relu(block.bn2(block.conv2(out)))
        if hasattr(block, "conv3"):
            out = block.relu(block.bn3(block.conv3(out)))
        skip = x if block.downsample is None else block.downsample(x)
        if self.by_hand:
            return out + skip
        out += skip
        return out


def resnet(by_hand=False, depth=18):
    from torchvision.models import get_model

    model = get_model(f"resnet{depth}", num_classes=10)
    for stage in (model.layer1, model.layer2, model.layer3, model.layer4):
        for position, block in enumerate(stage):
            stage[position] = ResidualBlock(block, by_hand)
    return model


class TinyBlock(nn.Module):
    def __init__(self, width, by_hand):
        super().__init__()
        self.linear, self.activation = nn.Linear(width, width), nn.Tanh()
        self.by_hand = by_hand

    def forward(self, x):
        out = self.activation(self.linear(x))
        if self.by_hand:
            return out + x
        out += x
        return out


def tiny_stack(by_hand=False, blocks=64, width=16):
    return nn.Sequential(*(TinyBlock(width, by_hand) for _ in range(blocks)))


class ScaledRelu(nn.Module):
    def __init__(self, by_hand):
        super().__init__()
        self.by_hand = by_hand

    def forward(self, x):
        x = x.relu()
        if self.by_hand:
            return x * 1.5
        x *= 1.5
        return x


def gpt2(by_hand=False, layers=4, width=128):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": width, "n_head": 4, "vocab_size": 1000}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    for block in model.transformer.h:
        block.mlp.act = ScaledRelu(by_hand)
    return model


class BranchingRNN(nn.Module):
    def __init__(self, by_hand=False, width=16):
        super().__init__()
        self.read, self.carry = nn.Linear(width, width), nn.Linear(width, width)
        self.by_hand = by_hand

    def forward(self, sequence):
        state = torch.zeros_like(sequence[0])
        for x in sequence:
            state = torch.tanh(self.read(x) + self.carry(state))
            if state.abs().mean() > 0.01:
                if self.by_hand:
                    state = state * 0.9
                else:
                    state *= 0.9
        return state


class RowFiller(nn.Module):
    """Fills a long table row by row, each from the one before, until the rows fade."""

    def __init__(self, by_hand=False, width=256, rows=200):
        super().__init__()
        self.step, self.rows, self.by_hand = nn.Linear(width, width), rows, by_hand

    def forward(self, x):
        table = x.new_zeros(self.rows, *x.shape)
        table[0] = x
        for row in range(1, self.rows):
            if not table[row - 1].any():
                break
            previous = table[row - 1].clone() if self.by_hand else table[row - 1]
            table[row] = self.step(previous).tanh()
        return table


class Decoder(nn.Module):
    """A pre-norm Transformer whose sublayers add into the residual stream."""

    def __init__(self, by_hand=False, layers=6, width=192):
        super().__init__()
        self.by_hand = by_hand
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 * layers))
        self.attention = nn.ModuleList(nn.MultiheadAttention(width, 4) for _ in range(layers))
        self.feed = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(layers)
        )
        self.embed = nn.Embedding(500, width)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer, (attend, feed) in enumerate(zip(self.attention, self.feed)):
            h = self.norms[2 * layer](x)
            x = self.add(x, attend(h, h, h, need_weights=False)[0])
            x = self.add(x, feed(self.norms[2 * layer + 1](x)))
        return x

    def add(self, x, update):
        return x + update if self.by_hand else x.add_(update)
