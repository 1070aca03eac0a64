"""Reads and writes users' files, with size limits and with errors that name the file, the cause and the fix.

YAML is read more strictly than usual, because test cases are full of labels that only look like other types. `no`,
`0123`, `12:30` and dates all stay text. A scalar is a number or a boolean only if JSON would write it the same way. One
in between, such as `1.10`, `1e3` or `True`, is an `AsTyped` string until `as_json` converts it:

    >>> value = parse_yaml("{country: no, count: 3, version: 1.10}", Path("case.yaml")).value
    >>> value
    {'country': 'no', 'count': 3, 'version': '1.10'}
    >>> as_json(value)
    {'country': 'no', 'count': 3, 'version': 1.1}
"""

import codecs
import io
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from promptvet.errors import CaseError, InputError
from promptvet.notices import Notice
from promptvet_metrics.records import MAX_DEPTH, is_too_deep

# Limits on a user's file and an agent's reply. Each is far above real use, and keeps a mistake from filling memory.
MAX_FILE_BYTES = 500_000_000
MAX_YAML_CHARS = 50_000_000
MAX_ALIASED_VALUES = 2_000_000
MAX_CASE_CHARS = 10_000_000
MAX_CELLS = 10_000_000
MAX_REPEATED_ATTEMPTS = 1_000_000
MAX_REPLY_BYTES = 10_000_000
# Higher than for a reply, since a stream wraps every few characters in an event of its own.
MAX_STREAM_BYTES = 100_000_000


def too_large(what: str, max_bytes: int = MAX_REPLY_BYTES) -> CaseError:
    """Returns the error for a model's or an agent's reply that is over its size limit. The call is still billed."""
    return CaseError(Notice("error.reply_too_large", what=what, limit=max_bytes), answered=True)


# --- Reading and writing ---


def state_folder() -> Path:
    """Returns the folder that holds promptvet's own files, such as the journal and the local MLflow store."""
    return Path(os.environ.get("PROMPTVET_HOME") or ".promptvet").expanduser().resolve()


def make_state_folder() -> Path:
    """Returns the state folder, after seeing to it that git ignores what promptvet keeps there."""
    home = state_folder()
    if not (home / ".gitignore").exists():
        # The folder may be one that the user has other files in.
        ignored = "journal.db*\nmlflow*\nevidence.json\nexports.json\n" if any(home.glob("*")) else "*\n"
        write_files({home / ".gitignore": ignored})
    return home


def read_bytes(path: Path) -> bytes:
    """Returns a file's content. Raises InputError if it is missing, unreadable or too large."""
    try:
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise InputError(Notice("file.too_large", path=path, size=size, limit=MAX_FILE_BYTES))
        return path.read_bytes()
    except FileNotFoundError:
        raise InputError(Notice("file.missing", path=path)) from None
    except OSError as error:
        raise InputError(Notice("file.unreadable", path=path, cause=str(error.strerror))) from None


def read_if_present(path: Path) -> bytes | None:
    """Returns a file's content, or None if there is no such file."""
    return read_bytes(path) if path.is_file() else None


def read_text(path: Path, encoding: str = "utf-8-sig", advice: str = "") -> str:
    """Returns a file's text. Raises InputError as `read_bytes` and `decode` do."""
    return decode(read_bytes(path), path, encoding, advice)


def decode(content: bytes, path: Path, encoding: str = "utf-8-sig", advice: str = "") -> str:
    """Decodes a file's content, with universal newlines. Raises InputError, ending in any `advice`, if that fails."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError:
        advice = advice or Notice("file.save_as_utf8")
        raise InputError(
            Notice("file.wrong_encoding", path=path, encoding=encoding.removesuffix("-sig"), advice=advice)
        ) from None


def checked_encoding(name: str) -> str:
    """Returns the codec to read with, which for UTF-8 skips a byte order mark. Raises ValueError if it is unknown."""
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(Notice("file.unknown_encoding", name=name)) from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def encoding_option(name: str) -> str:
    """Returns the codec for the `--encoding` option. Raises InputError if it is unknown."""
    try:
        return checked_encoding(name)
    except ValueError as error:
        raise InputError(Notice("input.sentence_at", place="--encoding", problem=error)) from None


def check_replaceable(path: Path, mark: str, kind: str) -> None:
    """Raises InputError if writing to `path` would overwrite a file that promptvet did not write.

    `mark` is a text that every file of this `kind`, such as "JUnit file", contains. A blank file may be replaced.
    """
    if not path.is_file():
        return
    content = read_bytes(path)
    if content.strip() and mark.encode() not in content:
        raise InputError(Notice("file.not_replaceable", path=path, kind=kind))


def write_files(contents: Mapping[Path, str | bytes]) -> None:
    """Writes all of the files, or writes none and raises InputError.

    All content goes to temporary files first, which are then renamed over their targets. If a rename fails, the earlier
    ones are undone. A symbolic link stays a link, and a file keeps its permissions.
    """
    staged: list[tuple[Path, Path]] = []
    backups: dict[Path, Path] = {}
    replaced: list[Path] = []
    try:
        for path, content in contents.items():
            target = path.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary = _temporary_path(target, "new")
            staged.append((target, temporary))
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)
            if target.exists():
                shutil.copymode(target, temporary)
                # A single file is replaced in one step, so it never has to be restored.
                if len(contents) > 1:
                    backups[target] = _temporary_path(target, "old")
                    shutil.copy2(target, backups[target])
        for path, temporary in staged:
            temporary.replace(path)
            replaced.append(path)
    except BaseException as error:
        for target in replaced:
            if target in backups:
                backups[target].replace(target)
            else:
                target.unlink()
        if not isinstance(error, OSError):
            raise
        raise InputError(Notice("file.unwritable", path=path, cause=str(error.strerror))) from None
    finally:
        for _, temporary in staged:
            temporary.unlink(missing_ok=True)
        for backup in backups.values():
            backup.unlink(missing_ok=True)


def _temporary_path(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.{os.getpid()}.{suffix}")


# --- Git ---

# Git sets these for a hook. They would lead a program in any other folder back to the user's repository.
GIT_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")


@dataclass(frozen=True)
class Git:
    """Runs git in `folder`, with hooks turned off. `option` is the command-line option that its errors name.

    Each command gets the environment `variables`, and the `settings`, such as "core.safecrlf=false".
    """

    folder: Path
    option: str
    variables: Mapping[str, str] = field(default_factory=dict)
    settings: Sequence[str] = ()

    def run(self, *arguments: str, why: str = "", text: str = "", env: Mapping[str, str] = {}) -> bytes:
        """Returns what a command prints, given `text` as its input.

        If it fails, raises InputError with `why`, or else with git's own words.
        """
        settings = [word for setting in (f"core.hooksPath={os.devnull}", *self.settings) for word in ("-c", setting)]
        inherited = {name: value for name, value in os.environ.items() if name not in GIT_VARIABLES}
        try:
            process = subprocess.run(
                ["git", *settings, *arguments],
                cwd=self.folder,
                input=text.encode(errors="surrogateescape"),
                env={**inherited, **self.variables, **env},
                capture_output=True,
            )
        except FileNotFoundError:
            raise InputError(Notice("git.not_installed", option=self.option)) from None
        if process.returncode:
            cause = why or process.stderr.decode(errors="replace").strip().rstrip(".")
            raise InputError(Notice("input.sentence_at", place=self.option, problem=cause))
        return process.stdout

    def text(self, *arguments: str, why: str = "", text: str = "", env: Mapping[str, str] = {}) -> str:
        """Runs a command as `run` does, and returns its output as stripped text."""
        return os.fsdecode(self.run(*arguments, why=why, text=text, env=env)).strip()

    def records(self, command: str, *arguments: str) -> list[str]:
        """Returns what a command such as `ls-files` lists, with each file's name exactly as it is."""
        return os.fsdecode(self.run(command, "-z", *arguments)).split("\0")[:-1]


# --- JSON ---


def parse_json(text: str, path: Path, line: int | None = None) -> Any:
    """Returns the value in a file's text, or in one `line` of it.

    Raises InputError if it is not JSON, repeats a key or is nested too deeply.
    """
    place = f"{path}:{line}" if line else path

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            repeated = next(key for key in keys if keys.count(key) > 1)
            raise InputError(Notice("file.repeated_json_key", place=place, key=repeated))
        return dict(pairs)

    try:
        # pandas writes NaN for an empty cell.
        value = json.loads(text, object_pairs_hook=without_repeats, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        place = f"{path}:{line or error.lineno}"
        advice = Notice("file.straight_quotes") if re.search(r"[{\[,:]\s*[“”]", text) else Notice("file.correct_it")
        raise InputError(
            Notice("file.not_json", place=place, cause=error.msg, column=error.colno, advice=advice)
        ) from None
    except RecursionError:
        raise InputError(Notice("file.too_deep", place=place, limit=MAX_DEPTH)) from None
    except ValueError:
        raise InputError(Notice("file.long_number", place=place)) from None
    if is_too_deep(value):
        raise InputError(Notice("file.too_deep", place=place, limit=MAX_DEPTH))
    return value


def to_json(value: Any) -> str:
    """Returns the text of an indented JSON file."""
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


# --- YAML ---

# A JSON number, or a boolean in any of its usual spellings.
_JSON_SCALAR = re.compile(r"(-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|[tT]rue|TRUE|[fF]alse|FALSE)$")


@dataclass(frozen=True)
class Document:
    """A parsed YAML file, which can give the line of any key for an error message.

    `root` is the syntax tree. It is None if the file is empty, or the value was given in Python.
    """

    path: Path
    value: Any
    root: yaml.Node | None = None

    def line(self, keys: Sequence[str | int]) -> int:
        """Returns the line number of the value under `keys` or, if that is missing, of its nearest ancestor."""
        node = self.root
        line = 0
        for key in keys:
            if isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode):
                pairs = [(key_node, value_node) for key_node, value_node in node.value if key_node.value == key]
                if not pairs:
                    break
                # Keys merged in with `<<` come first, and the last one wins.
                key_node, node = pairs[-1]
                line = key_node.start_mark.line
            else:
                break
        return line + 1

    def location(self, keys: Sequence[str | int]) -> str:
        """Returns `path:line` for the value under `keys`, or only the path if the document has no lines."""
        return f"{self.path}:{self.line(keys)}" if self.root else str(self.path)


def parse_yaml(text: str, path: Path) -> Document:
    """Returns the document in a file's text. Raises InputError if it is not YAML, repeats a key or is too large."""
    if len(text) > MAX_YAML_CHARS:
        raise InputError(Notice("file.yaml_too_large", path=path, size=len(text), limit=MAX_YAML_CHARS))
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        return Document(path, root and loader.construct_document(root), root)
    except yaml.MarkedYAMLError as error:
        place = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else path
        if isinstance(error, _YamlLimitError):
            raise InputError(Notice("input.sentence_at", place=place, problem=str(error.problem))) from None
        raise InputError(Notice("file.not_yaml", place=place, cause=str(error.problem))) from None
    except yaml.YAMLError:
        raise InputError(Notice("file.control_character", path=path)) from None
    except (ValueError, KeyError, AttributeError):
        raise InputError(Notice("file.wrong_tag", path=path)) from None


def to_yaml(value: Any) -> str:
    """Returns the text of a YAML file, with keys in their order, long lines unbroken, and no aliases."""
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=float("inf"))


class AsTyped(str):
    """A YAML scalar such as `1.10` or `True`, which may be meant as a label or as a number or boolean."""

    __slots__ = ()


def as_json(value: Any) -> Any:
    """Returns the value with each `AsTyped` read as a JSON number or boolean, at any depth.

    This is for parameters and schemas, where `temperature: 0.70` means the number 0.7 and not the label "0.70".
    """
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    return json.loads(value.lower()) if isinstance(value, AsTyped) else value


def as_field(value: Any) -> Any:
    """Resolves the `AsTyped` scalars in a case's field or a metric's option.

    Alone or in a list, such a scalar is a label and stays text. Inside an object, it is read as JSON.
    """
    if isinstance(value, list):
        return [as_field(item) for item in value]
    return str(value) if isinstance(value, AsTyped) else as_json(value)


class _YamlLimitError(yaml.MarkedYAMLError):
    """Valid YAML that is refused. Its `problem` already ends with the fix."""

    def __init__(self, problem: str, event: yaml.Event) -> None:
        super().__init__(None, None, problem, event.start_mark)  # type: ignore[arg-type]


class _ExpandedSize(NamedTuple):
    """How large a value is once its aliases are written out."""

    values: int
    chars: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Keeps scalars as they were typed. Refuses repeated keys and, before any value is built, alias bombs and depth."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._sizes: dict[yaml.Node, _ExpandedSize] = {}
        self._depth = 0
        self._aliased_values = 0
        self._aliased_chars = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if self._depth > MAX_DEPTH:
            raise _YamlLimitError(Notice("file.yaml_too_deep", limit=MAX_DEPTH), event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(node, event)
        elif isinstance(node, yaml.ScalarNode) and re.search("[\ud800-\udfff]", node.value):
            raise _YamlLimitError(Notice("file.surrogate"), event)
        else:
            self._sizes[node] = self._measure(node)
        return node

    def _measure(self, node: yaml.Node) -> _ExpandedSize:
        if isinstance(node, yaml.ScalarNode):
            return _ExpandedSize(values=1, chars=len(node.value), depth=0)
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes = [self._sizes[child] for child in children]
        return _ExpandedSize(
            values=1 + sum(size.values for size in sizes),
            chars=sum(size.chars for size in sizes),
            depth=1 + max((size.depth for size in sizes), default=0),
        )

    def _count_alias(self, node: yaml.Node, event: yaml.Event) -> None:
        """Adds the expanded size of an alias's target to the totals, and raises if they pass a limit."""
        # A node is measured when it ends, so one with no size is still open.
        if node not in self._sizes:
            raise _YamlLimitError(Notice("file.alias_in_anchor"), event)
        size = self._sizes[node]
        self._aliased_values += size.values
        self._aliased_chars += size.chars
        if self._depth + size.depth > MAX_DEPTH:
            raise _YamlLimitError(Notice("file.yaml_too_deep", limit=MAX_DEPTH), event)
        if self._aliased_values > MAX_ALIASED_VALUES or self._aliased_chars > MAX_FILE_BYTES:
            raise _YamlLimitError(
                Notice("file.many_aliases", values=MAX_ALIASED_VALUES, characters=MAX_FILE_BYTES), event
            )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            # YAML reads an unquoted {{name}} as a mapping whose key is a mapping.
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, Notice("file.needs_quotes"), key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, Notice("file.repeated_yaml_key", key=key.value), key.start_mark)
            seen.add(key.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}

    def construct_json_scalar(self, node: yaml.ScalarNode) -> Any:
        """Returns a number or a boolean if JSON writes it exactly as typed, and otherwise an `AsTyped`."""
        # Python refuses to parse an integer this long.
        if len(node.value) > sys.int_info.default_max_str_digits:
            return node.value
        value = json.loads(node.value.lower())
        return value if json.dumps(value) == node.value else AsTyped(node.value)


# Replaces YAML's rules for guessing a scalar's type with three: JSON scalars, null, and the merge key `<<`.
_Loader.yaml_implicit_resolvers = {}
_Loader.add_implicit_resolver("!json", _JSON_SCALAR, None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"(~|null|)$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"<<$"), None)
_Loader.add_constructor("!json", _Loader.construct_json_scalar)


class _Dumper(yaml.SafeDumper):
    """A dumper whose text reads back unchanged, with several lines written as a block."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        # YAML folds its rarer line breaks unless they are escaped, and other loaders read `1e3` as a number.
        if re.search("[\x85\u2028\u2029]", text) or _JSON_SCALAR.match(text):
            style = '"'
        elif "\n" in text:
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)
