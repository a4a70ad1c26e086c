"""Broken models of realistic size, for the benchmark. `by_hand=True` gives the fixed twin.

`lora_gpt2` downloads its weights. The others have random ones.
"""

import torch
import torch.nn.functional as F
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
    """A residual block so small that any overhead for each op shows."""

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
    """Overwrites the result that `relu` saved."""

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
    """Damps its state in place, on a condition that no symbolic trace can decide."""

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


class SoftCap(nn.Module):
    """Bounds its input smoothly, and overwrites the result that `tanh` saved."""

    def __init__(self, by_hand, cap=30.0):
        super().__init__()
        self.by_hand, self.cap = by_hand, cap

    def forward(self, x):
        x = (x / self.cap).tanh()
        if self.by_hand:
            return x * self.cap
        x *= self.cap
        return x


def lora_gpt2(by_hand=False, name="distilbert/distilgpt2"):
    """A pretrained language model with a frozen base, LoRA adapters and capped activations."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    for block in model.transformer.h:
        block.mlp.act = nn.Sequential(block.mlp.act, SoftCap(by_hand))
    adapters = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(model, adapters).train()


class EncoderBlock(nn.Module):
    """A ViT block that adds into the residual stream, which its second LayerNorm has saved."""

    def __init__(self, block, by_hand):
        super().__init__()
        self.block, self.by_hand = block, by_hand

    def forward(self, x):
        block = self.block
        normed = block.ln_1(x)
        x = x + block.self_attention(normed, normed, normed, need_weights=False)[0]
        update = block.mlp(block.ln_2(x))
        if self.by_hand:
            return x + update
        x += update
        return x


def vit(by_hand=False, layers=12, width=192, image_size=224):
    """Torchvision's Vision Transformer, by default at the size of ViT-Ti/16."""
    from torchvision.models import VisionTransformer

    model = VisionTransformer(image_size, 16, layers, 3, width, 4 * width, num_classes=10)
    model.heads.head.reset_parameters()  # It starts at zero, and so would every other gradient.
    for position, block in enumerate(model.encoder.layers):
        model.encoder.layers[position] = EncoderBlock(block, by_hand)
    return model


def detector(by_hand=False, size=160, proposals=32):
    """Faster R-CNN on MobileNetV3, whose box head scales the result of its last ReLU."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    sizes = {"min_size": size, "max_size": size, "box_batch_size_per_image": proposals}
    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=5, **sizes)
    model.roi_heads.box_head = nn.Sequential(model.roi_heads.box_head, ScaledRelu(by_hand))
    return model


def detection_loss(model, images):
    """The sum of a detector's own losses, with the same two objects in each image."""
    boxes = images.new_tensor([[0.1, 0.1, 0.6, 0.5], [0.4, 0.3, 0.9, 0.9]]) * images.shape[-1]
    target = {"boxes": boxes, "labels": torch.tensor([1, 3], device=images.device)}
    return sum(model(list(images), [target] * len(images)).values())


class SparseGCN(nn.Module):
    """A graph convolution over a sparse adjacency, with in-place dropout after each ReLU."""

    def __init__(self, by_hand=False, nodes=10_000, degree=10, width=64):
        super().__init__()
        edges = torch.randint(nodes, (2, nodes * degree))
        weights = torch.full((nodes * degree,), 1 / degree)
        adjacency = torch.sparse_coo_tensor(edges, weights, (nodes, nodes), check_invariants=True)
        self.register_buffer("adjacency", adjacency.coalesce())
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head, self.by_hand = nn.Linear(width, 7), by_hand

    def forward(self, x):
        for layer in self.layers:
            x = torch.sparse.mm(self.adjacency, layer(x)).relu()
            x = F.dropout(x, 0.5, self.training, inplace=not self.by_hand)
        return self.head(x)


class ActorCritic(nn.Module):
    """Gives a mean action and a value. The action is stretched in place to its range."""

    def __init__(self, by_hand=False, features=8, width=64):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(features, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
        )
        self.actor, self.critic = nn.Linear(width, features), nn.Linear(width, 1)
        self.by_hand = by_hand

    def forward(self, state):
        hidden = self.body(state)
        mean = self.actor(hidden).tanh()
        if self.by_hand:
            mean = mean * 2
        else:
            mean *= 2
        return mean, self.critic(hidden).squeeze(-1)


def episode_loss(agent, state, steps=32, discount=0.99):
    """The A2C loss of one episode, in which the agent is to steer points to the origin."""
    history = []
    for _ in range(steps):
        mean, value = agent(state)
        policy = torch.distributions.Normal(mean, 0.5, validate_args=False)
        action = policy.sample()
        state = state + 0.1 * action
        history.append((policy.log_prob(action).sum(-1), value, -state.square().mean(-1)))
    loss = future = 0
    for log_probability, value, reward in reversed(history):
        future = reward + discount * future
        advantage = future - value
        loss = loss + (advantage.square() - log_probability * advantage.detach()).mean()
    return loss / steps


class StepwiseLSTM(nn.Module):
    """A healthy model that calls its LSTM once for each step, as a decoder does."""

    def __init__(self, width=256):
        super().__init__()
        self.lstm = nn.LSTM(width, width, num_layers=2)

    def forward(self, sequence):
        outputs, state = [], None
        for x in sequence.split(1):
            output, state = self.lstm(x, state)
            outputs.append(output)
        return torch.cat(outputs)
