"""Runs the library over torchvision, timm and transformers: each model stock, then with a hazard.

Exits with 1 if a stock model gets a false alarm, or an injected hazard is missed or badly mended.
"""

import argparse
import sys
import time
import warnings
from collections import Counter, defaultdict

import torch
from sweep_models import COLLECTIONS
from torch import nn

from fx_inplace_fix import analyze, make_autograd_safe, verify
from fx_inplace_fix.capture.symbolic.signature import Call
from fx_inplace_fix.examine.trial import tensors_of, trial


def breaks(model, args, kwargs):
    """Whether plain PyTorch fails on a write, in train or in eval mode."""
    for training in (True, False):
        with trial(model, Call(args, kwargs)) as call:
            try:
                outputs = tensors_of(model.train(training)(*call.args, **call.kwargs))
                sum(output.sum() for output in outputs if output.requires_grad).backward()
            except RuntimeError as error:
                if "inplace" in str(error) or "in-place" in str(error):
                    return True
    return False


def inject_hazard(model, args, kwargs):
    """Makes the first trainable layer that runs overwrite what its own `tanh` saved."""
    called = []
    layers = [
        m
        for m in model.modules()
        if isinstance(m, nn.Linear | nn.modules.conv._ConvNd | nn.LayerNorm)
    ]
    hooks = [layer.register_forward_pre_hook(lambda m, _: called.append(m)) for layer in layers]
    with torch.no_grad():
        model(*args, **kwargs)
    for hook in hooks:
        hook.remove()
    layer = next(layer for layer in called if layer.weight.requires_grad)

    class Faulty(type(layer)):
        def forward(self, *args, **kwargs):
            out = super().forward(*args, **kwargs).tanh()
            out *= 2
            return out

    layer.__class__ = Faulty


def examine(build):
    torch.manual_seed(0)
    model, args, kwargs = build()
    blind, stock = analyze(model), analyze(model, args, kwargs)
    alarms = blind.hazards + stock.hazards
    is_broken = bool(alarms) and breaks(model, args, kwargs)
    result = {
        "models": True,
        "graph without inputs": blind.tier == "graph",
        "graph with inputs": stock.tier == "graph",
        "broken as shipped": is_broken,
        "false alarms": bool(alarms) and not is_broken,
    }
    verify(model, make_autograd_safe(model, args, kwargs), args, kwargs)
    inject_hazard(model, args, kwargs)
    found = analyze(model, args, kwargs).hazards
    result["found"] = any(hazard.written_at.file == __file__ for hazard in found)
    verify(model, make_autograd_safe(model, args, kwargs), args, kwargs)
    result["repaired"] = True
    notes = [f"{hazard.kind} at {hazard.written_at}" for hazard in alarms[:1]]
    return result, notes + ([f"guarded, because {stock.obstacle}"] if stock.obstacle else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collections", nargs="*", help=", ".join(COLLECTIONS))
    parser.add_argument("--only", nargs="+", default=[""], help="names that contain one of these")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    totals, failed = defaultdict(Counter), False
    for collection in options.collections or COLLECTIONS:
        cases = [c for c in COLLECTIONS[collection]() if any(part in c[1] for part in options.only)]
        for number, (task, name, build) in enumerate(cases, 1):
            start = time.perf_counter()
            try:
                result, notes = examine(build)
            except Exception as error:
                result, notes = {"models": True}, [f"FAILED {type(error).__name__}: {error}"]
            totals[f"{collection} {task}"].update({key: int(yes) for key, yes in result.items()})
            failed |= bool(result.get("false alarms")) or not result.get("found")
            flags = ["FALSE ALARM"] * bool(result.get("false alarms"))
            flags += ["MISSED"] * (result.get("found") is False)
            took = f"{time.perf_counter() - start:.0f} s"
            print(
                f"[{number}/{len(cases)}] {collection} {name}",
                took,
                *flags,
                *notes,
                sep="  ",
                flush=True,
            )
    for group, counts in totals.items():
        print(f"{group}: " + ", ".join(f"{label} {count}" for label, count in counts.items()))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
