"""`promptvet.json`, which describes an export."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from promptvet.errors import InputError
from promptvet.experiment.loading import MANIFEST
from promptvet.files.text import parse_json
from promptvet.journal.records import Endpoint
from promptvet.results import Gain, Verdict
from promptvet.results.claims import Claim


class Manifest(BaseModel, frozen=True):
    """`parts` maps each prompt part to its file, and `files` each file to its SHA-256."""

    format: Literal[1]
    run: str
    verdict: Verdict
    claim: Claim = "better"
    accepted_vetoes: list[str]
    gain: Gain | None
    model: str | None
    endpoint: Endpoint | None
    params: dict[str, Any]
    parts: dict[str, str]
    files: dict[str, str]


def parse_manifest(text: str, folder: Path) -> Manifest:
    try:
        return Manifest.model_validate(parse_json(text, folder / MANIFEST))
    except ValidationError:
        advice = "Upgrade, or remove it"
        raise InputError(f"{folder / MANIFEST}: is not a manifest that this promptvet can read. {advice}.") from None
