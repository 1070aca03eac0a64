"""Runs the experiment's strategy within a session: its task, its budget and its log of trials."""

from promptvet.errors import EvaluationError
from promptvet.evaluation.records import Evaluation
from promptvet.evaluation.summary import case_results
from promptvet.models.prices import pricing_of
from promptvet.notices import Notice
from promptvet.results import TrialResult
from promptvet.runs.budget import Allowance, proposer_tokens
from promptvet.runs.journal.records import Dropped
from promptvet.runs.session import Session
from promptvet.search.ranking import Contest
from promptvet.search.recipe import Recipe, Trial
from promptvet.search.scorer import Scorer
from promptvet.search.strategies import strategy_for
from promptvet.search.strategy import SearchResult, run_search
from promptvet.search.task import Task
from promptvet.stats import ComingLook


class TrialLog:
    """Sends each settled trial to the journal and the watcher, and remembers its latest result."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.results: dict[int, TrialResult] = {}
        self.dropped: list[Dropped] = []

    def on_trial(self, trial: Trial) -> None:
        session = self._session
        self.results[trial.number] = result = _trial_result(session, trial)
        session.journal.save_trial(session.run.id, result)
        session.save("running")
        session.watcher.trial(result)

    def on_scored(self, evaluation: Evaluation, proposer: str, change: str, kept: bool) -> None:
        """For a candidate that no search made. The first is the baseline."""
        recipe, number = Recipe.of(evaluation.candidate, self._session.setup.settings.syntax), len(self.results)
        trial = Trial(number, recipe, proposer, change, 0 if number else None, frozenset(), evaluation)
        why = ("chosen" if number else "baseline") if kept else "not_chosen"
        trial.state, trial.why = "kept" if kept else "dropped", Notice(f"trial.why_{why}")
        self.on_trial(trial)

    def on_drop(self, proposer: str, why: str) -> None:
        self.dropped.append(Dropped(proposer=proposer, why=why))
        self._session.watcher.dropped(proposer, why)


def coming_look(session: Session) -> ComingLook:
    """The share of cases that are independent and count is taken from train, so no held-out content steers a choice."""
    setup, confirm = session.setup, session.setup.settings.confirm
    groups = {setup.cases.identity.group(case) for case in setup.cases.train if setup.scoring.objective.counts(case)}
    cases = round(len(setup.cases.holdout) * len(groups) / len(setup.cases.train))
    return ComingLook(cases, session.run.alpha or confirm.alpha, confirm.margin)


def contest_with(baseline: Evaluation, session: Session) -> Contest:
    scoring = session.setup.scoring
    return Contest(baseline, scoring.objective, scoring.vetoes, session.setup.claim, coming_look(session))


def search_from(baseline: Evaluation, session: Session, allowance: Allowance, log: TrialLog) -> SearchResult:
    """Searches on the cases that the baseline was scored on, and then frees the confirmation's budget."""
    setup, settings = session.setup, session.setup.settings
    # An example would show a rubric the input and the verdict, without the answer that was judged. Nor is a simulated
    # conversation one input with one answer.
    search = settings.search.model_copy(
        update={"examples": 0} if settings.agent.judge or settings.simulated_user else {}
    )
    task = Task(
        baseline=setup.baseline,
        variants=setup.variants,
        train=[each.case for each in baseline.outcomes.values()],
        # Saved scores are to be matched, and hold no cost to beat.
        settings=search.model_copy(update={"goal": "quality"} if setup.saved else {}),
        objective=setup.scoring.objective,
        vetoes=setup.scoring.vetoes,
        look=coming_look(session),
        priced=baseline.usd is not None
        and all(pricing_of(settings.endpoint(each)) for each in settings.searched_models),
        ask_proposer=allowance.ask_proposer if settings.proposer_model else None,
        shown=setup.cases.identity.shown,
        metrics=setup.scoring.names,
        tool_parts=[tool.name for tool in settings.agent.tools],
        syntax=settings.syntax,
        shared_metrics=setup.metrics,
        tools=[tool.declared() for tool in settings.agent.tools],
        agent_kind=settings.agent.kind,
        model_names={alias: settings.endpoint(alias).name for alias in settings.searched_models},
        proposer_tokens=proposer_tokens(settings),
        goal_field=settings.goal_field,
    )
    found = run_search(
        strategy_for(settings.search), task, Scorer(task, baseline, allowance, log.on_trial, log.on_drop)
    )
    allowance.release()
    if found.out_of_budget and len(found.trials) == 1:
        raise EvaluationError("No verdict: the budget ran out before any candidate was scored. Raise it in `budget`.")
    return found


def _trial_result(session: Session, trial: Trial) -> TrialResult:
    candidate = trial.evaluation.candidate
    return TrialResult(
        number=trial.number,
        candidate=candidate.id,
        parent=trial.parent,
        proposer=trial.proposer,
        change=trial.change,
        prompts=candidate.prompts,
        model=candidate.model,
        params=candidate.params,
        calls=session.ledger.used.calls,
        kept=trial.state == "kept",
        why=trial.why,
        summary=session.summarize(trial.evaluation),
        tokens=trial.evaluation.tokens,
        usd=trial.evaluation.usd,
        cases=case_results(trial.evaluation, session.setup.cases.identity),
    )
