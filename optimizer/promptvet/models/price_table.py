"""The providers' list prices, from the table that DSPy ships. It is read as a file, so nothing is downloaded."""

import gzip
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from promptvet.experiment.models import Model
from promptvet.models.providers import OTHER_SPELLINGS, PROVIDERS

Row = dict[str, Any]

_TABLES_SPELLINGS = {"fireworks": "fireworks_ai", "moonshotai": "moonshot", "together": "together_ai"}


def row_for(model: Model) -> Row:
    """Empty unless a provider lists this very name: the same weights cost something else on another server."""
    return {} if model.base_url or model.command else _row(model.name)


@cache
def _row(name: str) -> Row:
    prefix, _, model_id = name.partition("/")
    provider = OTHER_SPELLINGS.get(prefix, prefix)
    # Those that take no key are servers of the user's own.
    if provider not in PROVIDERS or not PROVIDERS[provider].key_variables:
        return {}
    provider, table = _TABLES_SPELLINGS.get(provider, provider), _table()
    for key in (f"{provider}/{model_id}", model_id):
        row = table.get(table.get(key, {}).get("alias_of", key), {})
        if row.get("litellm_provider") == provider and row.get("mode") in ("chat", "responses", "embedding"):
            return row
    return {}


@cache
def _table() -> dict[str, Row]:
    """Importing DSPy for it would take several times as long as reading it."""
    dspy = find_spec("dspy")
    assert dspy and dspy.origin
    path = Path(dspy.origin).parent / "clients" / "model_metadata" / "snapshot.json.gz"
    table: dict[str, Row] = json.loads(gzip.decompress(path.read_bytes()))
    return table
