"""The user's files that can call the code of one file, and the names that they define."""

from __future__ import annotations

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from ....ir.site import Owner, owner_of
from ..changes import repository_of
from ..fixes import CannotPatch
from ..source import Source, Sources

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef

_IMPORT = re.compile(rb"\b(?:from[ \t]+[\w.]+[ \t]+)?import\b[ \t]*(?:\([^)]*\)|.*)")
_NOT_THE_USERS = frozenset({"site-packages", "dist-packages", "node_modules", "__pycache__"})
_MOST_ENTRIES = 500  # A folder with more, and with no Python file, holds data.
_MOST_FILES = 100  # To parse for one name. A hundred take a few seconds.


class Node(NamedTuple):
    """A node of a syntax tree, with its file."""

    source: Source
    node: ast.AST


class Names:
    """Where each name occurs in one file."""

    def __init__(self, source: Source) -> None:
        self.variables: dict[str, list[ast.Name]] = defaultdict(list)
        self.attributes: dict[str, list[ast.Attribute]] = defaultdict(list)
        self.definitions: dict[str, list[Definition]] = defaultdict(list)
        self._in_scope: dict[ast.AST, dict[str, list[ast.Name]]] = {}
        self.imported: dict[str, str] = {}
        """The full name of each import, such as `torch.nn.functional` for `F`."""
        for node in source.parents:
            match node:
                case ast.Name():
                    self.variables[node.id].append(node)
                case ast.Attribute():
                    self.attributes[node.attr].append(node)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self.definitions[node.name].append(node)
                case ast.Import(names=names):
                    for alias in names:
                        package = alias.name.partition(".")[0]
                        self.imported[alias.asname or package] = (
                            alias.name if alias.asname else package
                        )
                case ast.ImportFrom(module=module, names=names):
                    for alias in names:
                        self.imported[alias.asname or alias.name] = f"{module or ''}.{alias.name}"

    def within(self, scope: ast.AST, name: str) -> list[ast.Name]:
        """The uses of a variable inside one function."""
        if scope not in self._in_scope:
            self._in_scope[scope] = defaultdict(list)
            for node in ast.walk(scope):
                if isinstance(node, ast.Name):
                    self._in_scope[scope][node.id].append(node)
        return self._in_scope[scope][name]

    @cached_property
    def classes(self) -> list[ast.ClassDef]:
        definitions = (each for found in self.definitions.values() for each in found)
        return [each for each in definitions if isinstance(each, ast.ClassDef)]


class Project:
    """Finds files by their imports. It goes by names alone, so it may find too many."""

    def __init__(self, sources: Sources, traced_files: list[str]) -> None:
        self.sources, self.traced_files = sources, traced_files
        self.names = cache(Names)
        self.family_of = cache(self._family_of)
        self._dependents = cache(self._find_dependents)
        self._mentions = cache(self._find_mentions)
        self._words = cache(_words_in)
        self._importers = cache(_importers)
        self._files = cache(_python_files)

    def definitions(self, source: Source, name: str) -> list[Node]:
        """The functions and classes, methods apart, that `name` may stand for in `source`."""
        original = self.names(source).imported.get(name, name).rpartition(".")[2]
        for file in source, *self.imported_by(source, name):
            found = [
                Node(file, definition)
                for definition in self.names(file).definitions.get(original, ())
                if not isinstance(file.parents[definition], ast.ClassDef)
            ]
            if found:
                return found
        return []

    def imported_by(self, source: Source, name: str) -> Iterator[Source]:
        """The user's files that `source` may have imported `name` from."""
        imported = self.names(source).imported
        full = imported.get(name) or imported.get("*")
        if full:
            modules, files = set(full.split(".")), self._files_around(source)
            yield from self._read([str(path) for path in files if _module_name(path) in modules])

    def methods(self, source: Source, cls: ast.ClassDef, name: str) -> list[Node]:
        """The definitions that `self.name` may stand for inside `cls`."""
        return [
            Node(file, method)
            for file, relative in self.family_of(source, cls)
            for method in ast.iter_child_nodes(relative)
            if isinstance(method, Function) and method.name == name
        ]

    def lineage(self, source: Source, cls: ast.ClassDef) -> list[Node]:
        """`cls` and its bases, the nearest first, as far as the user's files define them."""
        found = [Node(source, cls)]
        for file, derived in found:
            for base in getattr(derived, "bases", ()):
                found += [each for each in self.resolve(file, base) if each not in found]
        return found

    def resolve(self, source: Source, reference: ast.expr) -> list[Node]:
        """The definitions that `name` or `module.name` may stand for."""
        match reference:
            case ast.Name(id=name):
                return self.definitions(source, name)
            case ast.Attribute(value=ast.Name(id=module), attr=name):
                files = self.imported_by(source, module) if self.is_import(source, module) else ()
                return [found for file in files for found in self.definitions(file, name)]
        return []

    def is_import(self, source: Source, name: str) -> bool:
        return name in self.names(source).imported

    def users_of(self, source: Source, name: str) -> Iterator[Source]:
        """`source`, the files that the traces ran in, and those that may use its `name`."""
        files = [source.file, *self._mentions(source, name), *self.traced_files]
        return self._read(list(dict.fromkeys(files)))

    def is_common(self, source: Source, name: str) -> bool:
        """Whether too many files may use `name` to parse them all, as for `self.act` in a zoo."""
        return len(self._mentions(source, name)) > _MOST_FILES

    def traced(self) -> Iterator[Source]:
        return self._read(self.traced_files)

    def _find_mentions(self, source: Source, name: str) -> list[str]:
        """Thousands of files may import one module, so only those with the name get parsed."""
        files = self._dependents(source)
        if name.isascii():  # Any other name has other bytes in each encoding.
            files = [path for path in files if name.encode() in self._words(path)]
        return [str(path) for path in files]

    def _find_dependents(self, source: Source) -> list[Path]:
        """The files that import `source`, however far."""
        importers = self._importers(self._files_around(source))
        files: dict[Path, None] = {}
        modules = [_module_name(source.path)]
        for module in modules:
            for path in importers.get(module, ()):
                if path not in files:
                    files[path] = None
                    modules.append(_module_name(path))
        return list(files)

    def _files_around(self, source: Source) -> tuple[Path, ...]:
        """The files of the project that holds `source`.

        An installed file has none. It is never edited, and around it lies every other package.
        """
        if owner_of(source.file) is Owner.PACKAGE or not source.path.is_file():
            return ()
        return self._files(_root_of(source.path))

    def _family_of(self, source: Source, cls: ast.ClassDef) -> list[Node]:
        """The classes whose methods may run on one object with those of `cls`."""
        family = [Node(source, cls)]
        parents = [cls.name]
        for parent in parents:
            for file in self.users_of(source, parent):
                for child in self.names(file).classes:
                    bases = (ast.unparse(base).rpartition(".")[2] for base in child.bases)
                    if parent in bases and Node(file, child) not in family:
                        family.append(Node(file, child))
                        parents.append(child.name)
        return family + self.lineage(source, cls)[1:]

    def _read(self, files: list[str]) -> Iterator[Source]:
        for file in files:
            with suppress(CannotPatch):  # A file that is not Python calls nothing.
                yield self.sources[file]


def _root_of(file: Path) -> Path:
    """The repository, or else the folder that holds the file's outermost package."""
    top = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
    here = Path.cwd()
    # A script in the working directory can import from a folder that is no package.
    is_project = top.is_relative_to(here) and here != Path.home() and any(here.glob("*.py"))
    return repository_of(file) or (here if is_project else top)


def _python_files(root: Path) -> tuple[Path, ...]:
    found: list[Path] = []
    for folder, folders, files in os.walk(root):
        own = [Path(folder, name) for name in sorted(files) if name.endswith(".py")]
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        if is_environment or (not own and len(files) + len(folders) > _MOST_ENTRIES):
            folders.clear()
            continue
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f not in _NOT_THE_USERS)
        found += own
    return tuple(found)


def _importers(files: tuple[Path, ...]) -> dict[str, list[Path]]:
    """For each word in an import statement, the files that have it. Parsing all would be slow."""
    importers: dict[str, list[Path]] = defaultdict(list)
    for path in files:
        with suppress(OSError):
            lines = (line for line in _IMPORT.findall(path.read_bytes()))
            for word in set(re.findall(r"\w+", b" ".join(lines).decode(errors="replace"))):
                importers[word].append(path)
    return importers


def _words_in(path: Path) -> frozenset[bytes]:
    return frozenset(re.findall(rb"\w+", path.read_bytes()))


def _module_name(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem
