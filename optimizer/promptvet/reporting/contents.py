"""What both forms of a report show."""

import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from promptvet.journal.records import Run
from promptvet.prompts.content import readable
from promptvet.reporting.case_list import case_list
from promptvet.reporting.compared import compared_in
from promptvet.reporting.filters import Filters
from promptvet.reporting.headline import headline_of, overturned
from promptvet.reporting.prompt_change import prompt_changes
from promptvet.reporting.tables import Tables
from promptvet.results import OptimizeResult, TrialResult, changed_settings
from promptvet.results.doubts import bears_on_verdict, is_in_doubt
from promptvet.results.next_step import next_step
from promptvet.results.reasons import Language, words
from promptvet.results.vetting import VetResult


def contents(run: Run, trials: Sequence[TrialResult], latest: Run, language: Language) -> dict[str, Any]:
    """`latest` is the last run that tested this one's winner, which may be this one."""
    assert run.result
    result, compared = run.result, compared_in(run, trials)
    search = result if isinstance(result, OptimizeResult) else None
    old, new, rows = compared.old, compared.new, case_list(run, compared)
    headline, own_words = overturned(run, latest) or headline_of(run, compared), words("report", language)
    if search and search.claim == "no_worse":
        # Such a run never calls anything better.
        own_words = own_words | own_words["if_no_worse"]
    doubts_first = sorted(run.warnings, key=lambda each: not is_in_doubt([each.say()]))
    warnings = {each.say(language): bears_on_verdict(each.say()) for each in doubts_first}
    lead = [headline.lead.say(language)] if headline.lead else []
    return {
        "w": own_words,
        "language": language,
        "run": run,
        "date": time.strftime("%Y-%m-%d", time.localtime(run.started)),
        "result": result,
        "search": search,
        "gain": search and search.gain,
        "headline": headline,
        "title": headline.title.say(language),
        "reasons": [each for each in lead + run.reasons(language) if not warnings.get(each)],
        "warnings": [each for each, bears in warnings.items() if bears],
        "other_warnings": [each for each, bears in warnings.items() if not bears],
        "next_step": (headline.next_step or next_step(result, _as_typed(Path(run.experiment)))).say(language),
        "breaches": run.findings.decision.breaches if run.findings else [],
        "challengers": result.challengers if isinstance(result, VetResult) else [],
        "compared": compared,
        "settings": changed_settings(old, new) if old else [],
        "changes": prompt_changes(old.prompts, new.prompts) if old else [],
        "prompt": readable(new.prompts).strip(),
        "tables": Tables(compared, run.objective),
        "rows": rows,
        "filters": Filters(rows),
    }


def _as_typed(file: Path) -> str:
    """From the current folder. Of a file elsewhere only the name, since a report is passed on."""
    here = Path.cwd().resolve()
    return shlex.quote(file.relative_to(here).as_posix() if file.is_relative_to(here) else file.name)
