"""A file before and after its edits, and the diff between the two."""

from __future__ import annotations

import difflib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...ir.site import Owner, owner_of


@dataclass(frozen=True)
class Change:
    """The old and the new bytes of one file, or of one notebook cell."""

    path: Path
    encoding: str
    before: bytes
    after: bytes

    @property
    def is_installed(self) -> bool:
        """Whether the file belongs to an installed package, and so is never written."""
        return owner_of(str(self.path)) is not Owner.USER

    def diff(self, base: Path) -> str:
        """A unified diff, for `git apply` or `patch -p1` in the folder `base`."""
        name = self.path.relative_to(base).as_posix() if self.path.is_file() else self.path.name
        end = "\t" if " " in name else ""  # `patch` ends a name at a space, unless a tab follows.
        # For those two, only a line feed ends a line. Python takes a lone carriage return too.
        texts = (data.decode(self.encoding) for data in (self.before, self.after))
        before, after = (io.StringIO(text, newline="\n").readlines() for text in texts)
        lines = difflib.unified_diff(before, after, f"a/{name}{end}", f"b/{name}{end}")
        unended = "\n\\ No newline at end of file\n"
        return "".join(line if line.endswith("\n") else line + unended for line in lines)

    def changed_lines(self) -> list[ChangedLine]:
        """The removed and the added lines alone, in the order of a diff."""
        before, after = (lines_of(data.decode(self.encoding)) for data in (self.before, self.after))
        found = []
        for tag, *span in difflib.SequenceMatcher(None, before, after).get_opcodes():
            if tag != "equal":
                for sign, lines, (start, end) in ("-", before, span[:2]), ("+", after, span[2:]):
                    found += [
                        ChangedLine(str(self.path), index + 1, sign, lines[index].rstrip("\r\n"))
                        for index in range(start, end)
                    ]
        return found


@dataclass(frozen=True)
class ChangedLine:
    """A line that a fix removes ("-", by its old number) or adds ("+", by its new number)."""

    file: str
    number: int
    sign: str
    text: str


def lines_of(text: str) -> list[str]:
    """Splits as Python's tokenizer does. `str.splitlines` would split at a form feed too."""
    return io.StringIO(text, newline="").readlines()


def repository_of(path: Path) -> Path | None:
    """The root of the git repository that holds the file `path`."""
    return next((folder for folder in path.parents if (folder / ".git").exists()), None)


def base_of(changes: Sequence[Change]) -> Path:
    """The folder that a diff's names start from: the working directory, if it holds every file.

    Neither `git apply` nor `patch` takes a name with `..` in it. So for a file further up, it is
    the root of the repository, or else the nearest folder that holds them all.
    """
    here = Path.cwd()
    paths = [change.path for change in changes if change.path.is_file()]
    folders = here, *filter(None, map(repository_of, paths[:1])), *here.parents
    return next(f for f in folders if all(path.is_relative_to(f) for path in paths))
