"""The commonest ways to break backward inside a forward. `by_hand=True` gives the fixed twin."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 6


class Pattern(nn.Module):
    def __init__(self, by_hand=False):
        super().__init__()
        self.by_hand = by_hand
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def inputs(self, batch=3):
        return (torch.randn(batch, WIDTH),)


class ResidualAfterRelu(Pattern):
    def forward(self, x):
        out = self.first(x).relu()  # saved
        if self.by_hand:
            return out + self.second(x)
        out += self.second(x)  # written
        return out


class DropoutAfterRelu(Pattern):
    def __init__(self, by_hand=False):
        super().__init__(by_hand)
        self.tail = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(0.3, inplace=not by_hand))

    def forward(self, x):
        return self.second(self.tail(self.first(x)))  # saved, written


class MaskAfterSoftmax(Pattern):
    def forward(self, x):
        weights = self.first(x).softmax(-1)  # saved
        if self.by_hand:
            return self.second(weights.masked_fill(x < 0, 0))
        weights[x < 0] = 0  # written
        return self.second(weights)


class NormalisedInPlace(Pattern):
    def forward(self, x):
        features = self.first(x)
        length = features.norm(dim=-1, keepdim=True)  # saved
        if self.by_hand:
            return self.second(features / length)
        features /= length  # written
        return self.second(features)


class SliceOfSigmoid(Pattern):
    def forward(self, x):
        boxes = self.second(self.first(x)).sigmoid()  # saved
        if self.by_hand:
            return torch.cat([boxes[:, :2] - 0.5, boxes[:, 2:]], 1)
        boxes[:, :2] -= 0.5  # written
        return boxes


class SharedActivation(Pattern):
    def __init__(self, by_hand=False):
        super().__init__(by_hand)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        hidden = self.first(x)
        self.relu(hidden)
        gate = self.second(hidden).tanh()  # saved
        return hidden + (gate.relu() if self.by_hand else self.relu(gate))  # written


class RecurrentState(Pattern):
    def forward(self, x):
        state = self.first(x)
        for _ in range(3):
            update = self.second(state).tanh()  # saved
            if self.by_hand:
                state = state + update
            else:
                state += update  # written
        return state


class RunningScale(Pattern):
    """Each call updates a buffer that the call before it saved."""

    def __init__(self, by_hand=False):
        super().__init__(by_hand)
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, x):
        self.scale.lerp_(x.detach().abs().mean(0), 0.1)  # written
        scale = self.scale.clone() if self.by_hand else self.scale
        return self.second(self.first(x) / scale)  # saved


class ScaledChunk(Pattern):
    def forward(self, x):
        query, key = self.second(self.first(x)).chunk(2, dim=-1)
        if self.by_hand:
            return query * 0.5 @ key.T
        query *= 0.5  # written
        return query @ key.T


class HookedLayer(Pattern):
    def __init__(self, by_hand=False):
        super().__init__(by_hand)
        self.first.register_full_backward_hook(_ignore)

    def forward(self, x):
        return self.second(F.relu(self.first(x), inplace=not self.by_hand))  # written


def _ignore(module, grad_input, grad_output):
    return None


class LeafAccumulator(Pattern):
    def forward(self, x):
        total = torch.zeros((), device=x.device, requires_grad=True)
        for layer in (self.first, self.second):
            if self.by_hand:
                total = total + layer(x).square().mean()
            else:
                total += layer(x).square().mean()  # written
        return total


class OutArgument(Pattern):
    def forward(self, x):
        if self.by_hand:
            return self.first(x) * self.second(x)
        product = torch.empty_like(x)
        torch.mul(self.first(x), self.second(x), out=product)  # written
        return product


class ClampedThroughData(Pattern):
    """PyTorch raises nothing here, and gives a wrong gradient."""

    def forward(self, x):
        rate = self.first(x).exp()  # saved
        rate = rate.clone() if self.by_hand else rate
        rate.data.clamp_(max=0.8)  # written
        return self.second(rate)


class WriteInsideCheckpoint(Pattern):
    """PyTorch raises nothing here either."""

    def block(self, x):
        hidden = self.first(x).tanh()  # saved
        hidden = hidden.clone() if self.by_hand else hidden
        hidden += x  # written
        return self.second(hidden).sin()

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


class BranchOnData(Pattern):
    def forward(self, x):
        out = self.first(x).sigmoid()  # saved
        out = out.clone() if self.by_hand else out
        if out.max() > 0.1:
            out *= self.second(x)  # written
        return out


SILENT = [ClampedThroughData, WriteInsideCheckpoint]
UNTRACEABLE = [WriteInsideCheckpoint, BranchOnData]
PATTERNS = Pattern.__subclasses__()
