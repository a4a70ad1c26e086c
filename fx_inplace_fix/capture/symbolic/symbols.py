"""Stand-ins for Python values that only a real call knows, such as a batch size."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NoReturn

from torch import Tensor, fx

from ...effects.calls import Args, Op
from ...ir.site import is_ours
from .result import Untraceable
from .watch import current_watch, paused

Record = Callable[[Any, tuple[Any, ...], str], "Symbol"]
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
_MAKES_NEW_LIST = {(i.opname, i.arg) for i in dis.Bytecode("a + a * a") if i.opname == "BINARY_OP"}


def expect_length(items: Any, length: int) -> Any:
    """What unpacking into `length` names checks."""
    if len(items) != length:
        raise ValueError(f"expected {length} values to unpack, got {len(items)}")
    return items


class Symbol:
    """Records arithmetic on itself, and stops the trace where Python needs its value."""

    def __init__(self, record: Record, node: fx.Node, about: str, example: Any = None) -> None:
        self.record, self.node, self.about, self.example = record, node, about, example
        self.may_be_list = False

    def derive(self, function: Callable[..., Any], *args: Any) -> Symbol:
        with paused():
            result = self.record(function, args, self.about)
            result.may_be_list = any(map(_may_be_list, args))
            return result

    def force(self, *_: object) -> NoReturn:
        raise Untraceable(f"forward needs {self.about}")

    __bool__ = __index__ = __int__ = __float__ = __len__ = __hash__ = force
    __str__ = __repr__ = __contains__ = force
    __array_ufunc__ = None  # So that NumPy's numbers leave arithmetic to the symbol.

    def __format__(self, spec: str) -> str:
        # The message of a traced assertion decides nothing.
        return "?" if "_assert" in sys._getframe(1).f_code.co_names else self.force()

    def __getitem__(self, index: Any) -> Any:
        return self.derive(operator.getitem, self, index)

    def __iter__(self) -> Iterator[Any]:
        operation, length = _callers_instruction()
        if operation != "UNPACK_SEQUENCE":
            self.force()
        self.derive(expect_length, self, length)
        return iter([self[position] for position in range(length)])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` ends up here, and so do torch's own checks of its arguments.
        watch, caller = current_watch(), sys._getframe(1).f_code.co_filename
        is_tested = watch is not None and watch.testing_type and not is_ours(caller)
        if is_tested or _callers_instruction()[0] == "LOAD_ATTR":
            self.force()
        return type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.force()

    @classmethod
    def __torch_function__(cls, *_: object) -> NoReturn:
        # Having this makes torch accept a symbol for any argument. The tracer's mode goes first.
        raise Untraceable("a traced size is used outside the trace")


def _check_length(function: Op, args: Args, about: str) -> Symbol:
    pieces = args[0]
    if function is not expect_length:
        raise Untraceable(f"forward needs {about}")
    pieces.node.graph.call_function(function, (pieces.node, args[1]))
    return pieces


class Pieces(Symbol):
    """The outputs of `split`, `chunk` or `unbind`, whose number only a real call knows."""

    def __init__(self, node: fx.Node, make: Callable[[int], Tensor]) -> None:
        super().__init__(_check_length, node, "the number of pieces of a split tensor")
        self.make = make
        self.made: dict[int, Tensor] = {}

    def __getitem__(self, index: Any) -> Tensor:
        if type(index) is not int:
            self.force()
        if index not in self.made:
            with paused():
                self.made[index] = self.make(index)
        return self.made[index]


def _binary(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented  # The tensor's own operator records it.
        if function not in COMPARISONS and not _is_numeric(other):
            self.force()  # The result would hide a tensor or a None.
        if any(map(_may_be_list, (self, other))) and _callers_instruction() not in _MAKES_NEW_LIST:
            self.force()  # `+=` would change a list that other names may hold.
        return self.derive(function, *((other, self) if reflected else (self, other)))

    return method


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, Symbol | Number)


def _may_be_list(value: Any) -> bool:
    return value.may_be_list if isinstance(value, Symbol) else isinstance(value, list)


def _callers_instruction() -> tuple[str, int]:
    """The instruction that led to a symbol's special method, and its argument."""
    frame = sys._getframe(2)
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return dis.opname[operation], argument


for _name in _ARITHMETIC:
    setattr(Symbol, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), reflected=False))
    setattr(Symbol, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), reflected=True))
for _compare in COMPARISONS:
    setattr(Symbol, f"__{_compare.__name__}__", _binary(_compare, reflected=False))
Symbol.__neg__ = lambda self: self.derive(operator.neg, self)  # type: ignore[operator]
