"""A release of torch may drop any private name."""

import pytest
from helpers import run_python

pytestmark = pytest.mark.slow
PRELUDE = """
import pkgutil, sys, warnings
from unittest import mock
import torch
from helpers import Branching, Residual, batch
from fx_inplace_fix.compat.lookup import looked_up

def import_without(path):
    for name in [name for name in sys.modules if name.startswith("fx_inplace_fix")]:
        del sys.modules[name]
    resolve = pkgutil.resolve_name
    with mock.patch("pkgutil.resolve_name", lambda n: torch.gone if n == path else resolve(n)):
        from fx_inplace_fix import analyze, copy_on_write, diagnose, make_autograd_safe, verify
    return make_autograd_safe
"""


def check(program):
    result = run_python("-c", PRELUDE + program)
    assert result.returncode == 0, result.stderr


def test_the_import_survives_the_loss_of_each():
    check("""
assert len(looked_up) > 40
for path in set(looked_up):
    import_without(path)
""")


def test_only_what_needs_the_name_fails_and_it_says_so():
    check("""
convert = import_without("torch._C._autograd._set_creation_meta")
for model in Residual(), Branching():
    convert(model)(batch()).sum().backward()

hooked = Branching()
hooked.b.register_full_backward_hook(lambda *_: None)
hooked.forward = lambda x: hooked.b(hooked.a(x)).add_(1)
try:
    convert(hooked)(batch())
except ImportError as error:
    assert "_set_creation_meta" in str(error) and "Upgrade" in str(error)
else:
    raise AssertionError
""")


def test_a_patch_without_a_target_is_left_out_with_a_warning():
    check("""
del torch.nn.parallel.DistributedDataParallel._distributed_broadcast_coalesced
fixed = import_without(None)(Branching())
with warnings.catch_warnings(record=True) as caught:
    fixed(batch()).sum().backward()
assert "_distributed_broadcast_coalesced" in str(caught[0].message)
""")
