"""YAML in which text stays the text that was typed.

`no`, `0123`, `12:30` and dates are text. A scalar is a number or a boolean only if JSON writes it
the same way. The rest (`1.10`, `1e3`, `True`) are `AsTyped`: text, until `as_json` asks for the value.
"""

import json
import re
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from promptvet.config.files import MOST_YAML_CHARS, BoundedLoader, TooLarge
from promptvet.errors import InputError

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
