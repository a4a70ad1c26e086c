"""What is read from bytecode must be the same on each supported Python."""

import sys
from types import SimpleNamespace

import pytest

from fx_inplace_fix.compat import bytecode
from fx_inplace_fix.compat.bytecode import UNREADABLE

CONFIG = SimpleNamespace(name="gain", gain=2)


def arguments_of_getattr(function):
    found = []

    def on_event(frame, event, callee):
        if event == "c_call" and callee is getattr:
            found.append(bytecode.arguments_of_call(frame))

    sys.setprofile(on_event)
    try:
        function(CONFIG, "gain")
    finally:
        sys.setprofile(None)
    return found[0]


CALLS = {
    "locals": (lambda owner, name: getattr(owner, name), [CONFIG, "gain"]),
    "attribute": (lambda owner, name: getattr(CONFIG, owner.name, 1), [CONFIG, "gain", 1]),
    "computed": (lambda owner, name: getattr(owner, f"{name}".lower()), [CONFIG, UNREADABLE]),
    "item": (lambda owner, name: getattr([owner][0], name), [UNREADABLE, "gain"]),
    "branch": (lambda owner, name: getattr(owner, name or "name"), []),
}


@pytest.mark.parametrize("function, expected", CALLS.values(), ids=CALLS)
def test_the_arguments_of_a_builtin_are_read_again(function, expected):
    assert arguments_of_getattr(function) == expected


def probe(x):
    caller = sys._getframe(1)
    probe.waiting = bytecode.waiting_variables(caller.f_code, caller.f_lasti)
    return x


WAITING = {
    "left operand": (lambda x: x + probe(x), True),
    "list": (lambda x: [x, probe(x)], True),
    "method": (lambda x: x.__add__(probe(x)), True),
    "used up": (lambda x: abs(x) + probe(x), False),
    "own argument": (lambda x: 1 + probe(x), False),
    "loaded later": (lambda x: probe(x) + x, False),
}


@pytest.mark.parametrize("function, waits", WAITING.values(), ids=WAITING)
def test_a_variable_that_waits_on_the_stack(function, waits):
    function(1)
    assert ("x" in probe.waiting) == waits


def ordinary(self, x, *rest, flag=None, **options):
    a, *b = x.shape
    total = 0
    for layer in self.layers[1:]:
        total += layer(x, *rest, **options) if flag is None else -x[..., :a]
    assert not b or any(size > 0 for size in b), f"{a!r:>{total}}"
    with self.region():
        x[0], self.y = {"a": [i for i in b]}, lambda: total  # noqa: C416
    while isinstance(x, list) and x not in {1, a}:
        del x[0]
    return super(type(self), self).forward(~x)


def test_ordinary_code_has_only_known_instructions():
    steps = bytecode.steps_of(ordinary.__code__)
    assert {step.name for step in steps} <= bytecode.KNOWN_INSTRUCTIONS
    assert bytecode.updated_variables(ordinary.__code__) == {"total"}
    called = {step.argument for step in steps if step.loads_callee}
    assert {"isinstance", "type"} <= called and "list" not in called
