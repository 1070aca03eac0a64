"""The selector of `optimize`, which picks the finalist by searching for a better prompt on the train cases.

It connects a run to the `search` package: it builds the strategy's task, records each trial (a candidate with its
results on train), and nominates the best one for the held-out test. `selection.py` has the steps that it shares.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from promptvet.cases.fields import steps_of, with_secret_goal
from promptvet.cases.split import record_train_use
from promptvet.config.settings import Budget
from promptvet.errors import EvaluationError, OutOfBudget
from promptvet.models.prices import pricing_of
from promptvet.notices import Notice, Warnings
from promptvet.records import Evaluation
from promptvet.results import Suspect
from promptvet.runs import doubts
from promptvet.runs.budget import BudgetedRunner, opening_cases, proposer_tokens, search_budget, search_cases
from promptvet.runs.experiment import Experiment, Plan
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal
from promptvet.runs.pipeline import Nomination, Selection, check_baseline, has_too_many_errors
from promptvet.runs.preflight.case_checks import reads_only_text
from promptvet.runs.preflight.warnings import check_can_optimize, next_look, search_warnings
from promptvet.runs.rival_models import rivals_may_fail
from promptvet.runs.selection import (
    breaches_on_train,
    coming_look,
    fair_comparison,
    lost_calls,
    nominate,
    selection_on_train,
    warn_of,
)
from promptvet.runs.selectors import Invocation
from promptvet.runs.session import Session
from promptvet.runs.train_checks import added_cases, why_breaks_added
from promptvet.search.origins import origins_of
from promptvet.search.proposers.pictures import SeeingProposer
from promptvet.search.recipe import Trial
from promptvet.search.scorer import Scorer
from promptvet.search.strategies import FixedFinalist, strategy_for
from promptvet.search.strategy import run_search
from promptvet.search.task import Task, search_settings
from promptvet.verdict.decision import Decision, without_finalist
from promptvet.verdict.looks import Sides
from promptvet_metrics import Case


@dataclass(frozen=True)
class Search:
    """Picks the finalist by the experiment's search strategy. This is `optimize`."""

    invocation: Invocation

    def check(self, plan: Plan) -> None:
        """Raises InputError unless the agent can change, and the cases and the budget allow a verdict."""
        check_can_optimize(plan)

    def start(self, plan: Plan, journal: Journal, warnings: Warnings) -> Run:
        """Returns the run, and gives the same warnings as `validate`."""
        look = next_look(plan, journal)
        run = self.invocation.start(plan, journal, warnings, look, {})
        if not run.result:
            for warning in search_warnings(plan, look):
                warnings.add(warning)
        return run

    def budget(self, plan: Plan) -> Budget:
        """Returns the experiment's budget, with a default cap on calls."""
        return search_budget(plan.experiment)

    def select(self, plan: Plan, session: Session) -> Selection:
        """Scores the experiment's own prompt and searches from it, reserving enough budget for the held-out test."""
        experiment = plan.experiment
        runner = BudgetedRunner(session, plan.claim.needs_gain)
        finalist = session.run.finalist
        strategy = FixedFinalist(finalist) if finalist else strategy_for(experiment.settings.search)
        cases = opening_cases(experiment, strategy)
        (initial,) = runner.score([(experiment.baseline, cases)], phase="baseline")
        initial = _checked_baseline(session, runner, initial)
        warn_of(session, doubts.truncation(initial))
        warn_of(session, doubts.refusing_pays(session, initial))

        def record(trial: Trial) -> None:
            session.record_trial(
                trial.evaluation,
                number=trial.number,
                parent=trial.parent,
                proposer=trial.proposer,
                change=trial.change,
                kept=trial.state == "kept",
                why=trial.why,
            )

        task = _search_task(plan, session, initial, runner)
        # A strategy may read a case, or show it as an example, without ever scoring it.
        record_train_use(task.train, experiment.cases, experiment.lock_path)
        scorer = Scorer(task, initial, runner, record, session.record_drop)
        with rivals_may_fail(session, experiment.settings.searched_models, experiment.baseline) as rival_models:
            searched = run_search(strategy, task, scorer)
        _checked_baseline(session, runner, scorer.baseline.evaluation)
        # Some strategies plan their work to fit the budget, and so end without running out of it.
        could_go_on = not finalist and not searched.out_of_budget and runner.remaining() >= len(scorer.cases)
        unspent_calls = runner.unspent_calls() if could_go_on else None
        runner.release()
        for trial in searched.trials:
            session.update_trial(trial.number, trial.evaluation)
        if searched.out_of_budget and len(searched.trials) == 1 and not searched.remarks:
            raise EvaluationError(Notice("stopped.no_candidate"))

        baseline, *rivals = (trial.evaluation for trial in searched.trials)
        best = baseline if searched.best is scorer.baseline else searched.best.evaluation.on_cases_of(baseline)
        gain = searched.gain
        remarks = _why_none_won(experiment, baseline, rivals, searched.out_of_budget) if best is baseline else []
        remarks += rival_models.remarks(rivals)
        remarks += warn_of(session, searched.remarks)
        remarks += lost_calls(rivals)
        if len(baseline.results) < len(experiment.cases.train):
            remarks.append(Notice("search.sample", scored=len(baseline.results), cases=len(experiment.cases.train)))
        if best is baseline:
            remarks += warn_of(session, doubts.ignored_candidates(experiment.settings, baseline, rivals))

        if saved := plan.baseline.saved_results(baseline.results):
            # The search began from the experiment's own prompt, which is itself a challenger to the saved scores.
            baseline = saved
            gain = fair_comparison(experiment, baseline, best, searched.best.example_ids).gain
            before, after = (breaches_on_train(experiment, baseline, side) for side in (baseline, best))
            is_safer = sum(breach.violations for breach in after) < sum(breach.violations for breach in before)
            if gain <= 0 and plan.claim.needs_gain and not is_safer:
                best = baseline

        outcome: Nomination | Decision
        if best is baseline:
            outcome = without_finalist(breaches_on_train(experiment, baseline, baseline), plan.claim)
        else:
            outcome = nominate(plan, baseline, best, gain, len(searched.trials))
        details = {
            "pieces": searched.pieces,
            "front": searched.front,
            "learned": searched.learned,
            "suspects": [_masked(suspect, session) for suspect in searched.suspects],
            "blind": searched.blind if plan.baseline.is_called else None,
            "unspent_calls": unspent_calls,
        }
        selection = selection_on_train(session, outcome, baseline, best, gain, len(searched.trials), remarks, details)
        unscored = [_as_stored(case, session) for case in task.train if case.id not in baseline.results]
        blocks = {name: block for name, part in searched.best.recipe.parts.items() if (block := part.example_block())}
        return replace(selection, unscored=unscored, example_blocks=blocks)


def _checked_baseline(session: Session, runner: BudgetedRunner, baseline: Evaluation) -> Evaluation:
    """Returns the baseline's results. Raises EvaluationError if too many are errors.

    A sample may have more than its share of the errors, so the other cases are scored before the run is given up.
    """
    if baseline.answered and has_too_many_errors(baseline):
        others = [case for case in search_cases(session.experiment) if case.id not in baseline.results]
        with suppress(OutOfBudget):
            (more,) = runner.score([(baseline.candidate, others)], phase="baseline")
            baseline = Evaluation(baseline.candidate, baseline.results | more.results)
    check_baseline(session, baseline)
    return baseline


def _why_none_won(
    experiment: Experiment, baseline: Evaluation, rivals: Sequence[Evaluation], out_of_budget: bool
) -> list[Notice]:
    """Returns what held back a search that found no finalist, if it was the vetoes or the budget."""
    broken = [breaches_on_train(experiment, baseline, rival) for rival in rivals if rival.answered]
    if broken and all(broken) and not breaches_on_train(experiment, baseline, baseline):
        vetoes = dict.fromkeys(breach.veto for of_rival in broken for breach in of_rival)
        return [Notice("verdict.all_vetoed", vetoes=", ".join(vetoes))]
    return [Notice("verdict.out_of_budget")] if out_of_budget else []


def _masked(suspect: Suspect, session: Session) -> Suspect:
    return suspect.model_copy(update=session.gateway.secrets.hide(suspect.model_dump()))


def _as_stored(case: Case, session: Session) -> Case:
    """Returns what the journal would keep of a case if it had been scored."""
    hide = session.gateway.secrets.hide
    return Case(case.id, hide(case.input or with_secret_goal(case).input), hide(case.expected))


def _search_task(plan: Plan, session: Session, initial: Evaluation, runner: BudgetedRunner) -> Task:
    """Returns the search strategy's inputs. They include the number of held-out cases, but none of their content."""
    experiment, settings = plan.experiment, plan.experiment.settings
    search = search_settings(settings)
    if not plan.baseline.is_called:
        # Saved scores include no cost to beat, so the search aims only at quality.
        search = search.model_copy(update={"goal": "quality"})
    variants = experiment.variants
    if session.run.inherited and session.run.inherited not in variants.values():
        variants = {Notice("trial.change_inherited"): session.run.inherited, **variants}
    has_prices = all(pricing_of(settings.endpoint(alias)) for alias in settings.searched_models)
    places = experiment.source.parts
    origins = origins_of(places, experiment.baseline.prompts, settings.syntax, settings.agent.is_own)
    ask_proposer = None
    if alias := settings.proposer_model:
        may_see = not reads_only_text(settings.endpoint(alias))
        ask_proposer = SeeingProposer(runner.ask_proposer, alias, may_see, session.warn)
    # Against saved scores, the search's first prompt may fail such a case too, and its children need not mend that.
    passed_ids = {case_id for case_id, result in initial.results.items() if result.passed}
    added = [case for case in added_cases(experiment) if case.id in passed_ids]
    baseline = plan.baseline.saved_results(initial.results) or initial
    return Task(
        baseline=experiment.baseline,
        variants=variants,
        train=search_cases(experiment),
        settings=search,
        objective=experiment.scoring.objective,
        vetoes=experiment.scoring.vetoes,
        look=coming_look(session),
        priced=initial.usd is not None and has_prices,
        ask_proposer=ask_proposer,
        shown=experiment.cases.identity.shown,
        metrics=experiment.scoring.metric_by_name,
        tool_parts=[tool.name for tool in settings.agent.tools],
        syntax=settings.syntax,
        shared_metrics=experiment.metrics,
        tools=[tool.declared() for tool in settings.agent.tools],
        agent_kind=settings.agent.kind,
        model_names={alias: settings.endpoint(alias).name for alias in settings.searched_models},
        model_params={alias: settings.rival_params(alias) for alias in settings.searched_models},
        proposer_tokens=proposer_tokens(settings),
        goal_field=settings.goal_field,
        places=places,
        origins=origins,
        has_workspace=bool(settings.agent.workspace),
        group_of=experiment.cases.identity.group,
        steps_of=steps_of,
        may_quote_cases=strategy_for(search).quotes_cases and search.examples > 0 and not origins,
        why_refuted=lambda evaluation: why_breaks_added(plan, session, added, Sides(baseline, evaluation)),
    )
