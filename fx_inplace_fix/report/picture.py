"""Draws the dataflow around one hazard, before and after its repair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
from torch import fx

from ..ir.hazard import Hazard
from ..ir.plan import Conflict, Finding
from ..ir.trace import Value
from ..pipeline import Analysis, PlannedTrace
from .text import printable

MAX_ALIASES = 6  # A longer chain of views is shortened, so that a picture stays readable.
COLOURS = {
    "saver": ("#dbeafe", "#1d4ed8"),
    "alias": ("#fef3c7", "#b45309"),
    "write": ("#fee2e2", "#b91c1c"),
    "repair": ("#dcfce7", "#15803d"),
    "": ("#ffffff", "#9ca3af"),
}


@dataclass(frozen=True)
class Pictures:
    """The dataflow around a hazard. There is an `after` only where a graph was repaired."""

    before: nx.DiGraph[str]
    after: nx.DiGraph[str] | None


def pictures_of(hazard: Hazard, analyses: Sequence[PlannedTrace]) -> Pictures:
    """From the trace that has the hazard, or else a sketch of its two ops."""
    for is_same in (_same_lines, _same_write):
        for analysis in analyses:
            for finding, traced in analysis.hazards.items():
                if is_same(hazard, traced):
                    if isinstance(analysis, Analysis):
                        return _from_graph(finding, analysis)
                    return Pictures(_from_ops(finding, analysis), None)
    return Pictures(_sketch(hazard), None)


def _same_lines(a: Hazard, b: Hazard) -> bool:
    return _same_write(a, b) and (a.saved_at, a.tensor) == (b.saved_at, b.tensor)


def _same_write(a: Hazard, b: Hazard) -> bool:
    return a.written_at == b.written_at and bool(a.saver) == bool(b.saver)


def _from_ops(finding: Finding, planned: PlannedTrace) -> nx.DiGraph[str]:
    """A recorded run has no graph, so this draws the ops that make, save and write the tensor."""
    start = finding.save.value if isinstance(finding, Conflict) else finding.blocker
    chain = _chain(planned, start, finding.target)
    roles = {value.op: "alias" for value in chain if value.op}
    if isinstance(finding, Conflict):
        roles[finding.save.op] = "saver"
    roles[finding.writer] = "write"
    drawing: nx.DiGraph[str] = nx.DiGraph()
    for op in sorted(roles, key=lambda op: op.index):
        label = f"{op.site.module} ({op.name})" if op.is_layer else op.name
        drawing.add_node(f"op {op.index}", label=label, role=roles[op])
        for value in (value for value in op.operands if value in chain):
            source = f"op {value.op.index}" if value.op else f"tensor {value.name}"
            if value.op is None:
                drawing.add_node(source, label=value.name, role="alias")
            drawing.add_edge(source, f"op {op.index}")
    if isinstance(finding, Conflict):
        ends = f"op {finding.writer.index}", f"op {finding.save.op.index}"
        drawing.add_edge(*ends, clash="overwrites what it saved")
    return drawing


def _from_graph(finding: Finding, analysis: Analysis) -> Pictures:
    start = finding.save.value if isinstance(finding, Conflict) else finding.blocker
    nodes = analysis.trace.nodes
    chain = _chain(analysis, start, finding.target)
    roles = dict.fromkeys((nodes[value].name for value in chain if value in nodes), "alias")
    if isinstance(finding, Conflict):
        roles[nodes[finding.save.op].name] = "saver"
    elif start.op is not None:
        roles.setdefault(nodes[start.op].name, "alias")
    roles[nodes[finding.writer].name] = "write"

    old = {node.name: node for node in analysis.trace.graph.nodes}
    shown = set(roles)
    for name, role in roles.items():
        shown.update(node.name for node in old[name].all_input_nodes[:3] if role != "alias")
    shown.update(node.name for node in list(nodes[finding.writer].users)[:2])
    before = _drawing(old, old, shown, roles)
    if isinstance(finding, Conflict):
        label = "overwrites in the next call" if finding.next_call else "overwrites what it saved"
        before.add_edge(nodes[finding.writer].name, nodes[finding.save.op].name, clash=label)
    if finding in analysis.plan.unrepaired:
        return Pictures(before, None)

    new = {node.name: node for node in analysis.repaired.nodes}
    changed = {name for name in shown if _label(new[name], old) != _label(old[name], old)}
    pending = [new[name] for name in roles]
    while pending:
        node = pending.pop()
        for other in (*node.all_input_nodes, *node.users):
            if other.name not in old and other.name not in changed:
                changed.add(other.name)
                pending.append(other)
    return Pictures(
        before, _drawing(new, old, shown | changed, roles | dict.fromkeys(changed, "repair"))
    )


def _chain(analysis: PlannedTrace, start: Value, end: Value) -> list[Value]:
    """The aliases that lead from the saved tensor to the written one."""
    graph = analysis.flow.graph
    aliases = nx.subgraph_view(graph, filter_edge=lambda a, b: graph[a][b]["reason"] == "alias")
    chain: list[Any] = nx.shortest_path(aliases.to_undirected(as_view=True), start, end)
    half = MAX_ALIASES // 2
    return chain if len(chain) <= MAX_ALIASES else chain[:half] + chain[-half:]


def _drawing(
    nodes: dict[str, fx.Node], old: dict[str, fx.Node], shown: set[str], roles: dict[str, str]
) -> nx.DiGraph[str]:
    drawing: nx.DiGraph[str] = nx.DiGraph()
    for name, node in nodes.items():
        if name in shown:
            drawing.add_node(name, label=_label(node, old), role=roles.get(name, ""))
            drawing.add_edges_from((n.name, name) for n in node.all_input_nodes if n.name in shown)
    return drawing


def _label(node: fx.Node, old: dict[str, fx.Node]) -> str:
    if node.op == "output":
        return "return"
    if node.target is getattr:
        return f".{node.args[1]}"
    name = str(getattr(node.target, "__name__", node.target))
    if name.startswith("fx_extras.out_of_place"):
        return "the same layer, out of place"
    if "inplace" in node.kwargs:
        return f"{name}(inplace={node.kwargs['inplace']})"
    op = old.get(node.name, node).meta.get("op")
    return f"{name} ({op.name})" if op and node.op == "call_module" else name


def _sketch(hazard: Hazard) -> nx.DiGraph[str]:
    """For a hazard that was observed at run time, and has no graph around it."""
    drawing: nx.DiGraph[str] = nx.DiGraph()
    drawing.add_node("tensor", label=hazard.tensor, role="alias")
    drawing.add_node("write", label=hazard.writer or "unknown", role="write")
    drawing.add_edge("tensor", "write")
    if hazard.saver:
        drawing.add_node("saver", label=hazard.saver, role="saver")
        drawing.add_edge("tensor", "saver")
        drawing.add_edge("write", "saver", clash="overwrites what it saved")
    return drawing


def as_svg(drawing: nx.DiGraph[str]) -> str:
    """Raises ImportError without the `picture` extra."""
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, strict=False, bgcolor="transparent", ranksep=0.3)
    graph.node_attr.update(shape="box", style="rounded,filled", fontname="Helvetica", fontsize=11)
    graph.node_attr.update(height=0.3, margin="0.2,0.06")
    graph.edge_attr.update(color="#6b7280", arrowsize=0.7, fontname="Helvetica", fontsize=10)
    numbers = {name: number for number, name in enumerate(drawing)}
    for name, facts in drawing.nodes(data=True):
        fill, border = COLOURS[facts["role"]]
        label = _literal(facts["label"]) + (f"\\n{facts['role'].upper()}" if facts["role"] else "")
        graph.add_node(numbers[name], label=label, fillcolor=fill, color=border)
    for source, target, facts in drawing.edges(data=True):
        red = COLOURS["write"][1]
        clash = {"style": "dashed", "color": red, "fontcolor": red, "constraint": "false"}
        style = {**clash, "label": f" {facts['clash']}"} if "clash" in facts else {}
        graph.add_edge(numbers[source], numbers[target], **style)
    svg = graph.draw(format="svg", prog="dot").decode()
    return svg[svg.index("<svg") :]


def _literal(text: str) -> str:
    """Graphviz reads escapes and entities in a label, and takes `<...>` for markup."""
    text = printable(text).replace("\\", "\\\\").replace("&", "&amp;")
    return text.replace("<", "&lt;").replace(">", "&gt;")
