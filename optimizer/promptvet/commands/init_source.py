"""Guesses, for `init`, which strings of a source file are prompts, and how its agent is called. No code is run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import libcst as cst
from libcst.helpers import get_full_name_for_node

from promptvet.config.files import read_bytes
from promptvet.config.literals import literals_in, source_code
from promptvet.config.literals.found import Literal
from promptvet.config.literals.python import last_name, parse_python, statements_in
from promptvet.config.parts import Place
from promptvet.config.repository import root_of
from promptvet.errors import InputError
from promptvet.notices import Notice

# The most files that are read, in following imports or in looking for the code that uses a prompt.
MAX_MODULES = 50
# A text with no telling name is taken for a prompt if it has this many words, or twice as many Chinese characters.
MIN_PROMPT_WORDS = 6

PROMPT_NAME = re.compile(
    r"(?i)prompt|instruct|system|persona|backstory|guideline|handoff_desc|tool.*desc|提示|指令|人设"
)
PROMPT_TEXT = re.compile(r"\s*(?:You are|You're|Your (?:task|job)|你是|你的任务)")
OTHER_NAME = re.compile(
    r"(?i)(?:^|[._])(?:path|file|dir|url|model|key|token|secret|password|name|id|version|sql|query|regex|pattern"
    r"|errors?|help|usage|epilog|license|copyright|format|fmt)_*$|(?:^|[._])(?:err|error|log)[._]"
)
OTHER_TEXT = re.compile(r"\s*(?:\w+://\S*\s*$|(?:SELECT|INSERT|UPDATE|DELETE|CREATE)\s|<!DOCTYPE|<html)")
SCHEMA_USE = re.compile(r"output_type|result_type|response_format|response_model|structured|schema")
ENTRY_NAME = re.compile(r"(?i)answer|respond|reply|chat|ask|run|handle|agent")
HELPER_NAME = re.compile(r"(?i)_|(?:build|load|read|make|create|format|render|parse|test)(?:_|$)|.*prompt|main$")
INPUT = "{{input}}"
MESSAGES = "{{messages}}"

_CHINESE = re.compile("[\u4e00-\u9fff]")
_Definition = cst.ClassDef | cst.FunctionDef


@dataclass(frozen=True)
class Entry:
    """How an agent is called: `name` in `file`, with `args`, or with promptvet's request if they are None."""

    file: Path
    name: str
    args: list[Any] | dict[str, Any] | None


@dataclass(frozen=True)
class Discovery:
    """What was found. `uses_format` is whether the code fills any of the parts with `str.format`."""

    parts: dict[str, Place]
    entry: Entry | None
    virtualenv: Path | None
    uses_format: bool


def discover(place: Place) -> Discovery:
    """Returns the prompts of a file, or only the one that `place` names. Raises InputError if there are none."""
    file = place.file.resolve()
    root = root_of(file) or (Path.cwd() if file.is_relative_to(Path.cwd()) else file.parent)
    literals = literals_in(read_bytes(place.file), place.file)
    code = _Code(_with_imports(file, root) if file.suffix == ".py" else [])
    if place.key:
        places = [place]
    elif code.modules:
        places = list(code.prompts())
    else:
        places = [Place(file, key) for key, literal in literals.items() if _is_prompt(key, literal.text)]
    if not places:
        raise InputError(Notice("literal.no_prompt", path=place.file))

    names = {place.key.rpartition(".")[2] for place in places}
    entry = code.entry(names)
    for user in () if entry else _files_that_name(file, root):
        with suppress(InputError):
            user_code = _Code(_with_imports(user, root))
            if entry := user_code.entry(names):
                code = user_code
                break
    start = entry.file if entry else file
    environments = [path for folder in _folders_up(start, root) for path in sorted(folder.glob("*/pyvenv.cfg"))]
    virtualenv = environments[0].parent if environments else None
    return Discovery(_named(places), entry, virtualenv, bool(names & code.formatted))


def _is_prompt(key: str, text: str, is_used_as_one: bool = False) -> bool:
    """Guesses from a string's name and words whether a model reads it."""
    words = len(text.split()) + len(_CHINESE.findall(text)) // 2
    if is_used_as_one:
        return words > 0
    if OTHER_NAME.search(key) or OTHER_TEXT.match(text):
        return False
    return words >= (2 if PROMPT_NAME.search(key) or PROMPT_TEXT.match(text) else MIN_PROMPT_WORDS)


def _named(places: list[Place]) -> dict[str, Place]:
    """Names each part after the last step of its key, with more steps where two would be alike."""
    steps = [[place.file.stem, *re.findall(r"\w+", place.key.replace("__doc__", ""))] for place in places]
    parts: dict[str, Place] = {}
    for place, own in zip(places, steps, strict=True):
        count = 2 if own[-1].isdigit() else 1
        while count < len(own) and sum(other[-count:] == own[-count:] for other in steps) > 1:
            count += 1
        name = "_".join(own[-count:]).strip("_").lower()
        parts[f"{name}_{len(parts) + 1}" if name in parts or not name else name] = place
    return parts


# --- The repository's modules ---


class _Module:
    """A Python file's syntax tree, with all its nodes, and its classes and functions by their dotted names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.source = read_bytes(path)
        self.tree = parse_python(source_code(self.source, path)[0], path)
        self.nodes = list(_walk(self.tree))
        self.definitions = dict(_definitions(self.tree, ""))

    def imports(self) -> Iterator[tuple[int, str]]:
        """Yields the leading dots and the dotted name of each thing that is imported, and may be a module."""
        for node in self.nodes:
            if isinstance(node, cst.Import):
                yield from ((0, alias.evaluated_name) for alias in node.names)
            elif isinstance(node, cst.ImportFrom):
                package = (get_full_name_for_node(node.module) if node.module else "") or ""
                yield len(node.relative), package
                for alias in () if isinstance(node.names, cst.ImportStar) else node.names:
                    yield len(node.relative), f"{package}.{alias.evaluated_name}"


def _walk(root: cst.CSTNode) -> Iterator[cst.CSTNode]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def _definitions(body: cst.CSTNode, prefix: str) -> Iterator[tuple[str, _Definition]]:
    for node in statements_in(body):
        if isinstance(node, _Definition):
            yield prefix + node.name.value, node
            yield from _definitions(node.body, f"{prefix}{node.name.value}.")


def _names_in(node: cst.CSTNode) -> set[str]:
    return {child.value for child in _walk(node) if isinstance(child, cst.Name)}


def _folders_up(file: Path, root: Path) -> list[Path]:
    return [folder for folder in file.parents if folder.is_relative_to(root)]


def _with_imports(file: Path, root: Path) -> list[_Module]:
    """Returns a module, and then those of the repository that it imports, the nearest first."""
    modules = [_Module(file)]
    seen = {file}
    for module in modules:
        for dots, name in module.imports():
            bases = module.path.parents[dots - 1 : dots] if dots else [*_folders_up(module.path, root), root / "src"]
            targets = [base.joinpath(*name.split(".")) for base in bases]
            paths = [path for target in targets for path in (target / "__init__.py", Path(f"{target}.py"))]
            path = next((path.resolve() for path in paths if path.is_file()), file)
            if path not in seen and path.is_relative_to(root) and len(seen) < MAX_MODULES:
                seen.add(path)
                with suppress(InputError):
                    modules.append(_Module(path))
    return modules


def _files_that_name(file: Path, root: Path) -> Iterator[Path]:
    """Yields the Python files nearby that seem to import a module, or to read a config file."""
    pattern = rf"(?m)^\s*(?:from|import) .*\b{re.escape(file.stem)}\b" if file.suffix == ".py" else re.escape(file.name)
    nearby = [(folder, "*.py") for folder in _folders_up(file, root)] + [(root, "*/*.py"), (root, "src/*/*.py")]
    paths = dict.fromkeys(path for folder, glob in nearby for path in sorted(folder.glob(glob)) if path.is_file())
    for path in [path for path in paths if path != file][: MAX_MODULES * 10]:
        is_test = re.search(r"(^|/)(\.|test|conftest)", path.relative_to(root).as_posix())
        if not is_test and re.search(pattern.encode(), read_bytes(path)):
            yield path


# --- Prompts and the agent ---


@dataclass
class _Code:
    """An agent's modules, its own first, and the names that they use as `tools`, `schemas` and `instructions`.

    `formatted` are the names of texts that are filled by the rules of `str.format`.
    """

    modules: list[_Module]
    tools: set[str] = field(default_factory=set)
    schemas: set[str] = field(default_factory=set)
    instructions: set[str] = field(default_factory=set)
    formatted: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for node in (node for module in self.modules for node in module.nodes):
            match node:
                case cst.Call(func=cst.Attribute(value=text, attr=cst.Name("format" | "format_map"))):
                    keys = [child.raw_value for child in _walk(text) if isinstance(child, cst.SimpleString)]
                    self.formatted |= {*_names_in(text), *keys}
                case cst.Call():
                    for arg in node.args:
                        self._note_use(last_name(arg.keyword) or last_name(node), arg.value)
                case cst.Assign(targets=[cst.AssignTarget(target=name)], value=cst.List() as value):
                    self._note_use(last_name(name), value)
                case cst.DictElement(key=cst.SimpleString(raw_value="content"), value=cst.Name() | cst.Attribute()):
                    self.instructions.add(last_name(node.value))
                case cst.FunctionDef() if any("tool" in last_name(mark).lower() for mark in node.decorators):
                    self.tools.add(node.name.value)

    def _note_use(self, use: str, value: cst.BaseExpression) -> None:
        """Notes the names in a value that is given to the keyword, the function or the variable called `use`."""
        is_list = isinstance(value, cst.List)
        if "tool" in use.lower() or (is_list and re.search("(?i)agent|react", use)):
            self.tools |= _names_in(value)
        elif SCHEMA_USE.search(use):
            self.schemas |= _names_in(value)
        elif use == "from_template":
            self.formatted.add(last_name(value))
        elif re.fullmatch("instructions?|sys(tem)?(_prompt)?|SystemMessage", use):
            self.instructions.add(last_name(value))

    def prompts(self) -> Iterator[Place]:
        """Yields the place of each string that a model seems to read."""
        for module in self.modules:
            for key, literal in literals_in(module.source, module.path).items():
                if literal.text.strip() and self._is_read(module, key, literal):
                    yield Place(module.path, key)

    def _is_read(self, module: _Module, key: str, literal: Literal) -> bool:
        parent, _, name = key.rpartition(".")
        owner = module.definitions.get(parent)
        if isinstance(owner, cst.ClassDef):
            bases = " ".join(last_name(base.value) for base in owner.bases)
            if name == "__doc__":
                return "Signature" in bases or "Tool" in bases or owner.name.value in self.schemas
            if literal.is_description:
                return not re.search("Settings|Config", bases + parent)
        if name == "__doc__":
            return owner is not None and owner.name.value in self.tools
        is_constant = not parent or isinstance(owner, cst.ClassDef)
        # A local variable or a keyword argument may be any message, so its name must tell.
        own_name = name if owner else ".".join(key.split(".")[-2:])
        is_used = name in self.instructions and (is_constant or owner is not None)
        return (is_constant or is_used or bool(PROMPT_NAME.search(own_name))) and _is_prompt(key, literal.text, is_used)

    def entry(self, prompt_names: set[str]) -> Entry | None:
        """Returns how to call the first module's agent: as a framework's object, or else as a function."""
        if not self.modules:
            return None
        module = self.modules[0]
        agents: dict[str, tuple[Entry, cst.Call]] = {}
        for node in statements_in(module.tree):
            if isinstance(node, cst.Assign | cst.AnnAssign) and isinstance(node.value, cst.Call):
                target = node.targets[0].target if isinstance(node, cst.Assign) else node.target
                if isinstance(target, cst.Name) and (entry := self._framework_entry(target.value, node.value)):
                    agents[target.value] = entry, node.value
        function = self._entry_function(module)
        if agents:
            # An agent that hands over to others is defined after them.
            entry, call = agents[next(reversed(agents))]
            used = _names_in(function.body) if function else set()
            needs_function = "deps_type" in _names_in(call) or len(used & agents.keys()) > 1 or used & prompt_names
            if not (used & agents.keys() and needs_function) or entry.name.endswith(".invoke"):
                return entry
        if not function:
            return None
        [parameter] = _required_parameters(function)
        if re.search(rf"\b{parameter}\[.(prompts|messages).\]", module.tree.code_for_node(function)):
            return Entry(module.path, function.name.value, None)
        return Entry(module.path, function.name.value, [MESSAGES if parameter in ("messages", "history") else INPUT])

    def _definition(self, name: str) -> _Definition | None:
        return next((module.definitions[name] for module in self.modules if name in module.definitions), None)

    def _framework_entry(self, name: str, made_by: cst.Call) -> Entry | None:
        """Returns how to call the object `name`, if the call that makes it is a framework's, or returns one that is."""
        packages = {imported.partition(".")[0] for module in self.modules for _, imported in module.imports()}
        path = self.modules[0].path
        factory = self._definition(last_name(made_by))
        calls = [made_by]
        if isinstance(factory, cst.FunctionDef):
            calls = [node for node in _walk(factory.body) if isinstance(node, cst.Call)][::-1]
        for call in calls:
            called = last_name(call)
            is_graph = called == "compile" and get_full_name_for_node(call) != "re.compile"
            if packages & {"langgraph", "langchain"} and (is_graph or re.fullmatch(r"create_\w*agent", called)):
                return Entry(path, f"{name}.invoke", [{"messages": MESSAGES}])
            if "pydantic_ai" in packages and called == "Agent":
                return Entry(path, f"{name}.run_sync", [INPUT])
            if packages & {"agents", "agentscope"} and called.endswith("Agent"):
                return Entry(path, name, [INPUT])
            if "dspy" in packages and (inputs := self._dspy_inputs(call)):
                first = next((name for name in inputs if name not in ("context", "history")), inputs[0])
                return Entry(path, name, {name: INPUT if name == first else f"{{{{{name}}}}}" for name in inputs})
        return None

    def _dspy_inputs(self, call: cst.Call) -> list[str]:
        """Returns the inputs of the DSPy module that a call makes: those of its `forward`, or of its signature."""
        if isinstance(forward := self._definition(f"{last_name(call)}.forward"), cst.FunctionDef):
            return _required_parameters(forward)[1:]
        if last_name(call) not in ("Predict", "ChainOfThought", "ReAct", "ProgramOfThought") or not call.args:
            return []
        given = call.args[0].value
        if isinstance(given, cst.SimpleString):
            return re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\[.*?\]", "", given.raw_value.partition("->")[0]))
        signature = self._definition(last_name(given))
        return [
            last_name(node.target if isinstance(node, cst.AnnAssign) else node.targets[0].target)
            for node in (statements_in(signature.body) if signature else ())
            if isinstance(node, cst.Assign | cst.AnnAssign) and last_name(node.value) == "InputField"
        ]

    def _entry_function(self, module: _Module) -> cst.FunctionDef | None:
        """Returns the likeliest function of one argument: one that no other uses, with a usual name, or the last."""
        functions = [
            node
            for name, node in module.definitions.items()
            if isinstance(node, cst.FunctionDef) and "." not in name and name not in self.tools
            if len(_required_parameters(node)) == 1 and not HELPER_NAME.match(name)
            if not any(PROMPT_NAME.search(last_name(mark)) for mark in node.decorators)
        ]
        used = {name for function in functions for name in _names_in(function.body)}
        functions.sort(key=lambda node: (node.name.value not in used, bool(ENTRY_NAME.search(node.name.value))))
        return functions[-1] if functions else None


def _required_parameters(function: cst.FunctionDef) -> list[str]:
    parameters = [*function.params.posonly_params, *function.params.params]
    return [parameter.name.value for parameter in parameters if parameter.default is None]
