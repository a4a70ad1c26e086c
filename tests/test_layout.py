"""Data flows one way through the package, and private torch names stay in one folder."""

import ast
import importlib.util
import re

import networkx as nx
from helpers import ROOT

PACKAGE = ROOT / "fx_inplace_fix"
# A stage may import only those before it.
STAGES = [
    "errors",
    "compat",
    "ir",
    "effects",
    "capture",
    "analysis",
    "backends.graph",
    "backends.runtime",
    "pipeline",
    "backends.source",
    "report",
    "wrappers",
    "examine",
    "api",
    "integrations",
    "core",
    "dropin",
]


def imports():
    names = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in PACKAGE.rglob("[!_]*.py")
    }
    for name, path in names.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                targets = [source, *(f"{source}.{alias.name}" for alias in node.names)]
                yield from ((name, target) for target in targets if target in names)


def test_there_is_no_import_cycle():
    graph = nx.DiGraph(imports())
    assert len(graph) > 50 and list(nx.simple_cycles(graph)) == []


def test_a_stage_imports_only_earlier_ones():
    def stage(module):
        return next(
            i for i, name in enumerate(STAGES) if f"{module}.".startswith(f"{PACKAGE.name}.{name}.")
        )

    assert [edge for edge in imports() if stage(edge[0]) < stage(edge[1])] == []


def test_private_torch_names_stay_in_one_folder():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|\._(version|base|modules|parameters|buffers)\b")
    users = {
        path.parent.name
        for path in PACKAGE.rglob("*.py")
        if private.search(path.read_text("utf-8"))
    }
    assert users == {"compat"}
