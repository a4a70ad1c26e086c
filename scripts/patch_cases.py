"""Copies a folder of cases, and patches each copy's source, for scoring with plain PyTorch.

A case defines `Model` and `inputs(variant)`. Only the inputs of variant 0 are used.
"""

import argparse
import importlib.util
import shutil
import sys
from pathlib import Path

import torch

from fx_inplace_fix import analyze
from fx_inplace_fix.backends.source.files import write_changes


def patch_of(path):
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    case = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    torch.manual_seed(0)
    return analyze(case.Model(), case.inputs(0)).source_patch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("copies", type=Path)
    parser.add_argument("--show", action="store_true", help="print each patch")
    options = parser.parse_args()
    sys.dont_write_bytecode = True
    options.copies.mkdir(parents=True, exist_ok=True)
    unsettled = []
    for case in sorted(options.cases.glob("*.py")):
        copy = shutil.copyfile(case, options.copies.resolve() / case.name)
        patch = patch_of(copy)
        print(patch if options.show else patch.notes(), end="")
        write_changes(patch.changes)
        if patch_of(copy).changes:
            unsettled.append(case.name)
    return f"A second patch changes {', '.join(unsettled)}" if unsettled else 0


if __name__ == "__main__":
    sys.exit(main())
