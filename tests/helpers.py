import linecache
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fx_inplace_fix import analyze, make_autograd_safe, verify
from fx_inplace_fix.backends.runtime import causes
from fx_inplace_fix.ir.rules import RULES
from fx_inplace_fix.wrappers.dispatch import Dispatcher

ROOT = Path(__file__).parents[1]
VERSION_ERROR = "modified by an inplace operation"
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no `torch.jit.script`"
)


class Net(nn.Module):
    """Two layers and a buffer, for a forward that a test supplies."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("scale", torch.rand(4) + 0.5)


def net(forward, **attributes):
    model = type("Model", (Net,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


class Residual(Net):
    def forward(self, x):
        out = self.a(x).tanh()  # saved
        out += self.b(x)  # written
        return out


class Branching(Residual):
    """Always runs guarded."""

    def forward(self, x):
        return super().forward(x) if x.sum() > -1e9 else x


BOTH_TIERS = [Residual, Branching]


def true_output(model, x):
    return model.a(x).tanh() + model.b(x)


def batch(size=3):
    return torch.randn(size, 4)


def loss_of(output):
    tensors = [t for t in tree_leaves(output) if torch.is_tensor(t) and t.requires_grad]
    return sum((t * torch.linspace(0.5, 1.5, t.numel()).view(t.shape)).sum() for t in tensors)


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def tier_of(fixed, *args, **kwargs):
    """The tier that such a call really takes, once a first one has tested the trace."""
    fixed(*args, **kwargs)
    guarded = mock.patch.object(
        Dispatcher, "call_guarded", autospec=True, side_effect=Dispatcher.call_guarded
    )
    with guarded as spy:
        fixed(*args, **kwargs)
    return "guard" if spy.called else "graph"


def checked(model, *args, tier="graph", examples=False):
    """Converts `model`, and checks its tier, its forward and its gradients."""
    args = args or (batch(),)
    fixed = make_autograd_safe(model, args if examples else None)
    verify(model, fixed, args)
    assert tier_of(fixed, *(arg.clone() if torch.is_tensor(arg) else arg for arg in args)) == tier
    verify(model, fixed, args)  # The first call ran guarded, and this one takes the tier.
    return fixed


def repairs_of(model, *args):
    plan = analyze(model, args or None)._graphs[0].plan
    return sorted(type(repair).__name__ for repair in plan.repairs)


def all_rules():
    """Those of the pipeline's causes, and those that a cause's own file has."""
    files = [import_module(f"{causes.__name__}.{m.name}") for m in iter_modules(causes.__path__)]
    return [*RULES.values(), *(file.RULE for file in files if hasattr(file, "RULE"))]


def comment_at(place):
    return linecache.getline(place.file, place.line).partition("#")[2]


def run_python(*args, cwd=ROOT, **options):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback}
    options = {"capture_output": True, "text": True, "timeout": 300} | options
    return subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=environment, **options)


def torchrun(*args):
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return run_python("-m", "torch.distributed.run", "--nproc-per-node=2", *local, *args)


def torch_state():
    """Everything global that the library touches while it works."""
    import math
    import threading

    import torch.utils.checkpoint as checkpoint

    patched = torch.UntypedStorage, torch.autograd.function.BackwardCFunction
    return (
        torch.autograd._engine_run_backward,
        torch._C._len_torch_function_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(False),
        torch._C._autograd._push_saved_tensors_default_hooks,
        torch._C._autograd._saved_tensors_hooks_disable,
        vars(torch.autograd.Function)["apply"],
        [
            dict(vars(owner))
            for owner in (nn.Module, torch.Tensor, torch.autocast, threading.Thread, *patched)
        ],
        [value for name, value in vars(checkpoint).items() if "generator" in name],
        (torch.zeros, math.sqrt, sys.getprofile()),
        (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        (torch._C._get_torch_function_state(), torch._C._are_functorch_transforms_active()),
    )
