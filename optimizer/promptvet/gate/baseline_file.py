"""The file of accepted scores that `eval --baseline` compares with."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from promptvet.errors import InputError
from promptvet.files.text import parse_json, read_text
from promptvet.gate.pairing import Standing
from promptvet_metrics.values import as_text


class Baseline(BaseModel, frozen=True, extra="forbid"):
    """`scored_by` hashes the parts of the experiment that give a score its meaning."""

    format: Literal[1]
    scored_by: dict[str, str]
    objective: float | None
    cases: dict[str, Standing]

    def text(self) -> str:
        """A line for each case, so that a diff shows which changed."""
        cases = ",\n".join(
            f"  {as_text([k])[1:-1]}: {v.model_dump_json(exclude_defaults=True)}" for k, v in self.cases.items()
        )
        head = as_text(self.model_dump(exclude={"cases"})).removesuffix("}")
        return f'{head}, "cases": {{\n{cases}\n}}}}\n'


def read_baseline_file(path: Path) -> Baseline:
    try:
        return Baseline.model_validate(parse_json(read_text(path), path))
    except ValidationError:
        advice = "Name one that `eval --save-baseline` wrote, or upgrade promptvet"
        raise InputError(f"{path}: is not a baseline file that this promptvet can read. {advice}.") from None
