"""`init`: a first experiment."""

from os import PathLike
from pathlib import Path

from promptvet.commands.schema import schema
from promptvet.errors import InputError, suggest
from promptvet.files.text import encoding_option, read_text, to_json, write_files
from promptvet.importing.first_experiment import draft

EXAMPLES = (
    "support-router",
    "judge-rubric",
    "shop-zh",
    "refund",
    "refund-zh",
    "skill-trigger",
    "node-agent",
    "dspy-program",
)
SCHEMA_FILE = "promptvet.schema.json"
GATE = """
# `eval --baseline` fails if a case from `cases add` passed in the baseline file and fails now.
gate:
  keep_fixed: true
"""

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the examples inside the package. A checkout has them at its top.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]


def init(
    folder: str | PathLike[str],
    *,
    example: str | None = None,
    prompt: str | PathLike[str] | None = None,
    cases: str | PathLike[str] | None = None,
    model: str | None = None,
    base_url: str | None = None,
    encoding: str = "utf-8",
) -> Path:
    """Writes an example, or a draft from your `prompt` and any `cases`, and returns its path. Overwrites no work."""
    path = Path(folder) / "experiment.yaml"
    if prompt and not example and (model or not base_url):
        file = Path(cases) if cases else None
        contents = {path: draft(path.parent, Path(prompt), file, model, base_url, encoding_option(encoding))}
    elif prompt or cases or model or base_url:
        raise InputError("init: give `--example`, or `--prompt` with any `--cases`, `--model` and `--base-url`.")
    else:
        contents = _example(example or EXAMPLES[0], path.parent)
    if taken := [each for each in contents if each.exists()]:
        raise InputError(f"{taken[0]}: already exists. Give a new folder.")
    contents[path] = f"# yaml-language-server: $schema={SCHEMA_FILE}\n{contents[path]}{GATE}"
    write_files(contents | {path.with_name(SCHEMA_FILE): to_json(schema())})
    return path


def _example(name: str, target: Path) -> dict[Path, str]:
    if name not in EXAMPLES:
        raise InputError(f'--example: there is no example "{name}". {suggest(name, EXAMPLES, "examples")}')
    return {
        into / file.name: read_text(file).replace(f"../../prompts/{name}/", "prompts/")
        for kind, into in (("experiments", target), ("prompts", target / "prompts"))
        for file in sorted((_ROOT / kind / name).iterdir())
        if file.is_file() and file.suffix != ".lock"
    }
