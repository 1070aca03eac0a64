"""The file of accepted scores that `eval --baseline` compares with."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from promptvet.errors import InputError
from promptvet.experiment.messages import dotted
from promptvet.files.text import parse_json, read_text
from promptvet.gate.standing import Standing
from promptvet_metrics.values import as_text

FORMAT = 2


class Baseline(BaseModel, frozen=True, extra="forbid"):
    """`scored_by` hashes the parts of the experiment that give a score its meaning.

    Format 1 differs only in that its cases lack `point`, `expected`, `given` and `added`. Early files do not
    say which `model` the scores are of, or when they were saved.
    """

    format: Literal[1, 2]
    scored_by: dict[str, str] = Field(min_length=1)
    objective: float | None
    model: str | None = None
    saved_on: date | None = None
    cases: dict[str, Standing]

    def text(self) -> str:
        """A line for each case, so that a diff shows which changed."""
        cases = ",\n".join(
            f"  {as_text([k])[1:-1]}: {v.model_dump_json(exclude_defaults=True)}" for k, v in self.cases.items()
        )
        head = as_text(self.model_dump(mode="json", exclude={"cases"}, exclude_defaults=True)).removesuffix("}")
        return f'{head}, "cases": {{\n{cases}\n}}}}\n'


def read_baseline_file(path: Path) -> Baseline:
    content = parse_json(read_text(path), path)
    try:
        return Baseline.model_validate(content)
    except ValidationError as error:
        version, first = content.get("format") if isinstance(content, dict) else None, error.errors()[0]
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path}: a newer promptvet wrote it. Upgrade promptvet.") from None
        cause = f" ({dotted(first['loc'])}: {first['msg']})" if version else ""
        advice = "Name one that `eval --save-baseline` wrote"
        raise InputError(f"{path}: is not a baseline file{cause}. {advice}.") from None


def read_comparable(path: Path, fingerprint: Mapping[str, str]) -> Baseline:
    """Raises InputError if its scores mean something else than this experiment's."""
    baseline = read_baseline_file(path)
    if changed := [part for part, saved in baseline.scored_by.items() if fingerprint.get(part) != saved]:
        raise InputError(f"{path}: {' and '.join(changed)} changed since it was saved. {save_again(path)}.")
    return baseline


def save_again(path: Path) -> str:
    return f"Run the accepted prompt with `--save-baseline {path}` again"
