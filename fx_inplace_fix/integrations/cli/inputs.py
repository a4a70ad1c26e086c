"""Reads the values of `--input`. What could be read in two ways is refused.

2x3x8x8   2x16:int64   4:float64:grad      a tensor
0.5   -1   int(3)   True   None   'mean'   a Python value
[2x4,2x8]   (2x4,None)   {image:2x4}       a list, a tuple, a dict
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ...errors import UsageError

_SHAPE = re.compile(r"(\d+( *[x,] *\d+)*,?)?")
_BRACKETED_SHAPE = re.compile(r"\(([\d ,]*)\)|\[([\d ,]*)\]")
_KEY = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([\w.-]+))\s*[:=](.*)""", re.DOTALL)
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_HELP = (
    "Write a shape, and if need be a dtype and `grad`: `2x3x224x224`, `2x16:int64` or "
    "`4x8:float64:grad`. A list is `[2x4,2x8]`, a dict `{image:2x4}`, and a Python value `0.5`, "
    "`int(3)`, `True`, `None` or `'text'`."
)


class _Unreadable(Exception):
    """Its message says what to write instead."""


def parse_input(text: str, device: torch.device, wants_number: bool = False) -> object:
    """The example that `text` describes.

    A bare `3` is a vector of that size, unless `wants_number` says that the parameter takes one.
    """
    if wants_number and text.strip().isdecimal():
        return int(text)
    try:
        return _value(text.strip(), device)
    except _Unreadable as advice:
        raise UsageError(f"`--input {text}` is not understood. {advice}") from None
    except RuntimeError as error:
        raise UsageError(f"`--input {text}` cannot be made: {error}") from None


def _value(text: str, device: torch.device) -> object:
    if number := re.fullmatch(r"int\((-?\d+)\)", text):
        return int(number[1])
    if len(text) > 2 and _CLOSING.get(text[0]) == text[-1] or text in ("[]", "{}"):
        return _container(text, device)
    if not _SHAPE.fullmatch(text):
        try:
            constant = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            constant = ...
        if constant is None or isinstance(constant, bool | int | float | str):
            return constant
    return _tensor(text, device)


def _container(text: str, device: torch.device) -> object:
    parts = list(_split(text[1:-1]))
    if text[0] == "(" and len(parts) == 1 and not text[:-1].rstrip().endswith(","):
        return _value(parts[0], device)  # As in Python, one item needs a comma to make a tuple.
    if text[0] != "{":
        items = [_item(part, device) for part in parts]
        return items if text[0] == "[" else tuple(items)
    entries = {}
    for part in parts:
        if not (entry := _KEY.fullmatch(part)):
            raise _Unreadable(f"`{part}` has no key. A dict is `{{image:2x4,mask:2x4:bool}}`.")
        key = int(entry[3]) if (entry[3] or "").isdecimal() else entry[1] or entry[2] or entry[3]
        if key in entries:
            raise _Unreadable(f"It has the key `{key}` twice.")
        entries[key] = _item(entry[4].strip(), device)
    return entries


def _item(text: str, device: torch.device) -> object:
    if text.isdecimal():
        raise _Unreadable(
            f"Inside brackets, `{text}` could be a size, a number or a vector. Write a shape as "
            f"`2x{text}`, a number as `int({text})`, and a vector as `{text}:float32`."
        )
    if not text:
        raise _Unreadable("One of its items is empty.")
    return _value(text, device)


def _split(text: str) -> Iterator[str]:
    """The parts between the commas that are outside all brackets and quotes."""
    awaited: list[str] = []
    part = ""
    for token in _TOKEN.findall(text):
        if token == "," and not awaited:
            yield part.strip()
            part = ""
            continue
        if token in _CLOSING:
            awaited.append(_CLOSING[token])
        elif token in _CLOSING.values() and (not awaited or awaited.pop() != token):
            raise _Unreadable("Its brackets do not match.")
        part += token
    if awaited:
        raise _Unreadable("Its brackets do not match.")
    if part.strip():
        yield part.strip()


def _tensor(text: str, device: torch.device) -> Tensor:
    sizes, *traits = (part.strip() for part in text.split(":"))
    if bracketed := _BRACKETED_SHAPE.fullmatch(sizes):
        sizes = (bracketed[1] or bracketed[2] or "").strip()
    names = [trait for trait in traits if trait != "grad"] or ["float32"]
    dtype = getattr(torch, names[0].removeprefix("torch."), None)
    is_mixed = "x" in sizes and "," in sizes  # `2x4,2x4` may be meant as two tensors.
    if not _SHAPE.fullmatch(sizes) or is_mixed or names[1:] or not isinstance(dtype, torch.dtype):
        raise _Unreadable(_HELP)
    shape = [int(size) for size in re.findall(r"\d+", sizes)]
    if dtype.is_floating_point or dtype.is_complex:
        tensor = torch.randn(shape, dtype=dtype)
    else:  # Zeros and ones are valid as indices, labels and masks.
        tensor = torch.randint(2, shape).to(dtype)
    return tensor.to(device).requires_grad_("grad" in traits)
