"""The diff of a graph's printout."""

from __future__ import annotations

import difflib


def graph_diff(graphs: dict[str, tuple[str, str]]) -> str:
    """One diff for each mode, or a single one if the modes make the same changes."""
    by_change: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
    for mode, (before, after) in graphs.items():
        if before != after:
            hunks = _hunks(before.splitlines(keepends=True), after.splitlines(keepends=True))
            change = tuple(line for line in hunks if line[0] in "+-")
            by_change.setdefault(change, ([], hunks))[0].append(mode)
    return "".join(
        f"--- before ({' and '.join(modes)})\n+++ after ({' and '.join(modes)})\n{''.join(hunks)}"
        for modes, hunks in by_change.values()
    )


def _hunks(before: list[str], after: list[str], context: int = 2) -> list[str]:
    """Every line of a printout is unique and keeps its order, which allows a linear diff."""
    matcher = difflib.SequenceMatcher()
    position = {line: index for index, line in enumerate(after)}
    common = [(i, position[line], 1) for i, line in enumerate(before) if line in position]
    blocks: list[tuple[int, int, int]] = []
    for i, j, size in common:
        if blocks and (blocks[-1][0] + blocks[-1][2], blocks[-1][1] + blocks[-1][2]) == (i, j):
            i, j, size = (*blocks[-1][:2], blocks.pop()[2] + 1)
        blocks.append((i, j, size))
    matcher.matching_blocks = [*blocks, (len(before), len(after), 0)]  # type: ignore[attr-defined]
    lines = []
    for group in matcher.get_grouped_opcodes(context):
        (_, a, _, b, _), (_, _, a_end, _, b_end) = group[0], group[-1]
        lines.append(f"@@ -{a + 1},{a_end - a} +{b + 1},{b_end - b} @@\n")
        for tag, i, i_end, j, j_end in group:
            lines += [(" " if tag == "equal" else "-") + line for line in before[i:i_end]]
            lines += ["+" + line for line in after[j:j_end] if tag != "equal"]
    return lines
