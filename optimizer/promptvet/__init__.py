"""Optimise an agent's prompt and model against your own metrics, and find out whether the gain is real.

    result = promptvet.optimize("experiment.yaml")
    if result.verdict == "confirmed":
        promptvet.export(result.run, to="prompts")

The names in `__all__` are the public API. Everything else may change between releases.
"""

import sys
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from promptvet.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "Added",
    "Calibration",
    "Cleaned",
    "Comparison",
    "EvalResult",
    "EvaluationError",
    "Experiment",
    "ExportRefused",
    "ExportResult",
    "Generated",
    "History",
    "Imported",
    "Improvement",
    "InputError",
    "OptimizeResult",
    "Prompt",
    "PromptvetError",
    "Sealed",
    "Sheet",
    "Unsealed",
    "Validation",
    "VetResult",
    "Watcher",
    "add_cases",
    "calibrate",
    "clean",
    "compare",
    "confirm",
    "evaluate",
    "export",
    "generate_cases",
    "import_cases",
    "init",
    "list_runs",
    "optimize",
    "report",
    "review",
    "sample_for_labels",
    "schema",
    "seal",
    "show",
    "skill",
    "ui",
    "unseal",
    "validate",
    "vet",
]


def _public(name: str) -> Any:
    """Returns a public name, imported on first use so that `--help` and worker processes start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'promptvet' has no attribute {name!r}")
    from promptvet.config.keys import withholding_key

    if "promptvet.api" not in sys.modules:
        # Optuna imports tqdm, which in a notebook asks for widgets that nothing here uses.
        warnings.filterwarnings("ignore", "IProgress not found")

    value = getattr(import_module("promptvet.api"), name)
    return value if isinstance(value, type) else withholding_key(value)


def __dir__() -> list[str]:
    return [*globals(), *__all__]


if not TYPE_CHECKING:
    # A type checker that saw this would accept any name.
    __getattr__ = _public
