"""The `validate` command, which checks an experiment before any money is spent on it.

`validate` loads the experiment as `optimize` would, and reports the train/holdout split, what a search would cost, and
the smallest gain that the held-out cases could confirm.

The second half of this file is `--ping`, which makes a small real request to each model in each of its roles (agent,
proposer, judge and so on), so that a wrong key or an unsupported parameter shows up before a run.
"""

from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median_low
from typing import Literal

from promptvet.cases.fields import SimulatedCase, steps_of
from promptvet.config.loading import AnyExperiment
from promptvet.config.settings import Budget
from promptvet.errors import CaseError, EvaluationError, InputError
from promptvet.evaluation.agents.builtin import without_forced_tool_call
from promptvet.evaluation.conversation import greeting, said_by
from promptvet.models.gateway import Gateway
from promptvet.models.prices import Receipt
from promptvet.notices import Notice, log_warning
from promptvet.results import Ping, Validation
from promptvet.runs.budget import min_search_calls, search_budget
from promptvet.runs.experiment import Baseline, Experiment, Plan, claim_for
from promptvet.runs.journal.hiding import safe_error
from promptvet.runs.journal.store import past_runs
from promptvet.runs.ledger import Ledger
from promptvet.runs.preflight.estimate import expected_cost, max_search_usd
from promptvet.runs.preflight.experiment_checks import check_generator
from promptvet.runs.preflight.judges import check_judges
from promptvet.runs.preflight.loading import count_shown_as_train, open_experiment
from promptvet.runs.preflight.roles import ModelRole, model_prices, search_roles
from promptvet.runs.preflight.seal_checks import goal_warnings
from promptvet.runs.preflight.warnings import (
    check_can_change,
    check_can_confirm,
    check_can_optimize,
    check_repeat,
    next_look,
    search_warnings,
)
from promptvet.runs.session import Watcher, Workers, open_agent
from promptvet.stats import smallest_gain, unseen_rate
from promptvet.verdict.locks import read_locks
from promptvet.verdict.looks import alpha_at
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import calls_in

# The messages of a ping. OpenAI refuses a JSON `response_format` unless the word "JSON" is in the messages.
SYSTEM: Message = {"role": "system", "content": "This tests a connection. Be brief, and use JSON only if you must."}
QUESTION = "Reply with the word OK."
TOOL_QUESTION = "Call the tool {name} once, with made-up arguments. Then reply with the word OK."
TOOL_RESULT = '{"status": "ok"}'


def validate(experiment: AnyExperiment, *, ping: bool = False) -> Validation:
    """Checks an experiment, and returns what a search would cost and what it could confirm.

    Raises InputError for a mistake in the experiment. A problem that stops only `optimize`, such as too small a budget,
    is reported in `warnings` and `ready_for` instead. No model is called unless `ping` is true, and a failed ping
    raises EvaluationError.
    """
    loaded = count_shown_as_train(open_experiment(experiment, searching=True), is_search=True)
    plan = Plan(loaded, claim_for(loaded.settings), Baseline(loaded.baseline))
    check_repeat(loaded)
    if loaded.code:
        _check_starts_in_copy(loaded)
    pings = _ping_models(loaded) if ping else []
    if loaded.locked_away:
        return _without_key(loaded, pings)
    # A look is one significance test on the held-out cases. Earlier looks make the next one's alpha stricter.
    with past_runs() as past:
        look = next_look(plan, past)
    warnings = [*goal_warnings(loaded), *search_warnings(plan, look)]

    ready_for: Literal["optimize", "vet", "eval"] | None = "optimize" if loaded.cases.train else "vet"
    try:
        check_judges(loaded)
        if ready_for == "vet":
            check_can_change(loaded)
            check_can_confirm(plan)
        else:
            check_can_optimize(plan)
    except InputError as error:
        warnings.insert(0, Notice("warning.cannot_optimize", error=str(error)))
        ready_for = "eval" if _is_for_eval(loaded) else None

    cases = loaded.cases
    # Held-out cases that are near copies, or in one group, count as one observation.
    independent_cases = len(set(cases.observations.values()))
    expected = expected_cost(loaded)
    return Validation(
        name=loaded.source.name,
        cases=len(cases.train) + len(cases.holdout),
        train=len(cases.train),
        holdout=len(cases.holdout),
        lock=str(loaded.lock_path),
        metrics=list(loaded.scoring.metric_by_name),
        vetoes=list(loaded.scoring.vetoes),
        min_calls=min_search_calls(plan) if cases.train else expected.calls,
        max_calls=search_budget(loaded).calls or 0,
        max_usd=max_search_usd(loaded),
        expected_calls=expected.calls,
        expected_usd=expected.usd,
        expected_from=expected.lengths_from,
        prices=model_prices(loaded),
        pings=pings,
        alpha=look.alpha,
        smallest_gain=smallest_gain(look.cases, look.alpha, plan.claim.bar),
        veto_rate_bound=unseen_rate(independent_cases, look.alpha) if loaded.scoring.vetoes else None,
        ready_for=ready_for,
        warnings=list(warnings),
    )


def _without_key(experiment: Experiment, pings: list[Ping]) -> Validation:
    """Returns what is known of a sealed experiment without its key. No search can run, so none is forecast."""
    looks = median_low(read_locks(experiment.lock_path).own.looked_at.values() or [0])
    return Validation(
        name=experiment.source.name,
        cases=len(experiment.cases.train) + experiment.locked_away,
        train=len(experiment.cases.train),
        holdout=experiment.locked_away,
        lock=str(experiment.lock_path),
        metrics=list(experiment.scoring.metric_by_name),
        vetoes=list(experiment.scoring.vetoes),
        min_calls=0,
        max_calls=0,
        max_usd=None,
        expected_calls=0,
        expected_usd=None,
        expected_from="typical",
        prices=model_prices(experiment),
        pings=pings,
        alpha=alpha_at(looks + 1, experiment.settings.confirm.alpha),
        smallest_gain=None,
        veto_rate_bound=None,
        ready_for="eval",
        warnings=[*goal_warnings(experiment), Notice("sealing.locked_away", count=experiment.locked_away)],
    )


def _is_for_eval(experiment: Experiment) -> bool:
    """Returns whether the experiment is meant only for `eval`: it has recorded answers, no prompt or no holdout."""
    settings = experiment.settings
    return bool(settings.agent.recorded) or not experiment.baseline.prompts or settings.cases.holdout == 0


class _NoCache:
    """A reply store that keeps nothing, so that a ping always reaches its model and leaves no record."""

    def find_reply(self, key: str, run: str) -> None:
        return None

    def save_reply(self, key: str, receipt: Receipt) -> None:
        pass

    def failures(self, run: str) -> dict[str, Receipt]:
        return {}


def _check_starts_in_copy(experiment: Experiment) -> None:
    gateway = Gateway(experiment.source, Ledger(Budget()), _NoCache(), "check", reuse=False, warn=log_warning)
    with closing(gateway):
        open_agent(experiment, gateway).close()


def _ping_models(experiment: Experiment) -> list[Ping]:
    """Calls each model once in each of its roles. Raises EvaluationError, which names every one that failed."""
    ledger = Ledger(Budget(usd=experiment.settings.budget.usd))
    pings = []
    failures = []
    for role in _roles_to_ping(experiment):
        # Each role gets a new gateway, because a gateway stops sending requests after a permanent error.
        with closing(Gateway(experiment.source, ledger, _NoCache(), "ping", reuse=False, warn=log_warning)) as gateway:
            try:
                replies = _ping(experiment, role, gateway, ledger)
            except (CaseError, EvaluationError) as error:
                failure = _describe_failure(role, error)
                # With no train case, the user's agent was asked a held-out one.
                failures.append(failure if experiment.cases.train else safe_error(failure, experiment.cases.holdout[0]))
                continue
        name, alias = (role.name, role.alias) if role else ("agent", None)
        (share,) = [share for share in ledger.spent().shares if (share.role, share.model) == (name, alias)]
        latency_ms = round(sum(reply.latency_ms or 0 for reply in replies), 1)
        pings.append(Ping(model=alias, role=name, calls=share.calls, latency_ms=latency_ms, usd=share.usd))
    if failures:
        raise EvaluationError(Notice("input.lines", lines=failures))
    return pings


def _roles_to_ping(experiment: Experiment) -> list[ModelRole | None]:
    """Returns each model's role in a search, and the case generator's. None stands for a user's agent with no model."""
    settings = experiment.settings
    roles: list[ModelRole | None] = []
    if settings.agent.is_own and not settings.agent.recorded and not settings.model:
        roles.append(None)
    roles += search_roles(experiment)
    if settings.generator:
        check_generator(experiment.source)
        roles.append(ModelRole.with_own_params("generator", settings.generator, settings))
    return roles


def _describe_failure(role: ModelRole | None, error: Exception) -> str:
    who = f'Model "{role.alias}"' if role else "The agent"
    # The gateway's own errors already start with who it was.
    cause = str(error)
    if isinstance(cause, Notice) and cause.startswith(f"{who}: "):
        whole = Notice.restore(cause.kind, cause.arguments, cause.removeprefix(f"{who}: "))
        cause = str(cause.arguments["problem"]) if cause.kind == "input.at" else whole
    if not role:
        return Notice("error.agent_failed", cause=cause)
    return Notice("error.model_failed", alias=role.alias, role=Notice(f"phrase.role_{role.name}"), cause=cause)


def _ping(experiment: Experiment, role: ModelRole | None, gateway: Gateway, ledger: Ledger) -> list[Transcript]:
    """Makes the smallest call that a role allows, and returns the replies."""
    agent = experiment.settings.agent
    if not role or (role.name == "agent" and agent.is_own):
        return [_ping_own_agent(experiment, role.alias if role else None, gateway, ledger)]
    if role.name == "embedder":
        return [gateway.cosine_similarities(role.alias, [QUESTION, TOOL_QUESTION])]
    if role.name == "agent" and agent.tools:
        return _ping_with_tools(experiment, role, gateway)
    reply = gateway.chat(role.alias, [SYSTEM, {"role": "user", "content": QUESTION}], role.params, role=role.name)
    _check_not_truncated(reply, role)
    return [reply]


def _ping_own_agent(experiment: Experiment, alias: str | None, gateway: Gateway, ledger: Ledger) -> Transcript:
    """Runs the user's own agent on the first turn of a train case, since only that code knows how to call its model."""
    case = experiment.cases.typical[0]
    first_step = steps_of(case)[0]
    if isinstance(case, SimulatedCase):
        first_step = case.for_agent(case.messages if case.input else [said_by("user", greeting(case))])
    candidate = replace(experiment.baseline, model=alias, params=experiment.settings.agent_params(alias))
    with ExitStack() as stack:
        evaluator = Workers(experiment, gateway, ledger, Watcher(), stack).evaluator
        state = evaluator.fresh_state(case) if evaluator.fresh_state else None
        return evaluator.agent.run(candidate, first_step, 0, state)


def _ping_with_tools(experiment: Experiment, role: ModelRole, gateway: Gateway) -> list[Transcript]:
    """Asks the model to call one of the experiment's tools, and sends it a made-up result. No tool is run."""
    tools = experiment.settings.agent.tools
    params = role.params | {"tools": [tool.declared() for tool in tools]}
    messages = [SYSTEM, {"role": "user", "content": TOOL_QUESTION.format(name=tools[0].name)}]
    first = gateway.chat(role.alias, messages, params, role=role.name)
    calls = calls_in(first.messages)
    if not calls:
        _check_not_truncated(first, role)
        log_warning(Notice("warning.no_tool_call", alias=role.alias))
        return [first]
    results = [{"role": "tool", "tool_call_id": call.id, "content": TOOL_RESULT} for call in calls]
    messages += [{**first.messages[0], "content": first.output or None}, *results]
    return [first, gateway.chat(role.alias, messages, without_forced_tool_call(params), role=role.name)]


def _check_not_truncated(reply: Transcript, role: ModelRole) -> None:
    """Raises CaseError if the reply hit the token limit.

    The agent's model may have a deliberately low limit that only fits a label, so it passes if it produced any text.
    """
    if reply.truncated and not (role.name == "agent" and reply.output.strip()):
        raise CaseError(Notice("error.short_reply_cut"))
