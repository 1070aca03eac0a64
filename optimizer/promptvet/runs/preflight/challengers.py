"""Reads and checks the candidates that a command line asks to compare, before any model call.

`promptvet vet` tests challengers (prompts or models that the user supplies) against a baseline. `commands/verdicts.py`
calls these functions for its options, and `revision.py` for `--against`:

    --prompt FILE, --model ALIAS    read_challengers      the challengers
    --without PART                  without_part          the baseline, with one part left out
    --baseline FILE                 read_saved_baseline   the baseline, as scores that were saved earlier
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from promptvet.cases.reading import CaseEntry
from promptvet.cases.sealed import quoting_no_sealed_case
from promptvet.config.loading import read_replacement
from promptvet.config.parts import belongs_to, left_out
from promptvet.config.prompts import Candidate, Content
from promptvet.config.settings import Settings
from promptvet.errors import InputError, Problems, suggest
from promptvet.evaluation.objectives import BY_SCORE
from promptvet.notices import Notice, Warn, log_warning
from promptvet.results import SavedScores
from promptvet.runs.experiment import Baseline, Experiment, Plan, SavedBaseline
from promptvet.runs.journal.store import has_journal, open_journal
from promptvet.runs.preflight.case_checks import blind_model_problems, template_problems
from promptvet.runs.preflight.experiment_checks import check_metrics, model_problems
from promptvet.runs.preflight.goal import scoring_fields_given
from promptvet.verdict.baseline_file import BaselineFile, SavedCase, read_baseline_file, read_results, saved_lines
from promptvet.verdict.decision import Claim
from promptvet_metrics.records import digest
from promptvet_metrics.rubrics import Pairwise


def read_challengers(
    plan: Plan, current: Candidate, prompts: Sequence[str], models: Sequence[str], warn: Warn = log_warning
) -> dict[str, Candidate]:
    """Returns a challenger for every combination of the `prompts` and the `models`, by display name.

    `current` is the candidate that the experiment's files hold now. Its prompt is used if `prompts` is empty, and its
    model if `models` is. Against saved scores, `current` is a challenger too, unless `models` is given and its own
    model may be retired. Raises InputError with every mistake in either list.
    """
    experiment = plan.experiment

    def on_model(candidate: Candidate, alias: str | None) -> Candidate:
        return replace(candidate, model=alias, params=experiment.settings.agent_params(alias))

    problems = Problems()
    prompts_by_name = {}
    for option in prompts:
        with problems.collect("--prompt"):
            prompts_by_name[option] = _read_prompt_option(experiment, current, option)
    for alias in models:
        with problems.collect():
            _check_alias(experiment.settings, alias)
            check_model(experiment, on_model(current, alias), "--model", warn)
    problems.raise_any()

    def name_for(prompt: str, model: str | None) -> str:
        return Notice("phrase.challenger", prompt=prompt, model=str(model)) if models else prompt

    current_name = ", ".join(experiment.settings.prompt.values())
    if (current.code != plan.baseline.candidate.code and plan.baseline.revision) or not current_name:
        current_name = Notice("phrase.work_tree")
    model_choices: list[str | None] = [*models] if models else [current.model]
    challengers: dict[str, Candidate] = {}
    # With no train case to choose on, a prompt or a model that is given is the only challenger.
    if plan.baseline.origin and experiment.cases.train and not (models and _may_be_retired(plan, current)):
        challengers[name_for(current_name, current.model)] = current
    for name, parts in (prompts_by_name or {current_name: current.prompts}).items():
        for model in model_choices:
            candidate = on_model(replace(current, prompts=parts), model)
            if candidate not in challengers.values():
                challengers[name_for(name, model)] = candidate

    # A metric may need something of every model under test, such as its price.
    aliases = [candidate.model for candidate in (experiment.baseline, *challengers.values()) if candidate.model]
    search = experiment.settings.search.model_copy(update={"models": aliases})
    check_metrics(experiment.source.with_settings(search=search), experiment.scoring, warn)
    return challengers


def without_part(experiment: Experiment, part: str) -> tuple[Experiment, Baseline]:
    """Returns the experiment with one part, or one file of a folder, left out of its baseline, and that baseline."""
    prompts = experiment.baseline.prompts
    if not any(belongs_to(name, part) for name in prompts):
        advice = suggest(part, experiment.settings.prompt, "parts")
        raise InputError(Notice("prompt_error.unknown_without", part=part, advice=advice))
    candidate = replace(experiment.baseline, prompts=left_out(prompts, part))
    return replace(experiment, baseline=candidate), Baseline(candidate, without=part)


def read_saved_baseline(experiment: Experiment, claim: Claim, path: Path) -> SavedBaseline:
    """Reads a file of saved scores as the baseline.

    Raises InputError unless the scores are comparable with new ones, and cover at least half of the train cases and
    half of the held-out cases.
    """
    file = read_baseline_file(path)
    _check_comparable(experiment, claim, file, path)
    cases = experiment.cases
    current = file.without_edited(cases.all, experiment.scoring, cases.identity, experiment.workspace_hashes())
    lines = current.lines_for(cases.all)
    kind = "vet_error.few_scores"
    unverifiable = file.unverifiable(cases.all, experiment.scoring, cases.identity)
    if unverifiable and not _was_saved_on_todays_cases(file, experiment):
        lines = {case_id: line for case_id, line in lines.items() if case_id not in unverifiable}
        kind = "vet_error.few_verifiable"
    for name, subset in (("train", cases.train), ("holdout", cases.holdout)):
        covered = sum(case.id in lines for case in subset)
        if 2 * covered < len(subset):
            side = Notice(f"vet_error.side_{name}")
            raise InputError(Notice(kind, path=path, covered=covered, count=len(subset), side=side))
    objective = experiment.scoring.objective
    if any(lines[case.id].lacks_share(case, objective) for case in cases.all if case.id in lines):
        raise InputError(Notice("vet_error.older_format", path=path, objective=objective.name))

    # A git checkout resets a file's modification time, so the earlier of that and the date in the file is used.
    day = min(date.fromtimestamp(path.stat().st_mtime), file.saved_on or date.max)
    origin = SavedScores(file=str(path), model=file.model, saved_on=day.isoformat(), days_old=(date.today() - day).days)
    scores = {
        case_id: line.model_dump(exclude={"added", "fields", "workspace"})
        for case_id, line in sorted(file.cases.items())
    }
    # The hash in the name gives different saved scores a different candidate id.
    name = f"{file.model or 'the old model'} (saved scores {digest(scores, 8)})"
    results = read_results(lines, cases.all, experiment.scoring, cases.identity, name)
    return SavedBaseline(results.candidate, results=results, covered=frozenset(lines), file=origin)


def _was_saved_on_todays_cases(file: BaselineFile, experiment: Experiment) -> bool:
    """Returns whether the journal has the run that gave the file's scores, and no case has changed at all since."""

    def scores(lines: Mapping[str, SavedCase]) -> dict[str, object]:
        return {case_id: (line.content, line.score, line.metrics) for case_id, line in lines.items()}

    if not has_journal():
        return False
    versions_of_cases = set()
    with open_journal() as journal:
        for header in journal.headers(["eval"]):
            if header.split == "all" and header.scored_by == file.scored_by:
                evaluation = journal.run(header.id).evaluation
                if evaluation and scores(saved_lines(evaluation, BY_SCORE)) == scores(file.cases):
                    versions_of_cases.add(header.fingerprint["cases"])
    return versions_of_cases == {experiment.fingerprint()["cases"]}


def _read_prompt_option(experiment: Experiment, current: Candidate, option: str) -> dict[str, Content]:
    """Returns the current prompt's parts, with one replaced as a `--prompt` option says: FILE, or PART=FILE."""
    written = experiment.settings.prompt
    part, equals_sign, file = option.partition("=")
    # A file's own name may contain "=".
    if not equals_sign or (part not in written and Path(option).exists()):
        if len(written) != 1:
            raise InputError(Notice("vet_error.which_part", file=option, names=", ".join(written)))
        (part,) = written
        file = option
    if not any(belongs_to(name, part) for name in current.prompts):
        raise InputError(Notice("prompt_error.no_part", part=part, advice=suggest(part, written, "parts")))
    candidate = replace(current, prompts=read_replacement(experiment.source, current.prompts, part, file))
    check_prompts(experiment, candidate, written | {part: str(Path(file).resolve())})
    given = scoring_fields_given(experiment, candidate.prompts) - scoring_fields_given(experiment, current.prompts)
    if given and experiment.is_sealed:
        raise InputError(Notice("sealing.gives_fields", fields=", ".join(sorted(given))))
    return candidate.prompts


def check_prompts(experiment: Experiment, candidate: Candidate, files: Mapping[str, str]) -> None:
    """Raises InputError unless every case can fill the candidate's prompt. `files` names each part's file."""
    entries = [CaseEntry(case, experiment.cases.locations[case.id]) for case in experiment.cases.all]
    with quoting_no_sealed_case(entry.place for entry in entries):
        Problems(template_problems(experiment.source.with_settings(prompt=files), candidate, entries)).raise_any()


def _check_alias(settings: Settings, alias: str) -> None:
    """Raises InputError unless a `--model` is an alias or has a provider."""
    # The user's own agent accepts any model name. So if `model` is not an alias, `--model` need not be one either.
    takes_bare_names = settings.model and settings.model not in settings.models
    is_known = takes_bare_names or alias in settings.models or "/" in alias
    if not alias.strip() or not is_known:
        advice = suggest(alias, settings.models, "aliases")
        raise InputError(Notice("vet_error.unknown_model", alias=alias, advice=advice))


def check_model(experiment: Experiment, candidate: Candidate, place: str, warn: Warn) -> None:
    """Raises InputError unless the candidate's model can be called with its parameters. Errors start with `place`."""
    source = experiment.source.with_settings(model=candidate.model, params=candidate.params)
    problems = model_problems(source, place, searching=False, warn=warn)
    problems += blind_model_problems(source, experiment.scoring, experiment.cases.all, place)
    problems.raise_any()


def _may_be_retired(plan: Plan, current: Candidate) -> bool:
    """Returns whether the saved scores may come from the experiment's current model.

    Scores are saved to outlast a model, so in that case the model may no longer answer.
    """
    saved_model = plan.baseline.origin and plan.baseline.origin.model
    if not saved_model or not current.model:
        return True
    return plan.experiment.settings.model_name(current.model) == saved_model


def _check_comparable(experiment: Experiment, claim: Claim, file: BaselineFile, path: Path) -> None:
    """Raises InputError unless saved scores mean the same as new ones, and hold all that the verdict needs."""
    if changed := file.changed_parts(experiment.fingerprint()):
        note = Notice("vet_error.model_judges") if "judge" in changed else ""
        raise InputError(Notice("vet_error.changed_since_saved", path=path, changed=changed, note=note))
    if claim.needs_saving:
        raise InputError(Notice("vet_error.no_costs", path=path))
    for name, metric in experiment.scoring.judged:
        if isinstance(metric, Pairwise) and metric.against == "baseline":
            raise InputError(
                Notice("vet_error.needs_answers", place=experiment.source.place("metrics", name), path=path)
            )
