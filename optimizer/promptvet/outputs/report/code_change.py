"""Splits a unified diff into its files, for the report and the terminal.

The diff is of the agent's code, after `vet --against`, or of what the agent did to its workspace. It may have been cut
short, so any text is accepted, and every line is kept but for git's headers that only repeat a file's name.
"""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MAX_EXCERPT_LINE_CHARS = 200

LineKind = Literal["same", "removed", "added", "note"]

_KINDS: dict[str, LineKind] = {"+": "added", "-": "removed"}
_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_GIT_HEADER = re.compile(r'diff --git .* "?b/(.*?)"?$')


class DiffLine(NamedTuple):
    """One line of a diff, with its leading sign. A "note" is a hunk's header, or a remark such as "new file mode"."""

    kind: LineKind
    text: str


@dataclass
class FileDiff:
    """The change in one file. `name` is empty for text that comes before any file's header."""

    name: str
    lines: list[DiffLine] = field(default_factory=list)

    @property
    def counts(self) -> str:
        """The numbers of lines added and removed, as in "+3 −1"."""
        kinds = [line.kind for line in self.lines]
        return f"+{kinds.count('added')} −{kinds.count('removed')}"


def file_diffs(diff: str) -> list[FileDiff]:
    """Returns the files of a unified diff, with or without git's headers."""
    files = [FileDiff("")]
    # Within a hunk, "--- a" is a removed line and no header, so the lines that are left of it are counted.
    old_left = new_left = 0
    has_git_header = False
    for line in re.split(r"\r?\n", diff.rstrip("\r\n")) if diff else []:
        if header := _GIT_HEADER.match(line):
            files.append(FileDiff(header[1]))
            old_left = new_left = 0
            has_git_header = True
        elif hunk := _HUNK.match(line):
            old_left, new_left = (int(count or 1) for count in hunk.groups())
            files[-1].lines.append(DiffLine("note", line))
        elif (old_left > 0 or new_left > 0) and line[:1] in ("+", "-", " ", ""):
            old_left -= line[:1] != "+"
            new_left -= line[:1] != "-"
            files[-1].lines.append(DiffLine(_KINDS.get(line[:1], "same"), line))
        elif line.startswith(("--- ", "+++ ")):
            if line.startswith("---") and not has_git_header:
                files.append(FileDiff(""))
            if not files[-1].name and line[4:] != "/dev/null":
                files[-1].name = re.sub(r"^[ab]/|\t.*", "", line[4:])
        elif not (has_git_header and line.startswith("index ")):
            # Any remark but "\ No newline at end of file" means that the hunk was cut short.
            if not line.startswith("\\"):
                old_left = new_left = 0
            files[-1].lines.append(DiffLine("note", line))
    return [file for file in files if file.name or file.lines]


def first_lines(files: list[FileDiff], count: int) -> tuple[list[DiffLine], int]:
    """Returns the first lines of the files, each file under its name and long lines cut, and how many are left out."""
    lines = []
    for file in files:
        lines += [DiffLine("note", f"=== {file.name}"), *file.lines] if file.name else file.lines
    shown = [
        line._replace(text=f"{line.text[:MAX_EXCERPT_LINE_CHARS]}…") if line.text[MAX_EXCERPT_LINE_CHARS:] else line
        for line in lines[:count]
    ]
    return shown, len(lines) - len(shown)
