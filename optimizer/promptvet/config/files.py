"""Reads and writes users' text, JSON and YAML files, within limits and with errors that say what to do."""

import codecs
import io
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from promptvet.errors import CaseError, InputError
from promptvet_metrics.values import MOST_DEPTH, is_too_deep

# The most that a user's file or an agent's reply may hold.
#
# Each limit is far above real use, and keeps a mistake from filling memory.

MOST_FILE_BYTES = 500_000_000
MOST_YAML_CHARS = 50_000_000
MOST_CASE_CHARS = 10_000_000
MOST_ALIASED_VALUES = 2_000_000
MOST_CELLS = 10_000_000
MOST_REPLY_BYTES = 10_000_000
# A stream wraps every few characters in an event of its own.
MOST_STREAM_BYTES = 100_000_000
MOST_COMBINATIONS = 100_000
MOST_REPEATS = 10_000
MOST_REPEATED_ATTEMPTS = 1_000_000
MOST_CONCURRENCY = 10_000
MOST_FILLED_CHARS = 50_000_000
MOST_TEMPLATE_STEPS = 1_000_000


def too_large(what: str, most_bytes: int = MOST_REPLY_BYTES) -> CaseError:
    """The call was answered, so it is paid for."""
    return CaseError(f"{what} is too large: the limit is {most_bytes:,} bytes. Return less", answered=True)


@dataclass(frozen=True)
class _Extent:
    """How large a value is once its aliases are written out."""

    values: int
    chars: int
    depth: int


class TooLarge(yaml.MarkedYAMLError):
    pass


class BoundedLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._aliased_values = self._aliased_chars = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._check(self._depth <= MOST_DEPTH, f"is nested over {MOST_DEPTH} deep. Flatten it", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(node, event)
        elif isinstance(node, yaml.ScalarNode):
            self._check(not re.search("[\ud800-\udfff]", node.value), "has a surrogate code. Type the character", event)
            self._extents[node] = _Extent(1, len(node.value), 0)
        else:
            items = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            inner = [_Extent(1, 0, 0), *(self._extents[each] for each in items)]
            values, chars = sum(each.values for each in inner), sum(each.chars for each in inner)
            self._extents[node] = _Extent(values, chars, 1 + max(each.depth for each in inner))
        return node

    def _count_alias(self, node: yaml.Node, event: yaml.Event) -> None:
        self._check(node in self._extents, "an alias is inside its own anchor. Remove it", event)
        extent = self._extents[node]
        self._aliased_values += extent.values
        self._aliased_chars += extent.chars
        self._check(self._depth + extent.depth <= MOST_DEPTH, f"is nested over {MOST_DEPTH} deep. Flatten it", event)
        self._check(
            self._aliased_values <= MOST_ALIASED_VALUES and self._aliased_chars <= MOST_FILE_BYTES,
            f"aliases expand to over {MOST_ALIASED_VALUES:,} values or {MOST_FILE_BYTES:,} characters. Use fewer",
            event,
        )

    def _check(self, holds: bool, problem: str, event: yaml.Event) -> None:
        if not holds:
            raise TooLarge(None, None, problem, event.start_mark)  # type: ignore[arg-type]


def checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'unknown encoding "{name}". Use a name such as gbk, utf-16 or cp1252') from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def encoding_option(name: str) -> str:
    try:
        return checked_encoding(name)
    except ValueError as error:
        raise InputError(f"--encoding: {error}.") from None


def read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MOST_FILE_BYTES:
            raise InputError(f"{path}: has {size:,} bytes, and the limit is {MOST_FILE_BYTES:,}. Split it.")
        return path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Create it, or correct the path.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Give the path of a readable file.") from None


def read_text(path: Path, encoding: str = "utf-8-sig", advice: str = "Save it as UTF-8") -> str:
    return decode(read_bytes(path), path, encoding, advice)


def decode(content: bytes, path: Path, encoding: str = "utf-8-sig", advice: str = "Save it as UTF-8") -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError:
        raise InputError(f"{path}: is not {encoding.removesuffix('-sig')} text. {advice}.") from None


def parse_json(text: str, path: Path, line: int | None = None) -> Any:
    """Reads a whole file's text, or one `line` of it. A repeated key is an error."""

    place = f"{path}:{line}" if line else path
    too_deep = f"{place}: is nested over {MOST_DEPTH} deep. Flatten it."

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            repeated = next(key for key in keys if keys.count(key) > 1)
            raise InputError(f'{place}: the key "{repeated}" is repeated. Keep one.')
        return dict(pairs)

    try:
        # pandas writes NaN for an empty cell.
        value = json.loads(text, object_pairs_hook=unique, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        place = f"{path}:{line or error.lineno}"
        advice = "Use straight quotes, not curly ones" if re.search(r"[{\[,:]\s*[“”]", text) else "Correct it"
        raise InputError(f"{place}: is not JSON: {error.msg} (column {error.colno}). {advice}.") from None
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError:
        raise InputError(f"{place}: holds a number that is too long. Put it in quotes.") from None
    if is_too_deep(value):
        raise InputError(too_deep)
    return value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


def check_replaceable(path: Path, mark: str, kind: str) -> None:
    """Raises InputError if `path` holds something other than an earlier file of this kind."""
    if path.is_file() and (content := read_bytes(path)).strip() and mark.encode() not in content:
        raise InputError(f"{path}: exists, and is no {kind}. Give a new name, or remove it.")


def write_files(contents: Mapping[Path, str | bytes]) -> None:
    """Writes all of the files or none. A link stays a link, and a file keeps its permissions."""
    staged: list[tuple[Path, Path, Path | None]] = []
    replaced = 0
    try:
        for path, content in contents.items():
            target = path.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            draft, old = (target.with_name(f".{target.name}.{os.getpid()}.{each}") for each in ("new", "old"))
            staged.append((target, draft, old if target.exists() and len(contents) > 1 else None))
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
            if target.exists():
                shutil.copymode(target, draft)
            if staged[-1][2]:
                shutil.copy2(target, old)
        for path, draft, _ in staged:
            draft.replace(path)
            replaced += 1
    except BaseException as error:
        for target, _, kept in staged[:replaced]:
            kept.replace(target) if kept else target.unlink()
        if not isinstance(error, OSError):
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror}. Check the folder and its disk.") from None
    finally:
        for leftover in (each for _, *both in staged for each in both if each):
            leftover.unlink(missing_ok=True)


@dataclass(frozen=True)
class Git:
    """A command that fails raises InputError about `option`, with `why` or else git's own words."""

    folder: Path
    option: str

    def text(self, *arguments: str, why: str = "", text: str = "", env: Mapping[str, str] = {}) -> str:
        return os.fsdecode(self.run(*arguments, why=why, text=text, env=env)).strip()

    def run(self, *arguments: str, why: str = "", text: str = "", env: Mapping[str, str] = {}) -> bytes:
        try:
            command = ["git", "-c", f"core.hooksPath={os.devnull}", *arguments]
            done = subprocess.run(
                command, cwd=self.folder, input=text.encode(), env={**os.environ, **env}, capture_output=True
            )
        except FileNotFoundError:
            raise InputError(f"{self.option}: git is not installed. Install it, or leave that option out.") from None
        if done.returncode:
            raise InputError(f"{self.option}: {why or done.stderr.decode(errors='replace').strip().rstrip('.')}.")
        return done.stdout


# YAML in which text stays the text that was typed.
#
# `no`, `0123`, `12:30` and dates are text. A scalar is a number or a boolean only if JSON writes it
# the same way. The rest (`1.10`, `1e3`, `True`) are `AsTyped`: text, until `as_json` asks for the value.

_JSON_LIKE = re.compile(r"(-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|[tT]rue|TRUE|[fF]alse|FALSE)$")
_MERGE = "tag:yaml.org,2002:merge"


class AsTyped(str):
    __slots__ = ()


def as_json(value: Any) -> Any:
    """For free-form values (parameters, schemas), where `0.70` and `True` can only be meant as JSON."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    return json.loads(value.lower()) if isinstance(value, AsTyped) else value


def as_field(value: Any) -> Any:
    """For a case's field or a metric's value: labels stay as typed, and objects are JSON."""
    if isinstance(value, list):
        return [as_field(item) for item in value]
    return str(value) if isinstance(value, AsTyped) else as_json(value)


class _Loader(BoundedLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a value that starts with {{ needs quotes", key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f'the key "{key.value}" is repeated', key.start_mark)
            seen.add(key.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}

    def construct_json_like(self, node: yaml.ScalarNode) -> Any:
        if len(node.value) > sys.int_info.default_max_str_digits:
            return node.value
        value = json.loads(node.value.lower())
        return value if json.dumps(value) == node.value else AsTyped(node.value)


_Loader.yaml_implicit_resolvers = {}
_Loader.add_implicit_resolver("!json", _JSON_LIKE, None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"(~|null|)$"), None)
_Loader.add_implicit_resolver(_MERGE, re.compile(r"<<$"), None)
_Loader.add_constructor("!json", _Loader.construct_json_like)


@dataclass(frozen=True)
class Document:
    path: Path
    value: Any
    root: yaml.Node | None

    def line(self, keys: Sequence[str | int]) -> int:
        """The line of the value under `keys`, or of the nearest one above it that exists."""
        node, line = self.root, 0
        for key in keys:
            if isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
                start = node = node.value[key]
            elif isinstance(node, yaml.MappingNode) and (found := [p for p in node.value if p[0].value == key]):
                start, node = found[-1]
            else:
                break
            line = start.start_mark.line
        return line + 1


def parse_yaml(text: str, path: Path) -> Document:
    if len(text) > MOST_YAML_CHARS:
        limit = f"has {len(text):,} characters, and the limit for YAML is {MOST_YAML_CHARS:,}"
        raise InputError(f"{path}: {limit}. Keep this many cases as JSON Lines.")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        return Document(path, root and loader.construct_document(root), root)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Check the indentation and keys there, and quote text that holds any of : # { [ *"
        raise InputError(
            f"{path}{line}: {error.problem}.{'' if isinstance(error, TooLarge) else f' {advice}'}"
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{path}: holds a control character. Save it as plain UTF-8 text.") from None
    except (ValueError, KeyError, AttributeError):
        raise InputError(f"{path}: a value does not fit its !!tag. Remove the tag.") from None


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # YAML folds its rarer line breaks unless they are escaped; other loaders read `1e3` as a number.
        escaped = re.search("[\x85\u2028\u2029]", text) or _JSON_LIKE.match(text)
        style = '"' if escaped else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=float("inf"))
