"""Changes a user's YAML file for `export`, and keeps its comments: the keys of an experiment, and a prompt's messages.

Only the text of what changed is replaced, so the rest of the file stays as its author laid it out.
"""

import json
import re
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import yaml

from promptvet.config.files import as_json, parse_yaml, to_yaml
from promptvet.config.prompts import parse_prompt
from promptvet.errors import ExportRefused, InputError
from promptvet.notices import Notice
from promptvet_metrics.records import Message, as_text


def comments_in(text: str, start: int = 0, end: int | None = None) -> list[str]:
    """Returns the comments between two offsets of a YAML text. A "#" inside a value starts none."""
    outside_values = list(text)
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and token.start_mark and token.end_mark:
            first, last = token.start_mark.index, token.end_mark.index
            if token.style in ("|", ">"):
                # The line that opens a block may end in a comment.
                first += len(text[first:last].partition("\n")[0])
            outside_values[first:last] = re.sub(".", "x", text[first:last])
    return re.findall(r"#[^\r\n]*", "".join(outside_values[start:end]))


def with_messages(text: str, path: Path, messages: list[Message]) -> str:
    """Returns a chat prompt's YAML with these messages in place of its own. Raises InputError if it is no prompt.

    An unchanged message keeps its text. The comments in a changed one move to the lines above it.
    """
    root = parse_yaml(text, path).root
    old = [as_text(message) for message in parse_prompt(text, path)]
    assert isinstance(root, yaml.SequenceNode)
    # Each message's text runs to the end of its last line, so the comments above a message belong to it.
    ends = [0, *(len(text[: _end_of(node)].rstrip()) for node in root.value)]
    ends[1:] = [end + len(text[end:].partition("\n")[0]) + 1 for end in ends[1:]]
    changes = SequenceMatcher(None, old, list(map(as_text, messages)), autojunk=False).get_opcodes()

    def rebuilt(keep_layout: bool) -> str:
        pieces = []
        for tag, old_start, old_end, new_start, new_end in changes:
            start, end = ends[old_start], ends[old_end]
            if tag == "equal" and keep_layout:
                pieces.append(text[start:end].removesuffix("\n") + "\n")
                continue
            pieces += [f"{comment}\n" for comment in comments_in(text, start, end)]
            for message in messages[new_start:new_end]:
                # PyYAML marks the end of the document after a block that ends in blank lines.
                pieces.append(re.sub(r"(?m)^\.\.\.\n", "", to_yaml([message])))
        return "".join(pieces + [f"{comment}\n" for comment in comments_in(text, ends[-1])])

    # Old and new text do not fit together if the list is indented or in brackets, or has anchors.
    with suppress(InputError):
        if parse_prompt(rebuilt(keep_layout=True), path) == messages:
            return rebuilt(keep_layout=True)
    return rebuilt(keep_layout=False)


def with_keys(text: str, path: Path, keys: dict[str, Any], is_judged: bool) -> str:
    """Returns an experiment's YAML with these top-level keys set, keeping its comments and layout.

    The agent's model is also the default judge. So if the experiment `is_judged` and names no judge, the old model is
    kept as the judge, and scores keep their meaning. With `keys={"model": "large"}`:

        model: small  # cheap    ->    model: large  # cheap
                                       judge: small

    Raises ExportRefused if the edit would change any other key, as it could through a YAML anchor.
    """
    written = parse_yaml(text, path).value
    if is_judged and "model" in keys and written.get("model") and not written.get("judge"):
        keys = keys | {"judge": written["model"]}
    with suppress(InputError):
        for key, value in keys.items():
            text = _with_key(text, path, key, value)
        if as_json(parse_yaml(text, path).value) == as_json(written | keys):
            return text
    by_hand = ", ".join(f"{key}: {as_text(value)}" for key, value in keys.items())
    raise ExportRefused(Notice("export_error.cannot_edit", path=path, keys=by_hand))


def _with_key(text: str, path: Path, key: str, value: Any) -> str:
    """Replaces the text of one top-level key's value, or appends the key if it is missing.

    The value is written as JSON, which is also valid YAML, unless it is a string that needs no quotes. The comments
    inside the old value move above the key.
    """
    root = parse_yaml(text, path).root
    assert isinstance(root, yaml.MappingNode)
    needs_no_quotes = isinstance(value, str) and yaml.safe_dump(value, allow_unicode=True).startswith(value)
    value_text = value if needs_no_quotes and not root.flow_style else json.dumps(value, ensure_ascii=False)
    newline = "\r\n" if "\r\n" in text else "\n"
    for key_node, value_node in root.value:
        if key_node.value == key:
            start, end = key_node.start_mark.index, _end_of(value_node)
            indent = " " * key_node.start_mark.column
            comments = "".join(comment + newline + indent for comment in comments_in(text, start, end))
            return f"{text[:start]}{comments}{text[start : key_node.end_mark.index]}: {value_text}{text[end:]}"
    return f"{text.rstrip()}{newline}{key}: {value_text}{newline}"


def _end_of(node: yaml.Node) -> int:
    """Returns the offset at which a YAML value's text ends.

    PyYAML's end mark for a block list or mapping lies after any comments that follow it, so the last item's is used.
    """
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end_of(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.index)
