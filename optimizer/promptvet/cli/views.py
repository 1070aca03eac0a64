"""Prints a result with the view that fits it."""

import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table

from promptvet.cli import (
    calibration_view,
    case_views,
    eval_view,
    file_views,
    generation_view,
    history_views,
    validation_view,
    verdict_view,
)
from promptvet.cli.wording import plain
from promptvet.results import EvalResult, ExportResult, OptimizeResult, Record, Validation
from promptvet.results.calibration import Calibration, Sheet
from promptvet.results.cases import Added, Generated, Imported
from promptvet.results.history import Comparison, History


def display(result: Record, file: Path | None) -> None:
    console = Console(highlight=False)
    name = shlex.quote(str(file)) if file else "FILE"
    match result:
        case Validation():
            lines = validation_view.validation(result, name)
        case EvalResult():
            lines = eval_view.evaluation(result, name)
        case OptimizeResult():
            lines = verdict_view.verdict(result)
        case ExportResult():
            lines = file_views.exported(result)
        case Calibration():
            lines = calibration_view.calibration(result)
        case Added():
            lines = case_views.added(result, name)
        case Generated():
            lines = generation_view.generated(result, name)
        case Imported():
            lines = case_views.imported(result)
        case History():
            lines = history_views.history(result)
        case Comparison():
            lines = history_views.comparison(result)
        case Sheet():
            lines = calibration_view.sheet(result, name)
    for line in lines:
        console.print(plain(line) if isinstance(line, str) else line, soft_wrap=not isinstance(line, Table))
