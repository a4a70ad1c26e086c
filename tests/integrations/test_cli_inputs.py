"""`--input` is read as it was meant, or refused."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from fx_inplace_fix import UsageError
from fx_inplace_fix.integrations.cli.inputs import parse_input

CPU = torch.device("cpu")
MEANINGS = {
    "2x3": "float32[2, 3]",
    "3": "float32[3]",
    "0x10": "float32[0, 10]",
    "2,3": "float32[2, 3]",
    "()": "float32[]",
    "3:int": "int32[3]",
    "(2,3):bool": "bool[2, 3]",
    "0.5": 0.5,
    "1e-3": 0.001,
    "-1": -1,
    "int(3)": 3,
    "True": True,
    "None": None,
    "'a,b'": "a,b",
    "[]": [],
    "[2x4]": ["float32[2, 4]"],
    "[2x4, 2x8:int64]": ["float32[2, 4]", "int64[2, 8]"],
    "(2x4,)": ("float32[2, 4]",),
    "(2x4,None)": ("float32[2, 4]", None),
    "[(1x2,0.5),['],']]": [("float32[1, 2]", 0.5), ["],"]],
    "{image:2x4,'the mask'=2:bool}": {"image": "float32[2, 4]", "the mask": "bool[2]"},
    "{0:[1x1],n:int(2)}": {0: ["float32[1, 1]"], "n": 2},
}


@pytest.mark.parametrize("text", MEANINGS)
def test_an_input_is_read(text):
    def described(tensor):
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    value = tree_map_only(torch.Tensor, described, parse_input(text, CPU))
    assert repr(value) == repr(MEANINGS[text])


@pytest.mark.parametrize(
    "text",
    ["[2,3]", "(2,3)", "{n:3}", "2x4,2x4", "[2x4]:grad", "[2x4", "[2x4),(2x4]", "[2x4,,2x4]"]
    + ["{2x4}", "{a:1x1,a:2x2}", "mean", "2x-1", "2x4:float32:int64", "[1x1][1x1]"],
)
def test_what_is_ambiguous_or_broken_is_refused(text):
    with pytest.raises(UsageError, match="is not understood"):
        parse_input(text, CPU)


def test_a_tensor_is_a_leaf_on_its_device():
    [tensor] = parse_input("[2x4:grad]", torch.device("meta"))
    assert tensor.is_meta and tensor.is_leaf and tensor.requires_grad
