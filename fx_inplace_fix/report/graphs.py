"""The diff of a graph's printout."""

from __future__ import annotations

import difflib
from collections import defaultdict, deque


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
    matcher = difflib.SequenceMatcher()
    # Difflib's own search is quadratic. It takes these blocks in place of it.
    matcher.matching_blocks = _common_blocks(before, after)  # type: ignore[attr-defined]
    lines = []
    for group in matcher.get_grouped_opcodes(context):
        (_, old, _, new, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        lines.append(f"@@ -{old + 1},{old_end - old} +{new + 1},{new_end - new} @@\n")
        for tag, old, old_end, new, new_end in group:
            if tag == "equal":
                lines += [f" {line}" for line in before[old:old_end]]
            else:
                lines += [f"-{line}" for line in before[old:old_end]]
                lines += [f"+{line}" for line in after[new:new_end]]
    return lines


def _common_blocks(before: list[str], after: list[str]) -> list[difflib.Match]:
    """The runs of lines that both have. A repair keeps their order, so one pass finds them."""
    positions: dict[str, deque[int]] = defaultdict(deque)
    for position, line in enumerate(after):
        positions[line].append(position)
    blocks: list[difflib.Match] = []
    reached = 0  # The position in `after` behind the last common line.
    for old, line in enumerate(before):
        later = positions[line]
        while later and later[0] < reached:
            later.popleft()
        if not later:
            continue
        new = later.popleft()
        if blocks and (blocks[-1].a + blocks[-1].size, reached) == (old, new):
            blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + 1)
        else:
            blocks.append(difflib.Match(old, new, 1))
        reached = new + 1
    return [*blocks, difflib.Match(len(before), len(after), 0)]
