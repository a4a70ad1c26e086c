"""The calls that `measure_effects.py` measures: PyTorch's own samples, and what they lack."""

import functools
import itertools
import operator

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

# How many samples to take of each dtype. Integers and complex numbers add casts and views.
SAMPLES = {torch.float32: 40, torch.int64: 3, torch.complex64: 3, torch.bool: 1}


def opinfo_calls():
    for op in op_db:
        if "jiterator" in op.name:  # CUDA only.
            continue
        for dtype, limit in SAMPLES.items():
            # Torch 2.9 crashes in `mvlgamma_` on integers.
            if not op.supports_dtype(dtype, "cpu") or (op.name, dtype) == ("mvlgamma", torch.int64):
                continue
            samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 10 * limit))
            for sample in samples[:: max(1, len(samples) // limit)]:
                for variant in variants_of(op):
                    yield functools.partial(variant, sample.input, *sample.args, **sample.kwargs)


def variants_of(op):
    found = [op.operator_variant, op.inplace_operator_variant]
    for spelling in (op, *op.aliases):
        found += [spelling.op, spelling.method_variant, spelling.inplace_variant]
        name = spelling.name.rpartition(".")[2]
        found += [getattr(home, name + end, None) for home in (torch, F) for end in ("", "_")]
        found += [getattr(torch.Tensor, name + end, None) for end in ("", "_")]
    return [variant for variant in dict.fromkeys(found) if callable(variant)]


def other_calls():
    x, y, row = torch.randn(4, 4), torch.randn(4, 4), torch.tensor([0, 2])
    image = torch.randn(2, 4, 4, 4)
    for index in (0, (slice(None), 1), (..., None), x > 0, row, (row, row), [0, 1], row[0]):
        yield functools.partial(operator.getitem, x, index)
        for value in (1.0, y[index]):
            yield functools.partial(operator.setitem, x, index, value)
    for name in ("data", "T", "mT", "H", "mH", "real", "imag"):
        for tensor in (x, x.cfloat()):
            yield functools.partial(getattr, tensor, name)
    for name in ("float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte"):
        cast = operator.methodcaller(name)
        yield from (functools.partial(cast, tensor) for tensor in (x, cast(x), x.double()))
    for name in ("detach", "cpu", "contiguous", "zero_", "bernoulli_", "random_", "relu_", "t_"):
        yield getattr(x, name)
    for name in ("copy_", "type_as", "to", "new_tensor", "expand_as", "__rsub__", "__rtruediv__"):
        yield from (functools.partial(getattr(x, name), other) for other in (y, y.double()))
    for function in (torch.as_tensor, torch.tensor, torch.detach, torch.clone, operator.invert):
        yield from (functools.partial(function, value) for value in (x, x > 0, [1.0, 2.0]))
    for function in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout):
        yield from (functools.partial(function, image[0] if function is F.dropout1d else image, p)
                    for p in (0.0, 0.5))  # fmt: skip
    for train in (False, True):
        yield functools.partial(torch.dropout, x, 0.5, train)
        for norm in (torch.batch_norm, torch.instance_norm):
            yield functools.partial(
                norm, image, x[0], x[1], y[0], y[1].abs(), train, 0.1, 1e-5, False
            )
    yield from (
        lambda: (x > 0).bool(),
        lambda: x.type(torch.float32),
        lambda: x.type(torch.float64),
        lambda: x.to(dtype=torch.float32, device="cpu"),
        lambda: x.view(torch.int32),
        lambda: x.fill_diagonal_(0),
        lambda: x.fill_(y[0, 0]),
        lambda: x.bernoulli_(y.sigmoid()),
        lambda: x.new(2, 2),
        lambda: x.new(y),
        lambda: x.clamp(min=y, max=y + 1),
        lambda: x.clamp_(min=y, max=y + 1),
        lambda: x.where(x > 0, y),
        lambda: x.split_with_sizes([1, 3]),
        lambda: torch.where(x > 0),
        lambda: torch.rand(2),
        lambda: torch.randperm(3),
        lambda: torch.einsum("ij->ji", x),
        lambda: torch.einsum("ij,jk,kl->il", x, y, y.T),
        lambda: torch.einsum("ij,jk,kl,lm->im", x, y, y.T, x.T),
        lambda: torch.cartesian_prod(x[0]),
        lambda: torch.meshgrid(x[0], y[0], x[1], indexing="ij"),
        lambda: torch.broadcast_tensors(x, y, x[0]),
        lambda: F.pad(image, (0, 0)),
        lambda: F.interpolate(image, size=(4, 4)),
        lambda: F.gumbel_softmax(x),
        lambda: F.gumbel_softmax(x, hard=True),
        lambda: F.linear(x, weight=y, bias=y[0]),
        lambda: F.conv2d(image, weight=image, bias=x[0, :2]),
        lambda: F.affine_grid(x[None, :2, :3], [1, 1, 2, 2], align_corners=False),
        lambda: F.fold(image.view(2, 4, 16), (5, 5), 2),
        lambda: F.lp_pool1d(image[0].abs(), 2, 2),
        lambda: F.lp_pool2d(image.abs(), 2, 2),
        lambda: F.lp_pool3d(image.abs(), 2, 2),
        lambda: F.max_pool1d(image[0], 2),
        lambda: F.max_pool2d(image, 2),
        lambda: F.max_pool3d(image, 2),
        lambda: torch.max_pool2d(image, 2),
        lambda: torch.poisson(x.abs()),
        lambda: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255),
        lambda: F.scaled_dot_product_attention(image, image + 1, image + 2, attn_mask=x),
    )


def layer_calls():
    """(layer, args, kwargs)"""
    for info in module_db:
        if "Lazy" in info.name:
            continue
        for training in (True, False):
            options = {"dtype": torch.float32, "requires_grad": False, "training": training}
            for sample in info.module_inputs_func(info, device="cpu", **options)[:40]:
                built, given = sample.constructor_input, sample.forward_input
                layer = info.module_cls(*built.args, **built.kwargs)
                yield layer.train(training), given.args, given.kwargs
    for training in (True, False):
        yield from ((layer.train(training), args, kwargs) for layer, args, kwargs in other_layers())


def other_layers():
    image, tokens = torch.randn(2, 4, 4, 4), torch.randn(3, 2, 4)
    for p in (0.0, 0.5):
        for dropout in (nn.Dropout, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout):
            yield dropout(p), (image,), {}
        yield nn.Dropout1d(p), (tokens,), {}
    for layer in (
        nn.Identity(),
        nn.Flatten(),
        nn.Unflatten(1, (2, 2)),
        nn.Hardsigmoid(),
        nn.RReLU(),
        nn.PixelShuffle(2),
        nn.PixelUnshuffle(2),
        nn.ChannelShuffle(2),
        nn.Unfold(2),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.UpsamplingBilinear2d(scale_factor=2),
        nn.UpsamplingNearest2d(scale_factor=2),
        nn.MaxPool2d(2, return_indices=True),
        nn.InstanceNorm2d(4, affine=True),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    ):
        yield layer, (image,), {}
    yield nn.Embedding(5, 4, max_norm=0.1), (torch.tensor([0, 2]),), {}
    yield nn.CosineSimilarity(), (image, image + 1), {}
    masks = {"key_padding_mask": torch.zeros(2, 3), "attn_mask": torch.zeros(3, 3)}
    for weights, average, dropout in itertools.product((True, False), (True, False), (0.0, 0.5)):
        options = {"need_weights": weights, "average_attn_weights": average}
        for extra in ({}, masks):
            inputs = tokens, tokens + 1, tokens + 2
            yield nn.MultiheadAttention(4, 2, dropout), inputs, options | extra
