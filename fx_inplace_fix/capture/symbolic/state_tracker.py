"""The Python state that a forward can reach.

Code gets at state by name, so each name that it uses is followed before it runs. What is found
becomes a precondition of the trace, and is copied so that a change can be noticed and undone.
"""

from __future__ import annotations

import builtins
import functools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from operator import attrgetter, call
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.new_types import FrozenDict, LazyImport, is_imported
from ...compat.torch_private import CHILDREN, TENSOR_TABLES
from ...ir.site import Instruction, Place, place_at
from ..models import is_layer_class
from ..state import ShallowCopy
from .allowed import is_pure_builtin
from .kinds import (
    KNOWN_BY_NAME,
    STEADY_MODULES,
    WRAPPERS,
    has_hidden_state,
    is_inert,
    may_be_added_to_torch,
)
from .preconditions import Location, Preconditions
from .result import Untraceable

MAX_ITEMS = 2000  # Checking a larger container before each call would cost more than the guard.

_STOCK = "torch.", "builtins"
_MODULE_FIELDS = vars(nn.Module()).keys() - {"training"}
_contents = attrgetter("cell_contents")
_FUNCTION_PARTS = [attrgetter(name) for name in ("__code__", "__defaults__", "__kwdefaults__")]


class StateTracker:
    """Follows names from the model, its globals and its closures, as traced code uses them.

    For `self.config.scale`, it visits the model, waits until some code names `config`, visits
    that object, and so on. Attributes that no code names are never looked at.
    """

    def __init__(self, preconditions: Preconditions, substitute: Callable[[Any], Any]) -> None:
        self.preconditions = preconditions
        self.substitute = substitute
        self.seen: dict[int, Any] = {}
        self.tables: dict[int, Any] = {}
        self.used: dict[str, Instruction | None] = {}
        self.waiting: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
        self.followed: set[tuple[int, Any]] = set()
        self.functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        self.entered: set[int] = set()
        self.locations: dict[int, list[Location]] = defaultdict(list)
        self.owners: dict[int, nn.Module] = {}
        """The module behind each attribute table, by the table's id."""
        self.copies: list[tuple[ShallowCopy, str]] = []
        self.swapped: list[tuple[Any, Any, Any]] = []
        self.steady: list[types.ModuleType] = []
        self.legacy_types: list[type] = []
        """Those like `torch.FloatTensor` that were reached under other names."""
        self.pending: list[tuple[Any, str]] = []

    def visit(self, value: Any, name: str) -> None:
        self.pending.append((value, name))
        self._drain()

    def use(self, name: str, instruction: Instruction | None, stores: bool = False) -> None:
        """Some code is about to read or set attributes called `name`."""
        if stores or self.used.get(name) is None:
            self.used[name] = instruction
        for table in self.waiting.pop(name, ()):
            self._follow(table, name)
        self._drain()

    def read_global(self, table: dict[str, Any], name: str, instruction: Instruction) -> None:
        self.used.setdefault(name, instruction)
        self._follow(table, name)
        self._drain()

    def probe(self, owner: Any, name: str) -> None:
        """`getattr` or `hasattr` is about to look for `name`, which `owner` may lack for now."""
        self.use(name, None)
        if id(owner) in self.seen:
            self.preconditions.equal.add(functools.partial(hasattr, owner), name)
            self.pin(owner)

    def probe_all(self, module: nn.Module) -> None:
        """`getattr` or `hasattr` is about to look at `module`, for a name that is not known."""
        state = vars(module)
        own = (cls for cls in type(module).__mro__ if not cls.__module__.startswith(_STOCK))
        for table in (state, *(state[key] for key in TENSOR_TABLES), *map(vars, own)):
            if id(table) in self.owners:
                self.preconditions.equal.add(list, table)
            for key in table.keys() - _MODULE_FIELDS:
                if not key.startswith("__"):
                    self.use(key, None)

    def pin_classes(self) -> None:
        """Python may have asked for the class of any of the model's tensors."""
        for locations in self.locations.values():
            for location in locations:
                self.preconditions.class_at(location)

    def pin(self, value: Any) -> None:
        """Python has looked at this object itself, so no other tensor may take its place."""
        for table, key in self.locations.get(id(value), ()):
            self.preconditions.identical.add(table.__getitem__, key)

    def tensor_names(self) -> set[Any]:
        return {key for locations in self.locations.values() for _, key in locations}

    def conclude(self) -> None:
        """Adds what follows from all the names in use. The trace's own patches must have ended."""
        for key in self.locations:
            if vars(self.seen[key]).keys() & self.used.keys():
                self.pin(self.seen[key])
        # Libraries swap torch's functions for their own.
        for module in self.steady:
            for name in vars(module).keys() & self.used.keys():
                self.preconditions.identical.add(vars(module).get, name)
                inner = vars(module)[name]
                if isinstance(inner, types.ModuleType) and inner not in self.steady:
                    self.steady.append(inner)

    def read_switches(self, table: dict[str, Any], code: types.CodeType) -> None:
        """Torch keeps settings in globals, as `parametrize.cached()` does. `code` may read some."""
        for name in code.co_names:
            if type(table.get(name)) in (bool, int) and (id(table), name) not in self.followed:
                self.followed.add((id(table), name))
                self.preconditions.identical.add(table.get, name)

    def depend_on(self, question: Callable[[], object]) -> None:
        """Traced code has asked `question`, so the graph is for the present answer."""
        if (id(question), None) not in self.followed:
            self.followed.add((id(question), None))
            self.preconditions.equal.add(call, question)

    def enter(self, code: types.CodeType) -> None:
        self.entered.add(id(code))
        for function in self.functions.pop(id(code), ()):
            self._open_function(function)
        self._drain()

    def place_of(self, name: str) -> Place | None:
        instruction = self.used.get(name)
        return instruction and place_at(*instruction)

    def undo(self) -> str | None:
        """Restores all that changed. Returns the name of the first thing that the forward did."""
        for table, key, original in reversed(self.swapped):
            table[key] = original
        changes = [(saved.restore(), name) for saved, name in self.copies]
        self.swapped, self.copies = [], []
        found = [(keys, name) for keys, name in changes if keys is not None]
        names = [next((k for k in keys if k in self.used), name) for keys, name in found]
        return names[0] if names else None

    def _drain(self) -> None:
        while self.pending:
            self._visit(*self.pending.pop())

    def _follow(self, table: Any, key: Any, name: str | None = None) -> None:
        if (id(table), key) in self.followed:
            return None
        self.followed.add((id(table), key))
        if not isinstance(table, list) and key not in table:
            return self.preconditions.equal.add(table.__contains__, key)
        value = table[key]
        if type(value) is LazyImport and _is_globals(table) and is_imported(value):
            value = table[key] = value.resolve()  # Its first use would do this, and void the trace.
        if key in TENSOR_TABLES and id(value) in self.owners:  # As `parameters()` reads it.
            return self._visit_items(value, key)
        if isinstance(value, Tensor):
            self.locations[id(value)].append((table, key))
        if isinstance(value, Tensor) and id(table) in self.owners:
            self.preconditions.tensor_at((table, key))  # The graph reads it afresh in each call.
        else:
            self.preconditions.identical.add(table.__getitem__, key)
        self.pending.append((value, name or key))
        substitute = self.substitute(value)
        # A module's globals belong to all threads, and never get a stand-in.
        if substitute and isinstance(table, dict | list) and not _is_globals(table):
            self.swapped.append((table, key, value))
            table[key] = substitute
        return None

    def _hold(self, table: Mapping[str, Any], owner: Any, name: str) -> None:
        """Follows the attributes in `table` as their names come into use."""
        self.tables[id(table)] = table
        self.copies.append((ShallowCopy(owner), name))
        for key in list(table):
            self._await(table, key)

    def _await(self, table: Mapping[str, Any], key: str) -> None:
        if key in self.used:
            self._follow(table, key)
        else:
            self.waiting[key].append(table)

    def _visit(self, value: Any, name: str) -> None:
        if id(value) in self.seen or is_inert(value):
            return
        self.seen[id(value)] = value
        if id(value) in KNOWN_BY_NAME:
            self._refuse(name)
        if type(value) is type(torch.FloatTensor):
            self.legacy_types.append(value)
        elif type(value) is LazyImport:  # It may be for another path, and not even be installed.
            raise Untraceable(f"`{name}` is imported lazily", self.place_of(name))
        elif type(value) in WRAPPERS:
            self.pending += [(getattr(value, part), name) for part in WRAPPERS[type(value)]]
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, name)
        elif isinstance(value, types.BuiltinFunctionType):
            if not is_pure_builtin(value) and self.substitute(value) is None:
                self._refuse(name)
            if value.__self__ is not builtins:
                self.pending.append((value.__self__, name))
        elif isinstance(value, types.ModuleType):
            if value.__name__.partition(".")[0] in STEADY_MODULES:
                self.steady.append(value)
                self._await_additions(vars(value))
            else:
                self._hold(vars(value), vars(value), name)
        elif isinstance(value, type):
            self._visit_class(value, name)
        elif isinstance(value, Tensor):
            self._hold(vars(value), vars(value), name)
        else:
            self._visit_instance(value, name)

    def _visit_function(self, function: types.FunctionType, name: str) -> None:
        self._hold(vars(function), vars(function), name)
        if id(function.__code__) in self.entered:
            self._open_function(function)
        else:
            self.functions[id(function.__code__)].append(function)

    def _open_function(self, function: types.FunctionType) -> None:
        self.pending += [(function.__defaults__, ""), (function.__kwdefaults__, "")]
        for part in _FUNCTION_PARTS:  # A notebook's autoreload swaps them.
            self.preconditions.identical.add(part, function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if id(cell) not in self.seen and cell != types.CellType():
                self.seen[id(cell)] = cell
                self.used.setdefault(name, (function.__code__, 0))
                self.copies.append((ShallowCopy(cell), name))
                self.preconditions.identical.add(_contents, cell)
                self.pending.append((cell.cell_contents, name))

    def _visit_class(self, cls: type, name: str) -> None:
        home = cls.__module__.partition(".")[0]
        if home in ("builtins", "typing", "abc", "collections", "enum", "numpy"):
            return
        self.pending += [(base, name) for base in cls.__bases__]
        table = vars(cls)
        if issubclass(cls, nn.Module) and cls is not nn.Module:  # Export patches the base class.
            self.preconditions.identical.add(table.get, "forward")
            self.preconditions.identical.add(table.get, "__call__")
        if home == "torch":
            self._await_additions(table)
        else:
            self._hold(table, cls, name)
            self._await_shadows(table, cls)
            # Python calls special methods without naming them.
            for key, method in table.items():
                if isinstance(method, types.FunctionType):
                    self.pending.append((method, name))
                    if key.startswith("__") and key != "__init__":
                        self.preconditions.identical.add(table.get, key)

    def _await_additions(self, table: Mapping[str, Any]) -> None:
        """Torch's own tables are trusted, but not what other code may have put there."""
        for key, value in list(table.items()):
            if may_be_added_to_torch(value):
                self._await(table, key)

    def _await_shadows(self, table: Mapping[str, Any], cls: type) -> None:
        """An attribute that is added to `table` later may shadow one that `cls` gives now."""
        for base in cls.__mro__:
            if not base.__module__.startswith(_STOCK):
                for key in vars(base).keys() - table.keys():
                    self._await(table, key)

    def _visit_instance(self, value: Any, name: str) -> None:
        cls = type(value)
        if isinstance(value, torch.fx.GraphModule) and hasattr(cls, "fx_extras"):
            raise Untraceable(f"`{name}` is a converted model, which runs its own repairs")
        if has_hidden_state(value):
            self._refuse(name)
        self.pending.append((cls, name))
        if isinstance(value, dict | list | tuple | set | frozenset):
            self._visit_items(value, name)
        elif isinstance(value, FrozenDict):
            self._visit_items((*value, *value.values()), name)
        if isinstance(value, nn.Module):
            self._visit_module(value, name)
        elif hasattr(value, "__dict__") and cls is not OrderedDict:
            self._hold(vars(value), vars(value), name)
            if isinstance(value, types.SimpleNamespace):  # `==` and `str` read it without names.
                self._visit_items(vars(value), name)
            self.preconditions.identical.add(type, value)
            self.preconditions.identical.add(vars, value)
            # A new attribute may shadow the class's.
            self.preconditions.equal.add(len, vars(value))

    def _visit_items(self, items: Any, name: str) -> None:
        if len(items) > MAX_ITEMS:
            raise Untraceable(f"`{name}` has over {MAX_ITEMS} items", self.place_of(name))
        if isinstance(items, dict | list | set):
            self.copies.append((ShallowCopy(items), name))
            self.preconditions.equal.add(len if isinstance(items, list) else list, items)
        if isinstance(items, dict | set) and not all(type(key) is str for key in items):
            self.preconditions.equal.add(_types_in, items)  # 1, 1.0 and True are equal keys.
            self.pending += [(key, name) for key in items]
        if isinstance(items, dict | list):
            for key in list(items) if isinstance(items, dict) else range(len(items)):
                self._follow(items, key, name)
        else:
            self.pending += [(item, name) for item in items]

    def _visit_module(self, module: nn.Module, name: str) -> None:
        state = vars(module)
        self.preconditions.identical.add(type, module)
        for table in (state, *(state[key] for key in TENSOR_TABLES)):
            self.owners[id(table)] = module
        self.followed.add((id(state), CHILDREN))
        for key in TENSOR_TABLES:
            self._hold(state[key], state[key], name)
        self._hold(state, state, name)
        if isinstance(module, nn.ParameterList | nn.ParameterDict):  # They compute their names.
            self._follow(state, TENSOR_TABLES[0])
        children = state[CHILDREN]
        self.seen[id(children)] = children
        self.copies.append((ShallowCopy(children), name))
        if children or not is_layer_class(type(module)):
            self.preconditions.identical.add(state.get, CHILDREN)
            self.preconditions.equal.add(list, children.items())
        else:
            self.preconditions.empty.append(children)
        self.pending += [(child, key) for key, child in children.items()]
        self._await_shadows(state, type(module))

    def _refuse(self, name: str) -> None:
        raise Untraceable(f"`{name}` is not known to be free of side effects", self.place_of(name))


def _is_globals(table: dict[Any, Any] | list[Any]) -> bool:
    return isinstance(table, dict) and "__builtins__" in table


def _types_in(items: Any) -> list[type]:
    return list(map(type, items))
