"""Each of PyTorch's in-place errors, as the installed release words it, is in docs/causes.md."""

import re

import pytest
import torch
from helpers import ROOT, all_rules
from torch import nn

from fx_inplace_fix import Cause


def leaf():
    return torch.ones(3, 3, requires_grad=True)


def made_in(context, make):
    with context():
        return make()


def second_backward():
    loss = leaf().exp().sum()
    loss.backward()
    loss.backward()


def write_behind_a_piece():
    whole = leaf() * 2
    piece = whole.unbind()[0]
    whole.add_(1)
    return piece * 2


def write_behind_a_hook():
    layer = nn.Linear(3, 3)
    layer.register_full_backward_hook(lambda *arguments: None)
    layer(leaf()).relu_()


def write_a_view_taken_in(context):
    whole = leaf() * 2
    made_in(context, lambda: whole[0]).add_(leaf()[0])


def write_captured(transform):
    captured = torch.zeros(())
    transform(lambda x: captured.copy_(x.sum()))(torch.ones(3))


def inference_tensor():
    return made_in(torch.inference_mode, lambda: torch.ones(3, 3))


ERRORS = {
    "overwritten": lambda: leaf().exp().add_(1).sum().backward(),
    "second-backward": second_backward,
    "leaf": lambda: leaf().add_(1),
    "leaf view": lambda: leaf()[0].add_(1),
    "split-output": lambda: (leaf() * 2).chunk(3)[0].add_(1),
    "split-output base": write_behind_a_piece,
    "passed-through": write_behind_a_hook,
    "no-grad-view": lambda: write_a_view_taken_in(torch.no_grad),
    "no-grad-view inference": lambda: write_a_view_taken_in(torch.inference_mode),
    "out-argument": lambda: torch.mul(leaf(), 2, out=torch.ones(3, 3)),
    "inference-tensor saved": lambda: inference_tensor() * leaf(),
    "inference-tensor written": lambda: inference_tensor().add_(1),
    "overlap": lambda: (square := torch.ones(3, 3)).copy_(square.T),
    "expanded": lambda: torch.ones(1).expand(3).add_(1),
    "transform vmap": lambda: write_captured(torch.vmap),
    "transform grad": lambda: write_captured(torch.func.grad),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_pasted_message_finds_its_row(name):
    with pytest.raises(RuntimeError) as raised:
        ERRORS[name]()
    # The first sentence, without the op and the tensor that it names.
    pasted = re.sub(
        r"^Output \d+ of \w+ |: \[torch.*| \(aten.*", "", str(raised.value).split(". ")[0]
    )
    pasted = pasted.partition("See https")[0]
    page = (ROOT / "docs/causes.md").read_text("utf-8")
    rows = [row for row in page.splitlines() if pasted in row]
    assert any(f"`{name.split()[0]}`" in row for row in rows), pasted


def test_each_cause_has_one_rule_and_a_row():
    assert sorted(rule.cause for rule in all_rules()) == sorted(Cause)
    page = (ROOT / "docs/causes.md").read_text("utf-8")
    assert [cause for cause in Cause if not re.search(rf"(?m)^\| [^|]*`{cause}`", page)] == []
