"""The commands that end in a verdict: `optimize`, `vet` and `confirm`.

Each builds a plan (what to claim, against which baseline) and a selector (how to pick the one candidate to test, the
"winner"), and passes both to `runs/pipeline.py`. For example:

    result = optimize("experiment.yaml")
    if result.verdict == "inconclusive":
        result = confirm(result.run, cases="fresh.csv")
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

from promptvet.cases.lock import read_lock
from promptvet.commands.history import run_of
from promptvet.config import loading
from promptvet.config.loading import AnyExperiment, File
from promptvet.config.objects import Objects, Prompt, check_is_path
from promptvet.config.rows import Rows, are_rows
from promptvet.errors import InputError
from promptvet.notices import Notice, Warnings
from promptvet.results import OptimizeResult, VetResult
from promptvet.runs.experiment import Baseline, Experiment, Plan, claim_for
from promptvet.runs.journal.records import Run, RunHeader
from promptvet.runs.journal.store import Journal, find_run, has_journal, open_journal, stored_result
from promptvet.runs.pipeline import run_pipeline
from promptvet.runs.preflight.challengers import read_challengers, read_saved_baseline, without_part
from promptvet.runs.preflight.code import with_baseline_version, with_code
from promptvet.runs.preflight.loading import count_shown_as_train, once_in_train, open_experiment, with_cases_of
from promptvet.runs.preflight.revision import at_revision
from promptvet.runs.preflight.seal_checks import check_can_give_verdict, goal_warnings
from promptvet.runs.preflight.warnings import check_can_change
from promptvet.runs.preflight.workspaces import with_folders_of
from promptvet.runs.search_selector import Search
from promptvet.runs.selectors import EarlierWinner, GivenChallengers, Invocation
from promptvet.runs.session import Watcher
from promptvet.verdict.decision import Claim
from promptvet.verdict.holdout import Splitter
from promptvet.verdict.locks import check_can_record, read_locks
from promptvet.verdict.shown import shown_among
from promptvet_metrics import Case
from promptvet_metrics.records import digest

Challenger = File | Prompt | Mapping[str, File | Prompt]

# `confirm` reuses the earlier run's figures on train, so these parts of the experiment must not have changed.
MEASURED_WITH = (
    "metrics",
    "judge",
    "models",
    "agent",
    "history",
    "objective",
    "pass_threshold",
    "confirm",
    "template",
    "simulated_user",
    "embedder",
    "code",
)


def optimize(
    experiment: AnyExperiment,
    *,
    resume: bool = False,
    seed: int | None = None,
    no_worse: bool = False,
    baseline: File | None = None,
    reset_anchor: bool = False,
    watcher: Watcher | None = None,
) -> OptimizeResult:
    """Searches for a better prompt on the train cases, and tests the best on the held-out ones.

    `baseline` is a file of saved scores to test the winner against. A result is returned whatever its verdict. Raises
    EvaluationError if no verdict is possible, and `resume=True` then continues the run. `reset_anchor` makes the
    baseline the version that this and every later "no worse" must hold against.
    """
    warnings = Warnings()
    loaded = open_experiment(experiment, searching=True, overrides={"search": {"seed": seed}}, warn=warnings.add)
    check_can_give_verdict(loaded)
    check_can_record(loaded.lock_path)
    loaded = count_shown_as_train(loaded, is_search=True)
    if loaded.code and resume:
        loaded = with_code(loaded, _unfinished_run(loaded, "optimize"))
    plan = _plan(loaded, Baseline(loaded.baseline), no_worse, reset_anchor, saved_scores=baseline)
    options = _options({"--seed": seed, "--no-worse": no_worse, "--baseline": baseline, "--reset-anchor": reset_anchor})
    return run_pipeline(plan, Search(Invocation("optimize", options, resume)), warnings, watcher)


def vet(
    experiment: AnyExperiment,
    *,
    prompts: Challenger | Sequence[Challenger] = (),
    models: str | Sequence[str] = (),
    against: str | None = None,
    against_url: str | None = None,
    without: str | None = None,
    no_worse: bool = False,
    baseline: File | None = None,
    train_only: bool = False,
    resume: bool = False,
    reset_anchor: bool = False,
    repeat: int | None = None,
    watcher: Watcher | None = None,
) -> VetResult:
    """Scores every prompt on every model on the train cases, and tests the best on the held-out ones.

    A prompt is a file or a `Prompt`. For an agent with several, write "PART=FILE" or `{part: prompt}`. The baseline is
    the experiment's own prompt, or the prompt and the agent's code at the git revision `against`, or the agent
    `without` one part, or the saved scores in `baseline`. `against_url` is where a `url` agent of that revision is
    served. Raises EvaluationError if no verdict is possible, and `resume=True` then continues the run. `reset_anchor`
    is as for `optimize`. `repeat` replaces `confirm.repeat`, the attempts at each held-out case.
    """
    texts = Objects()
    files = [_prompt_option(prompt, number, texts) for number, prompt in enumerate(_listed(prompts), 1)]
    aliases = list(map(str, _listed(models)))
    if isinstance(experiment, loading.Experiment):
        if against is not None:
            raise InputError(Notice("python.no_revision", place=repr(experiment)))
        for file in files:
            if Path(name := file.partition("=")[2] or file).absolute() not in texts.prompts:
                check_is_path(name, "prompts")
    baselines = {"--against": against, "--without": without, "--baseline": baseline}
    given = [option for option, value in baselines.items() if value is not None]
    if len(given) > 1:
        raise InputError(Notice("vet_error.two_baselines", first=given[0], second=given[1]))
    if against_url is not None and against is None:
        raise InputError(Notice("vet_error.url_alone"))
    if without is not None and no_worse:
        raise InputError(Notice("vet_error.without_no_worse"))
    if reset_anchor and train_only:
        raise InputError(Notice("vet_error.anchor_train_only"))
    if not files and not aliases and not given:
        raise InputError(Notice("vet_error.nothing"))

    warnings = Warnings()
    overrides = {"confirm": {"repeat": repeat}}
    loaded = open_experiment(
        experiment, searching=False, starting=against is None, overrides=overrides, warn=warnings.add
    )
    loaded.source.objects.prompts |= texts.prompts
    if against is None or loaded.settings.agent.recorded:
        check_can_change(loaded)
    if train_only:
        for warning in goal_warnings(loaded):
            warnings.add(warning)
    else:
        check_can_give_verdict(loaded)
        check_can_record(loaded.lock_path)
    loaded = count_shown_as_train(loaded, is_search=False)
    resumed = _unfinished_run(loaded, "vet") if resume else None
    if loaded.code and resumed:
        loaded = with_code(loaded, resumed)
    current, base = loaded.baseline, Baseline(loaded.baseline)
    if against is not None:
        loaded, base = at_revision(loaded, against, against_url, warnings.add, resumed)
        current = loaded.code.today.candidate if loaded.code else current
    elif without is not None:
        loaded, base = without_part(loaded, without)
    if train_only:
        loaded = with_baseline_version(loaded, against, _challenger_files(loaded, files))
    plan = _plan(loaded, base, no_worse, reset_anchor, saved_scores=baseline)
    challengers = read_challengers(plan, current, files, aliases, warnings.add)

    options = _options(
        {
            "--prompt": files,
            "--model": aliases,
            **baselines,
            "--against-url": against_url,
            "--no-worse": no_worse,
            "--train-only": train_only,
            "--reset-anchor": reset_anchor,
            "--repeat": repeat,
        }
    )
    selector = GivenChallengers(Invocation("vet", options, resume), challengers, train_only)
    result = run_pipeline(plan, selector, warnings, watcher)
    assert isinstance(result, VetResult)
    return result


def confirm(
    run: str | loading.Experiment | None = None,
    *,
    cases: File | Iterable[Any],
    repeat: int | None = None,
    watcher: Watcher | None = None,
) -> OptimizeResult:
    """Tests a run's winner on fresh cases, together with the cases of its earlier tests. The result is a new run.

    `run` defaults to the latest run that is not an `eval`, and an `Experiment` stands for its own latest. `cases` is a
    file, or rows as an `Experiment` takes them. Repeating an interrupted `confirm` resumes it. `repeat` is as in `vet`.
    """
    rows = Rows.of(cases, "cases") if are_rows(cases) else None
    # An interrupted `confirm` is found by this name.
    file = Path(f"<cases {digest(rows.content.decode(), 8)}>" if rows else str(cases))
    warnings = Warnings()
    with open_journal(create=False) as journal:
        earlier = _run_with_winner(journal, run)
        overrides = {"confirm": {"repeat": repeat}}
        loaded = open_experiment(
            earlier.experiment, searching=False, starting=not earlier.against, overrides=overrides, warn=warnings.add
        )
        check_can_give_verdict(loaded)
        check_can_record(loaded.lock_path)
        if loaded.cipher:
            journal.cipher = loaded.cipher
            earlier = find_run(journal, earlier.id)
        assert isinstance(earlier.result, OptimizeResult) and earlier.findings and earlier.findings.look
        baseline, winner = earlier.findings.train["baseline"], earlier.findings.train["winner"]
        first = journal.header(earlier.search or earlier.id).model_copy(update={"cases_file": str(file)})
        base = Baseline(baseline.candidate, without=earlier.result.without.part if earlier.result.without else None)
        if loaded.code:
            loaded = with_code(loaded, first)
        if earlier.against:
            loaded, base = at_revision(loaded, earlier.against, earlier.against_url, warnings.add, first)
        _check_unchanged(loaded, earlier)
        loaded = replace(loaded, baseline=baseline.candidate)
        tested = [header.cases_file for header in journal.headers(["confirm"]) if header.search == first.id]
        hidden = loaded.hidden | {Path(name) for name in tested if name and earlier.search}
        loaded, given = with_cases_of(replace(loaded, hidden=hidden), file, winner.candidate, warnings.add, rows)
        loaded = with_folders_of(earlier, loaded, hidden)

        splitter = Splitter(loaded.cases.identity, read_lock(loaded.lock_path), loaded.lock_path, journal, warnings.add)
        tuned_on = [Case(attempt.id, attempt.input, attempt.expected) for attempt in baseline.attempts]
        locks = read_locks(loaded.lock_path)
        was_train = set(baseline.results)
        if loaded.is_sealed:
            judged = {case.id for case in earlier.findings.look.cases}
            was_train |= shown_among(loaded.cases.holdout, loaded.cases.identity, locks).keys() - judged
        counted_as_train = [case for case in loaded.cases.holdout if case.id in was_train]
        train = [*loaded.cases.train, *tuned_on, *earlier.findings.unscored, *counted_as_train]
        shown = shown_among(given, loaded.cases.identity, locks)
        seen = [*train, *(case for case in given if case.id in shown), *once_in_train(loaded, given)]
        unseen = splitter.unseen_among(
            given, train=seen, train_keys={*earlier.findings.train_keys, *journal.train_keys()}
        )
        # The held-out cases that the earlier run counted as train still count as that.
        loaded = loaded.with_shown(counted_as_train)

    claim = Claim.named(earlier.result.claim, loaded.settings.confirm)
    plan = Plan(loaded, claim, replace(base, candidate=baseline.candidate))
    return run_pipeline(plan, EarlierWinner(earlier, file, unseen), warnings, watcher)


def _plan(
    experiment: Experiment, baseline: Baseline, no_worse: bool, reset_anchor: bool, saved_scores: File | None
) -> Plan:
    """Returns a plan against the `baseline`, unless there are saved scores to take its place."""
    claim = claim_for(experiment.settings, no_worse)
    if baseline.without:
        claim = Claim.named("better", experiment.settings.confirm)
    if reset_anchor and claim.needs_gain:
        raise InputError(Notice("vet_error.anchor_needs_margin"))
    if saved_scores is not None and experiment.is_sealed:
        raise InputError(Notice("sealing.no_saved_scores"))
    if saved_scores is not None:
        baseline = read_saved_baseline(experiment, claim, Path(saved_scores))
    return Plan(experiment, claim, baseline, reset_anchor)


def _unfinished_run(experiment: Experiment, kind: str) -> RunHeader | None:
    """Returns the run that `--resume` would carry on, if there is one."""
    if not has_journal():
        return None
    with open_journal() as journal:
        latest = next(journal.headers([kind], str(experiment.source.path.resolve())), None)
    return latest if latest and latest.state != "finished" else None


def _challenger_files(experiment: Experiment, options: Sequence[str]) -> list[Path]:
    """Returns the whole files and folders that `--prompt` names in these options, or has named in an earlier run."""
    given = list(options)
    if has_journal():
        with open_journal() as journal:
            for header in journal.headers(["vet"], str(experiment.source.path.resolve())):
                given += [value for option, value in pairwise(header.options) if option == "--prompt"]
    return [Path(option.rpartition("=")[2]) for option in given]


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | PathLike | Prompt | Mapping) else list(values or ())


def _prompt_option(prompt: Challenger, number: int, texts: Objects) -> str:
    """Returns a challenger as `--prompt` would give it. A `Prompt` is added to `texts`, and goes by its name there."""
    if isinstance(prompt, Mapping):
        if len(prompt) != 1:
            raise InputError(Notice("python.one_part", number=number))
        ((part, content),) = prompt.items()
        return f"{part}={_prompt_option(content, number, texts)}"
    return texts.add_prompt(prompt, Path(), f"Prompt {number}") if isinstance(prompt, Prompt) else str(prompt)


def _options(values: dict[str, object]) -> list[str]:
    """Returns the command-line words for some options. An option whose value is None or False is left out.

    >>> _options({"--model": ["a", "b"], "--seed": 0, "--no-worse": True, "--against": None})
    ['--model', 'a', '--model', 'b', '--seed', '0', '--no-worse']
    """
    words = []
    for flag, value in values.items():
        if value is True:
            words.append(flag)
        elif isinstance(value, list):
            words += [word for item in value for word in (flag, item)]
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words


def _run_with_winner(journal: Journal, run: str | loading.Experiment | None) -> Run:
    """Returns the run whose winner is to be confirmed. Raises InputError if it has no winner that can be."""
    earlier = run_of(journal, run, with_verdict=True)
    if earlier.tunes_rubric:
        raise InputError(Notice("vet_error.tuned_rubric", run=earlier.id))
    # An unfinished `confirm` stands for the run whose winner it was testing.
    if earlier.search and not earlier.result:
        earlier = journal.run(earlier.search)
    result = stored_result(journal, earlier, OptimizeResult)
    if not result.winner:
        raise InputError(Notice("vet_error.no_winner", run=earlier.id, verdict=result.verdict))
    if result.saved_scores:
        raise InputError(Notice("vet_error.saved_scores", run=earlier.id))
    return earlier


def _check_unchanged(experiment: Experiment, earlier: Run) -> None:
    now = experiment.fingerprint()
    if changed := [part for part in MEASURED_WITH if now.get(part) != earlier.fingerprint.get(part)]:
        raise InputError(
            Notice("vet_error.changed", place=experiment.source.label, changed=", ".join(changed), run=earlier.id)
        )
