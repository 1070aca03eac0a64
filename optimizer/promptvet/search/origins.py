"""What the search must know of a part that is a string in source, a skill's file or an instruction file.

Such a part has an `Origin`, which says what kind of text it is. That decides what the proposer model is told, whether
braces are slots, and whether the part can take added rules and few-shot examples. An ordinary prompt file has none.

The later sections keep an edit in the form that its place needs: a docstring's indentation, a skill's front matter,
and a script's syntax.
"""

import ast
import json
import re
import shutil
import subprocess
import textwrap
import tomllib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePath
from typing import Literal

import yaml

from promptvet.config.files import read_bytes
from promptvet.config.literals import expressions_in
from promptvet.config.parts import FRONT_MATTER, SKILL_FILE, Parts, Place
from promptvet.config.prompts import Content, text_of
from promptvet.config.templates import PLAIN, PlainSyntax, Syntax

Kind = Literal[
    "skill", "instructions", "reference", "code", "tool", "signature", "docstring", "description", "constant", "key"
]

# What the proposer model is told that each kind of text is.
KINDS: dict[Kind, str] = {
    "skill": "the main file of a skill. The agent decides by its `description` whether to load it, and then follows it",
    "instructions": "an instruction file, which the agent reads before it starts",
    "reference": "a supporting file of a folder of instructions, which the agent reads only if it is led to it",
    "code": "a script or a data file in a folder of instructions",
    "tool": "a function's docstring, which the model reads as the description of that tool",
    "signature": "the docstring of a DSPy signature, which the model reads as the instruction for that step",
    "docstring": "a docstring, which the model reads as the description of that class or module",
    "description": "the description of one field or tool, which the model reads in a schema",
    "constant": "a string constant, which the owner's own program sends to the model",
    "key": "a key of a config file, which the owner's own program sends to the model",
}
# Any other file in a folder is a script or data.
PROSE_SUFFIXES = (".md", ".markdown", ".mdx", ".mdc", ".txt", ".rst", ".adoc")


class VerbatimSyntax(PlainSyntax):
    """The syntax of a text in which nothing is filled, so that braces are ordinary characters."""

    def names(self, text: str) -> dict[str, int]:
        """Returns no variables."""
        return {}

    def slots(self, text: str) -> dict[str, str]:
        """Returns no slots."""
        return {}

    def literal(self, text: str) -> str:
        """Returns the whole text."""
        return text


VERBATIM = VerbatimSyntax()


@dataclass(frozen=True)
class Origin:
    """Where a part's text lives, and what kind of text it is.

    Attributes:
        place: The place as the experiment writes it, such as "app/tools.py::lookup.__doc__".
        folder: The name of the folder part that the text is a file of, if any.
        expressions: An f-string's expressions, such as "{today}".
        margin: For a docstring, the indentation of its statement.
    """

    kind: Kind
    place: str
    syntax: Syntax = VERBATIM
    folder: str = ""
    expressions: tuple[str, ...] = ()
    margin: str | None = None

    @property
    def is_instructions(self) -> bool:
        """Whether it is a whole file of a skill or of instructions, and not a string in source."""
        return self.kind in ("skill", "instructions", "reference", "code")

    @property
    def is_supporting(self) -> bool:
        """Whether it is a file of a folder other than the main one, so that the agent may never read it."""
        return self.kind in ("reference", "code")

    @property
    def function(self) -> str:
        """The name of the function whose docstring it is."""
        return re.split(r"::|\.", self.place)[-2]

    def takes_examples(self, are_asked_for: bool) -> bool:
        """Returns whether few-shot examples may go here. `are_asked_for` means that the user set `search.examples`."""
        if self.kind in ("skill", "instructions"):
            return are_asked_for
        return self.kind in ("signature", "constant", "key")


def origins_of(parts: Parts, prompts: Mapping[str, Content], syntax: Syntax, has_own_agent: bool) -> dict[str, Origin]:
    """Returns the origin of each name in a candidate's prompts that has one. `syntax` is the experiment's."""
    origins = {}
    for name, content in prompts.items():
        place = parts.place(name)
        part = parts.part_of(name)
        written = parts.written[part]
        if place.key:
            # A program fills only some of its strings, and those have slots or escapes.
            text = text_of(content)
            is_template = syntax.parses(text) and syntax.literal(text) != text
            origin = _origin_in_source(place, written, syntax if is_template else PLAIN)
        elif place.folder:
            origin = Origin(_kind_of_file(place), written.rstrip("/") + name.removeprefix(part), folder=part)
        elif place.is_instructions:
            origin = Origin(_kind_of_file(place), written)
        else:
            continue
        # The built-in agent fills every part, so there a new slot could show the model a case's expected answer.
        origins[name] = origin if has_own_agent else replace(origin, syntax=syntax)
    return origins


def _kind_of_file(place: Place) -> Kind:
    is_at_the_top = place.folder in (None, place.file.parent)
    if is_at_the_top and Place(place.file).is_instructions:
        return "skill" if place.file.name == SKILL_FILE else "instructions"
    return "reference" if place.file.suffix.lower() in PROSE_SUFFIXES else "code"


def _origin_in_source(place: Place, written: str, syntax: Syntax) -> Origin:
    if place.file.suffix != ".py":
        is_description = place.key.rpartition(".")[2] == "description"
        return Origin("description" if is_description else "key", written, syntax)

    source = read_bytes(place.file)
    node = _definition(source, place.key.removesuffix("__doc__").rstrip("."))
    if place.key.endswith("__doc__"):
        kind: Kind = "tool" if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) else "docstring"
        if isinstance(node, ast.ClassDef) and any("Signature" in ast.unparse(base) for base in node.bases):
            kind = "signature"
        return Origin(kind, written, margin=_margin_of_body(source, node))

    expressions = tuple(expressions_in(source, place.file, place.key))
    keywords = {child.arg for child in ast.walk(node) if isinstance(child, ast.keyword)} if node else set()
    if keywords & {"description", "desc"}:
        return Origin("description", written, expressions=expressions)
    is_f_string = node and any(isinstance(child, ast.JoinedStr) for child in ast.walk(node))
    return Origin("constant", written, VERBATIM if is_f_string else syntax, expressions=expressions)


def _definition(source: bytes, dotted_name: str) -> ast.AST | None:
    """Returns the function, class, assignment or keyword argument with this name. No name is the module."""
    try:
        node: ast.AST | None = _parse_python(source)
    except SyntaxError:
        # The agent's own interpreter may be newer than this one.
        return None
    for name in filter(None, dotted_name.split(".")):
        node = next((child for child in ast.walk(node) if _defines(child, name)), None) if node else None
    return node


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.keyword):
        return node.arg == name
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return any(isinstance(target, ast.Name) and target.id == name for target in targets)
    return isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)) and node.name == name


def _margin_of_body(source: bytes, node: ast.AST | None) -> str:
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return ""
    return _indentation(source.splitlines()[node.body[0].lineno - 1].decode(errors="replace"))


def _parse_python(source: str | bytes) -> ast.Module:
    # Python warns of such things as an unknown escape, which are not promptvet's business.
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


# Docstrings. The search edits one without its margin, and then puts the margin back.

# The first line of a section that frameworks parse, in Google's, NumPy's or Sphinx's style.
_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Params|Keyword Args|Attributes|Returns|Yields|Raises):[ \t]*$"
    r"|\w[\w ]*\n-{3,}[ \t]*$|:(?:param|returns?|raises)\b)",
    re.MULTILINE,
)


def without_margin(docstring: str) -> str:
    """Returns a docstring as `inspect.cleandoc` does, but keeps its tabs, and the indentation under a first "Args:"."""
    first, _, rest = docstring.partition("\n")
    if _SECTION.match(first):
        closing = rest.rpartition("\n")[2]
        rest = re.sub(f"(?m)^{closing}", "", rest) if closing.isspace() else rest
    else:
        rest = textwrap.dedent(rest)
    return f"{first}\n{rest}".strip()


def with_margin(text: str, original: str, statement_margin: str) -> str:
    """Returns a text as a docstring that opens, is indented and closes as the `original` docstring does."""
    if text == without_margin(original):
        return original
    later_lines = [line for line in original.split("\n")[1:] if line.strip()]
    margin = statement_margin
    if later_lines and not _SECTION.match(original):
        margin = min(map(_indentation, later_lines), key=len)
    opening = original[: len(original) - len(original.lstrip())]
    closing = original[len(original.rstrip()) :]

    first, *rest = without_margin(text).split("\n")
    if rest and "\n" not in original:
        closing = f"\n{margin}"
    lines = [first, *(margin + line if line.strip() else "" for line in rest)]
    return opening + "\n".join(lines) + closing


def split_at_sections(docstring: str) -> tuple[str, str]:
    """Splits a docstring that has no margin into its description, and the sections from "Args:" or the like on."""
    section = _SECTION.search(docstring)
    start = section.start() if section else len(docstring)
    return docstring[:start], docstring[start:]


def _indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


# Front matter


def split_front_matter(text: str) -> tuple[str, str]:
    """Splits a file's text into its front matter, with the blank lines after it, and its body."""
    match = FRONT_MATTER.match(text)
    end = match.end() if match else 0
    return text[:end], text[end:]


def with_front_matter(rewrite: str, current: str) -> str:
    """Returns a rewrite with the current front matter put back, if it has no trace of any. Nothing else is repaired."""
    front_matter, body = split_front_matter(current)
    trace = re.compile(r"\A\s*---|^(?:name|description)[ \t]*:.*", re.MULTILINE)
    if any(found not in body or found.endswith("---") for found in trace.findall(rewrite)):
        return rewrite
    return front_matter + rewrite


# Scripts and data files

# Commands that check the syntax of the script on their standard input, and do not run it.
_SYNTAX_CHECKS = {
    ".sh": ["bash", "-n"],
    ".bash": ["bash", "-n"],
    ".js": ["node", "--check"],
    ".cjs": ["node", "--check"],
    ".mjs": ["node", "--input-type=module", "--check"],
}


@lru_cache(maxsize=256)
def parses(text: str, file_name: str) -> bool:
    """Returns whether a script or a data file is free of syntax errors. It is True if there is no way to check."""
    suffix = PurePath(file_name).suffix.lower()
    command = _SYNTAX_CHECKS.get(suffix)
    if command and shutil.which(command[0]):
        is_valid = subprocess.run(command, input=text.encode(), capture_output=True).returncode == 0
        return is_valid or (suffix == ".js" and parses(text, "module.mjs"))
    try:
        match suffix:
            case ".py":
                _parse_python(text)
            case ".json":
                json.loads(text)
            case ".yaml" | ".yml":
                list(yaml.compose_all(text, yaml.SafeLoader))
            case ".toml":
                tomllib.loads(text)
    except (SyntaxError, ValueError, RecursionError, yaml.YAMLError):
        return False
    return True
