"""Run under torchrun by test_stack.py. Each rank compares its gradients with a single process's."""

import sys
from contextlib import nullcontext
from itertools import product

import torch
import torch.distributed as dist
from helpers import BOTH_TIERS, tier_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from fx_inplace_fix import InplaceError, UsageError, copy_on_write, diagnose, make_autograd_safe


class Stack(nn.Sequential):
    checkpointed = False

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def built(block):
    torch.manual_seed(0)
    return Stack(block(), block(), block())


def single_process_gradients(block, data):
    model = built(block)
    for part in model:
        data = part.a(data).tanh() + part.b(data)
    return torch.autograd.grad(data.square().mean(), list(model.parameters()))


def check_ddp(block, data, own):
    fixed = make_autograd_safe(built(block))
    wrapped = DistributedDataParallel(fixed)
    wrapped(own).square().mean().backward()
    actual = tuple(parameter.grad for parameter in fixed.parameters())
    torch.testing.assert_close(actual, single_process_gradients(block, data))
    assert tier_of(fixed, own) == ("graph" if block is BOTH_TIERS[0] else "guard")


def check_two_forwards_under_ddp(block, own):
    """DDP broadcasts the buffers between the two, which `outside_writes` allows."""
    found = []
    for broadcast in (True, False):
        model = nn.Sequential(built(block), nn.BatchNorm1d(4))
        fixed = make_autograd_safe(model, outside_writes=True)
        wrapped = DistributedDataParallel(fixed, broadcast_buffers=broadcast)
        (wrapped(own) * wrapped(own.sin())).sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found)


def check_fsdp(block, data, own, checkpointed):
    mesh, gathered = init_device_mesh("cpu", (2,)), []
    fixed = make_autograd_safe(built(block))
    fixed.checkpointed = checkpointed
    for part in fixed:
        fully_shard(part, mesh=mesh)
        part.a.register_forward_hook(lambda layer, *_: gathered.append(layer.weight))
    fully_shard(fixed, mesh=mesh)
    optimizer = torch.optim.SGD(fixed.parameters(), lr=0.0)
    for _ in range(2):
        optimizer.zero_grad()
        output = fixed(own) * 1
        assert [weight.untyped_storage().nbytes() for weight in gathered] == [0] * len(gathered)
        if not checkpointed:
            saved = output.grad_fn.next_functions[0][0]
            assert all(t.untyped_storage().nbytes() == 0 for t in saved_weights(saved))
        with diagnose() as report:
            output.square().mean().backward()
        optimizer.step()
        assert report.hazards == []
    actual = tuple(parameter.grad.full_tensor() for parameter in fixed.parameters())
    torch.testing.assert_close(actual, single_process_gradients(block, data))
    try:
        make_autograd_safe(fixed[0])
    except UsageError as error:
        assert "Convert it first" in str(error)
    else:
        raise AssertionError("a sharded model was converted")

    loss = fixed(own).sum()
    optimizer.step()
    try:
        loss.backward()
    except InplaceError:
        return
    raise AssertionError("a step before backward went unnoticed")


def check_fsdp_wrapper(block, data, own, way, nested, use_orig_params, checkpointed):
    """The older FSDP shows its layers views of one flat parameter, whose memory it resizes."""
    model, expected = built(block), single_process_gradients(block, data)
    model.checkpointed = checkpointed
    if way is not copy_on_write:
        model = make_autograd_safe(model, outside_writes=way == "outside_writes")
    wrapped = FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        auto_wrap_policy=ModuleWrapPolicy([block]) if nested else None,
        use_orig_params=use_orig_params,
    )
    for _ in range(2):
        wrapped.zero_grad()
        with diagnose() as report, way() if callable(way) else nullcontext():
            wrapped(own).square().mean().backward()
        assert report.hazards == []
    torch.optim.SGD(wrapped.parameters(), lr=1.0).step()
    with FullyShardedDataParallel.summon_full_params(wrapped):
        steps = [was - now for was, now in zip(built(block).parameters(), wrapped.parameters())]
    torch.testing.assert_close(tuple(steps), expected)


def saved_weights(node):
    """What the graph holds for each linear layer's weight: the freed memory, and no copy of it."""
    found = [node._saved_mat2] if node.name() == "AddmmBackward0" else []
    parents = [parent for parent, _ in node.next_functions if parent is not None]
    return [t for t in found if t is not None] + [t for p in parents for t in saved_weights(p)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(1)
    data = torch.randn(6, 4)
    own = data.chunk(2)[dist.get_rank()]
    for block in BOTH_TIERS:
        if sys.argv[1] == "ddp":
            check_ddp(block, data, own)
            check_two_forwards_under_ddp(block, own)
        elif sys.argv[1] == "fsdp1":
            ways = "default", "outside_writes", copy_on_write
            for options in product(ways, *[(False, True)] * 3):
                check_fsdp_wrapper(block, data, own, *options)
        else:
            check_fsdp(block, data, own, checkpointed=False)
            check_fsdp(block, data, own, checkpointed=True)
    dist.barrier()
    dist.destroy_process_group()
    print("checked")
