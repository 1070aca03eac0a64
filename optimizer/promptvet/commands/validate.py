"""`validate`: checks everything before a run, says what it can cost and show, and pings its models."""

from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from os import PathLike

from promptvet.cases.fields import Simulated, steps_of
from promptvet.config.settings import Budget
from promptvet.errors import CaseError, EvaluationError, InputError
from promptvet.evaluation.agents.builtin import unforced
from promptvet.evaluation.conversation import greeting, said_by
from promptvet.models.gateway import Gateway
from promptvet.models.prices import Receipt
from promptvet.notices import Notice, log_warning
from promptvet.results import Ping, Validation
from promptvet.runs.experiment import Baseline, Experiment, Plan, claim_for
from promptvet.runs.ledger import Ledger
from promptvet.runs.preflight.estimate import Role, expected_cost, prices_of, roles_of
from promptvet.runs.preflight.loading import open_experiment
from promptvet.runs.preflight.model_checks import check_generator
from promptvet.runs.preflight.outlook import check_can_optimize, outlook_for
from promptvet.runs.session import Watcher, Workers
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import calls_in


def validate(experiment: str | PathLike[str], *, ping: bool = False) -> Validation:
    """Raises InputError for a mistake. What stops only `optimize`, such as a small budget, shows in `ready_for`.

    It calls no model, except with `ping`. That raises EvaluationError if one fails.
    """
    setup = open_experiment(experiment, searching=True)
    plan = Plan(setup, claim_for(setup.settings), Baseline(setup.baseline))
    more = {**asdict(expected_cost(setup)), "prices": prices_of(setup), "pings": ping_models(setup) if ping else []}
    outlook = outlook_for(plan).model_copy(update=more)
    try:
        check_can_optimize(plan)
    except InputError as error:
        warnings = [Notice("warning.cannot_optimize", error=str(error)), *outlook.warnings]
        return outlook.model_copy(update={"ready_for": "eval" if _is_for_eval(setup) else None, "warnings": warnings})
    return outlook


def _is_for_eval(setup: Experiment) -> bool:
    """Whether the experiment, as it is written, has no search in mind."""
    return bool(setup.settings.agent.recorded) or not setup.baseline.prompts or setup.settings.cases.holdout == 0


# OpenAI refuses a JSON `response_format` unless the messages hold that word.
SYSTEM: Message = {"role": "system", "content": "This tests a connection. Be brief, and use JSON only if you must."}
QUESTION = "Reply with the word OK."
TOOL_QUESTION = "Call the tool {name} once, with made-up arguments. Then reply with the word OK."
TOOL_RESULT = '{"status": "ok"}'


class _NoReplies:
    def find_reply(self, key: str, run: str) -> None:
        return None

    def save_reply(self, key: str, receipt: Receipt) -> None:
        pass

    def failures(self, run: str) -> dict[str, Receipt]:
        return {}


def ping_models(setup: Experiment) -> list[Ping]:
    """Raises EvaluationError, which names every model that failed."""
    pings, failures, ledger = [], [], Ledger(Budget(usd=setup.settings.budget.usd))
    roles: list[Role | None] = [*roles_of(setup)]
    # It is in no search, so only here is it one of the roles.
    if alias := setup.settings.generator:
        check_generator(setup.source)
        roles.append(Role("generator", alias, setup.settings.endpoint(alias), setup.settings.endpoint(alias).params))
    if setup.settings.agent.is_own and not setup.settings.agent.recorded and not setup.settings.model:
        roles.insert(0, None)
    for role in roles:
        alias, name = (role.alias, role.name) if role else (None, "agent")
        # A gateway each, since one sends nothing more after a lasting fault.
        with closing(Gateway(setup.source, ledger, _NoReplies(), "ping", reuse=False, warn=log_warning)) as gateway:
            try:
                replies = _ask(setup, role, gateway, ledger)
            except (CaseError, EvaluationError) as error:
                who = f'Model "{alias}"' if alias else "The agent"
                failures.append(f"{who} failed{f' as the {name}' * bool(alias)}: {str(error).removeprefix(f'{who}: ')}")
                continue
        (share,) = [each for each in ledger.spent().shares if (each.role, each.model) == (name, alias)]
        latency_ms = round(sum(each.latency_ms or 0 for each in replies), 1)
        pings.append(Ping(model=alias, role=name, calls=share.calls, latency_ms=latency_ms, usd=share.usd))
    if failures:
        raise EvaluationError("\n".join(failures))
    return pings


def _ask(setup: Experiment, role: Role | None, gateway: Gateway, ledger: Ledger) -> list[Transcript]:
    agent = setup.settings.agent
    if not role or (role.name == "agent" and agent.is_own):
        # Only the user's agent knows how it calls the model, so it gets a real train case.
        candidate = replace(setup.baseline, model=role.alias if role else None)
        with ExitStack() as stack:
            cast, case = Workers(setup, gateway, ledger, Watcher(), stack).evaluator, setup.cases.train[0]
            state, asked = cast.fresh_state(case) if cast.fresh_state else None, steps_of(case)[0]
            if isinstance(case, Simulated):
                asked = case.for_agent(case.messages if case.input else [said_by("user", greeting(case))])
            return [cast.agent.run(candidate, asked, 0, state)]
    if role.name == "embedder":
        return [gateway.compare(role.alias, [QUESTION, TOOL_QUESTION])]
    if role.name == "agent" and agent.tools:
        return _tool_round_trip(setup, role, gateway)
    reply = gateway.chat(role.alias, [SYSTEM, {"role": "user", "content": QUESTION}], role.params, role=role.name)
    _check_whole(reply, role)
    return [reply]


def _tool_round_trip(setup: Experiment, role: Role, gateway: Gateway) -> list[Transcript]:
    """The model is given the experiment's tools, and none of them is run."""
    tools = setup.settings.agent.tools
    params = role.params | {"tools": [each.declared() for each in tools]}
    messages = [SYSTEM, {"role": "user", "content": TOOL_QUESTION.format(name=tools[0].name)}]
    first = gateway.chat(role.alias, messages, params, role=role.name)
    if not (calls := calls_in(first.messages)):
        _check_whole(first, role)
        log_warning(Notice("warning.no_tool_call", alias=str(role.alias)))
        return [first]
    results = [{"role": "tool", "tool_call_id": call.id, "content": TOOL_RESULT} for call in calls]
    messages += [{**first.messages[0], "content": first.output or None}, *results]
    return [first, gateway.chat(role.alias, messages, unforced(params), role=role.name)]


def _check_whole(reply: Transcript, role: Role) -> None:
    """The model under test may have a limit that only fits a label, but must get as far as one."""
    if reply.truncated and not (role.name == "agent" and reply.output.strip()):
        raise CaseError("even a short reply was cut short. Raise `max_tokens`, or have it think less.")
