"""Where a prompt's parts live: reads each from its place, and writes a candidate's back into the same place.

    prompt:
      system: prompts/system.md              a whole file
      lookup: app/tools.py::lookup.__doc__   a string in a file of Python, YAML or JSON (`literals.py`)
      skill: skills/refunds/                 a folder

A folder is one part. A candidate holds each of its text files under a name such as "skill/references/rounding.md", and
its other files always stay as they are. A blank text stands for a file or a part that is left out.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from promptvet.config.files import decode, parse_yaml, read_bytes
from promptvet.config.folders import files_of, hash_entries
from promptvet.config.literals import expressions_in, read_literal, with_literal
from promptvet.config.prompts import Content, parse_prompt, prompt_file_text, text_of
from promptvet.errors import InputError, Problems, suggest
from promptvet.notices import Notice

KEY_MARK = "::"
SKILL_FILE = "SKILL.md"
# A command-line agent reads these if they are there, so leaving one out removes the file.
INSTRUCTION_FILES = (SKILL_FILE, "AGENTS.md", "CLAUDE.md", "GEMINI.md", "QWEN.md")
SOURCE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".tsx", ".jsx", ".go", ".java", ".rb", ".rs", ".cs")
MAX_FOLDER_FILES = 2000
# A larger file in a folder is data, and is not tuned.
MAX_TUNED_BYTES = 200_000

NEVER_TUNED = re.compile(r"(^|/)(\.|(node_modules|__pycache__)/|promptvet\.json$)")
FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?\n)---[ \t]*(?:\n+|\Z)", re.DOTALL)


class Place(NamedTuple):
    """Where one text lives: in `file`, under `key` if it is a string in there. `folder` is its part, if that is one."""

    file: Path
    key: str = ""
    folder: Path | None = None

    @property
    def is_instructions(self) -> bool:
        """Whether it belongs to a skill or an instruction file, which an agent reads as it is, with nothing filled."""
        return bool(self.folder) or self.file.name in INSTRUCTION_FILES

    def __str__(self) -> str:
        return f"{self.file}{KEY_MARK}{self.key}" if self.key else str(self.file)


class Files:
    """Reads files from the disk. A subclass reads them from a git revision."""

    def read(self, path: Path) -> bytes:
        """Returns a file's content. Raises InputError if there is none."""
        return read_bytes(path)

    def under(self, path: Path) -> list[Path] | None:
        """Returns the files at any depth of a folder, or None if the path is no folder."""
        return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else None

    def name(self, path: Path) -> Path:
        """Returns what an error message calls the file."""
        return path


def belongs_to(name: str, part: str) -> bool:
    """Returns whether a name in a candidate's `prompts` is that part, or a file of it."""
    return name == part or name.startswith(f"{part}/")


def left_out(prompts: Mapping[str, Content], part: str) -> dict[str, Content]:
    """Returns the prompts with all the text of one part made blank."""

    def blank(content: Content) -> Content:
        return "" if isinstance(content, str) else [message | {"content": ""} for message in content]

    return {name: blank(content) if belongs_to(name, part) else content for name, content in prompts.items()}


@dataclass(frozen=True)
class Parts:
    """An experiment's `prompt` setting as `written`, with the `folder` that its paths start from, and its `files`."""

    written: Mapping[str, str]
    folder: Path
    files: Files = field(default_factory=Files, compare=False)

    def part_of(self, name: str) -> str:
        """Returns the part that a name in a candidate's `prompts` belongs to. Raises InputError if there is none."""
        if parts := [part for part in self.written if belongs_to(name, part)]:
            return max(parts, key=len)
        raise InputError(Notice("part.unknown", part=name, advice=suggest(name, self.written, "parts")))

    def place(self, name: str) -> Place:
        """Returns the place of a name in a candidate's `prompts`. For a folder's own name, `file` is that folder."""
        part = self.part_of(name)
        file, _, key = self.written[part].partition(KEY_MARK)
        path = self.folder / file
        return Place(path, key) if name == part else Place(path / name.removeprefix(f"{part}/"), folder=path)

    def file_names(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the path of each name's file, from the nearest folder that holds all the parts.

        >>> Parts({"skill": "skills/refunds/", "tone": "skills/tone.md"}, Path()).file_names(["skill/SKILL.md", "tone"])
        {'skill/SKILL.md': 'refunds/SKILL.md', 'tone': 'tone.md'}
        """
        # Not resolved, so that a link keeps its own name.
        parents = [Path(os.path.abspath(self.place(part).file)).parent for part in self.written]  # noqa: PTH100
        parent = os.path.commonpath(parents) if parents else self.folder
        return {name: Path(os.path.relpath(self.place(name).file, parent)).as_posix() for name in names}

    def paths(self) -> list[Path]:
        """Returns the resolved path of each part's file or folder."""
        return [self.place(part).file.resolve() for part in self.written]

    def whole_files(self) -> set[Path]:
        """Returns the resolved path of each part that is a whole file or a folder."""
        return {place.file.resolve() for place in map(self.place, self.written) if not place.key}

    def untuned(self, tuned: Collection[str], hidden: Collection[Path] = ()) -> dict[str, str]:
        """Returns a hash of each file of a folder part that is not among the `tuned`, by a name like theirs."""
        return {
            f"{part}/{name}": hash_entries([entry])
            for part in self.written
            for name, entry in files_of(self.place(part).file, hidden).items()
            if f"{part}/{name}" not in tuned
        }

    def read(self, files: Files | None = None) -> dict[str, Content]:
        """Returns every part's content, as a candidate holds it. Raises InputError with each mistake."""
        prompts: dict[str, Content] = {}
        problems = Problems()
        for part in self.written:
            with problems.collect():
                prompts |= read_part(part, self.place(part), files or self.files)
        problems.raise_any()
        return prompts

    def patch(self, prompts: Mapping[str, Content], read: Callable[[Path], bytes | None]) -> dict[Path, bytes | None]:
        """Returns the new content of each file that must change to hold these prompts, or None to remove it.

        `read` gives a file's present content, or None if there is no such file. The paths are resolved.
        """
        changed: dict[Path, bytes | None] = {}
        for name, content in prompts.items():
            place = self.place(name)
            path = place.file.resolve()
            old = changed[path] if path in changed else read(path)
            if not holds(old, place, content):
                changed[path] = _with_content(old, place, content)
        return changed

    def objection(self, name: str, old: Content, new: Content) -> Notice | None:
        """Returns why `new` cannot stand where `old` does, or None."""
        place = self.place(name)
        if new == old:
            return None
        if place.key:
            expressions = expressions_in(read_bytes(place.file), place.file, place.key)
            lost = [expression for expression in expressions if expression not in text_of(new)]
            return Notice("trial.why_loses_placeholder", name=lost[0]) if lost else None
        if place.file.name == SKILL_FILE:
            return _front_matter_objection(text_of(old), text_of(new))
        return None


def read_part(part: str, place: Place, files: Files) -> dict[str, Content]:
    """Returns a part's content under its name or, for a folder, that of each text file. Raises InputError."""
    shown = files.name(place.file)
    if (paths := files.under(place.file)) is not None and not place.key:
        texts: dict[str, Content] = {f"{part}/{name}": text for name, text in _texts_in(place.file, paths, files)}
        if not texts:
            raise InputError(Notice("part.no_text_file", path=shown))
        return texts
    if place.file.suffix in SOURCE_SUFFIXES and not place.key:
        fix = Notice("part.name_a_string", file=place.file.name, mark=KEY_MARK)
        if place.file.suffix != ".py":
            fix = Notice("part.move_the_prompt")
        raise InputError(Notice("part.is_source", path=shown, fix=fix))
    return {part: content_in(files.read(place.file), place._replace(file=shown))}


def content_in(source: bytes, place: Place) -> Content:
    """Returns the content that a file's bytes hold at a place. Raises InputError if they hold none there."""
    if place.key:
        return read_literal(source, place.file, place.key)
    text = decode(source, place.file)
    return text if place.folder else parse_prompt(text, place.file)


def holds(source: bytes | None, place: Place, content: Content) -> bool:
    """Returns whether a file, which is None if it does not exist, has exactly this content at a place."""
    if source is None:
        return content == "" and not place.key
    with suppress(InputError):
        return content_in(source, place) == content
    return False


def _with_content(source: bytes | None, place: Place, content: Content) -> bytes | None:
    if place.key:
        if source is None:
            raise InputError(Notice("part.file_gone", path=place.file, key=place.key))
        return with_literal(source, place.file, place.key, text_of(content))
    if content == "" and place.is_instructions:
        return None
    return prompt_file_text(content, place.file.name).encode()


def _texts_in(folder: Path, paths: list[Path], files: Files) -> Iterator[tuple[str, str]]:
    """Yields the name and text of each file that can be tuned, with SKILL.md first. Hidden files may hold keys."""
    if len(paths) > MAX_FOLDER_FILES:
        raise InputError(
            Notice("part.too_many_files", path=files.name(folder), count=len(paths), limit=MAX_FOLDER_FILES)
        )
    names = [path.relative_to(folder).as_posix() for path in paths]
    for name in sorted(names, key=lambda name: (name != SKILL_FILE, name)):
        if NEVER_TUNED.search(name):
            continue
        content = files.read(folder / name)
        if name == SKILL_FILE:
            yield name, decode(content, files.name(folder / name))
        elif 0 < len(content) <= MAX_TUNED_BYTES and b"\0" not in content:
            with suppress(InputError):
                yield name, decode(content, folder / name)


def check_same_data(own: Path, other: Path) -> None:
    """Raises InputError if another version of a folder differs in more than its texts, as no candidate holds that."""
    ours, theirs = files_of(own), files_of(other)
    own_texts, texts = (dict(_texts_in(folder, Files().under(folder) or [], Files())) for folder in (own, other))
    for name in sorted(ours.keys() | theirs.keys()):
        if name in texts:
            is_same = os.access(own / name, os.X_OK) == os.access(other / name, os.X_OK)
        elif name in ours and name in theirs:
            is_same = hash_entries([ours[name]]) == hash_entries([theirs[name]])
        else:
            is_same = name in own_texts
        if not is_same:
            raise InputError(Notice("part.other_data", path=other / name, own=own / name))


def front_matter(text: str) -> dict[str, object]:
    """Returns the keys of a skill's front matter. There are none if it is missing, or is not valid YAML."""
    if match := FRONT_MATTER.match(text):
        with suppress(InputError):
            keys = parse_yaml(match[1], Path(SKILL_FILE)).value
            return keys if isinstance(keys, dict) else {}
    return {}


def _front_matter_objection(old: str, new: str) -> Notice | None:
    before, after = front_matter(old), front_matter(new)
    written, rewritten = FRONT_MATTER.match(old), FRONT_MATTER.match(new)
    # Agents accept some front matter that is not strict YAML.
    if not written or (rewritten and rewritten[1] == written[1]):
        return None
    if not after:
        return Notice("trial.why_bad_front_matter")
    if "name" in before and after.get("name") != before["name"]:
        return Notice("trial.why_renames_skill", name=str(before["name"]))
    description = after.get("description")
    if "description" in before and not (isinstance(description, str) and description.strip()):
        return Notice("trial.why_bad_front_matter")
    return None
