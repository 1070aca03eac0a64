"""What `optimize` can cost at the least and the most, and what it is likely to cost."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from statistics import fmean
from typing import Any, Literal

from promptvet.config.settings import AgentSettings, Model
from promptvet.models.backend import max_tokens
from promptvet.models.prices import pricing_of, row_for
from promptvet.models.reply_limits import MAX_TOKENS, max_output_tokens
from promptvet.models.routing import output_limit
from promptvet.notices import Notice
from promptvet.results import ModelPrice
from promptvet.runs.budget import (
    calls_per_case,
    least_calls,
    proposer_tokens,
    search_budget,
    search_cases,
    typical_turns,
)
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import has_journal, open_journal
from promptvet.search.proposers.briefing import BYTES_PER_TOKEN
from promptvet.search.proposers.examples import MOST_OF_TRAIN
from promptvet.search.race import race_cost
from promptvet.search.strategies import strategy_for
from promptvet.search.strategies.native import EXAMPLES, REWRITE, SETTINGS, WIDTH
from promptvet.search.task import PromptParts, max_prompt_chars
from promptvet_metrics import Transcript
from promptvet_metrics.custom import locate
from promptvet_metrics.values import as_text


@dataclass(frozen=True)
class Role:
    """One model in one role, with the parameters that it is sent there."""

    name: Literal["agent", "proposer", "judge", "user", "embedder", "generator"]
    alias: str
    model: Model
    params: dict[str, Any]

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.alias


def roles_of(setup: Experiment) -> list[Role]:
    settings, roles = setup.settings, []
    for alias in [] if settings.agent.recorded else settings.searched_models:
        model = settings.endpoint(alias)
        roles.append(Role("agent", alias, model, (model.params if settings.agent.judge else {}) | settings.params))
    if settings.prompt and not settings.agent.recorded and (proposer := settings.proposer_model):
        roles.append(Role("proposer", proposer, settings.endpoint(proposer), settings.endpoint(proposer).params))
    if user := settings.user_model:
        roles.append(Role("user", user, settings.endpoint(user), settings.endpoint(user).params))
    if embedder := setup.scoring.embedder:
        roles.append(Role("embedder", embedder, settings.endpoint(embedder), {}))
    judges = {alias: settings.endpoint(alias) for alias in setup.scoring.judge_models}
    return roles + [Role("judge", alias, model, model.params) for alias, model in judges.items()]


RECENT_RUNS = 10
ENOUGH_REPLIES = 200
SAMPLED_CASES = 200

# In tokens.
MESSAGE_FRAME = 5
FREE_ANSWER = 60
INNER_ANSWER = 15
TOOL_EXCHANGE = 50
ADDED_RULES = 60
FINDINGS = 80
THINKING = 400
DSPYS_FORM = 180
JUDGES_FORM, JUDGES_REPLY = 300, 80
USERS_BRIEF, USERS_MESSAGE = 280, 20
PROPOSERS_FORM, PROPOSERS_THINKING = 600, 1200

_EXACT_METRICS = ("equals", "one-of")
_THINK_WHEN_ASKED = ("anthropic", "dashscope", "mistral")


@dataclass(frozen=True)
class Lengths:
    """The mean tokens of a call."""

    input: float
    output: float
    cached_input: float = 0
    thinks: bool = False


def journal_lengths(setup: Experiment) -> dict[tuple[str, str], Lengths]:
    """By role and alias, from this experiment's latest runs with the same models."""
    if not has_journal():
        return {}
    models, added = setup.fingerprint()["models"], _added_by_search(setup)
    sums: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    with open_journal() as journal:
        for run in islice(journal.headers(experiment=str(setup.source.path.resolve())), RECENT_RUNS):
            if run.fingerprint["models"] != models:
                continue
            for totals in journal.token_totals(run.id):
                seen = sums[totals.role, totals.model or ""]
                if seen["replies"] >= ENOUGH_REPLIES:
                    continue
                # An `eval` sent the baseline's prompt, and a search sends longer ones.
                extra = added if run.kind == "eval" and totals.role == "agent" else 0
                seen["replies"] += totals.replies
                seen["input"] += totals.input + extra * totals.replies
                seen["output"] += totals.output
                seen["cached_input"] += totals.cached_input
                seen["reasoning"] += totals.reasoning
    return {
        key: Lengths(
            seen["input"] / seen["replies"],
            seen["output"] / seen["replies"],
            seen["cached_input"] / seen["replies"],
            thinks=seen["reasoning"] > 0,
        )
        for key, seen in sums.items()
    }


def typical_lengths(setup: Experiment, role: Role) -> Lengths:
    settings, thinks = setup.settings, _thinks(role)
    prompt, case, answer = _tokens(setup.baseline.text) + MESSAGE_FRAME, _case_tokens(setup), _answer_tokens(setup)
    # Of an agent of the user's, all that is known is that each part of its prompt is sent somewhere.
    steps = len(setup.baseline.prompts) or 1 if role.name == "agent" and settings.agent.is_own else 1
    if role.name == "embedder":
        return Lengths(2 * answer, 0)
    if settings.simulated_user:
        # The agent and the user read half of the conversation on average, and the others all of it.
        talk = (typical_turns(settings) - 1) * (answer + USERS_MESSAGE + 2 * MESSAGE_FRAME)
        case += talk if role.name in ("proposer", "judge") else talk / 2
    if role.name == "user":
        read, written = USERS_BRIEF + case + answer, float(USERS_MESSAGE)
    elif role.name == "proposer":
        read = PROPOSERS_FORM + prompt + len(setup.cases.train) * (case + answer + 6 * MESSAGE_FRAME)
        written = FINDINGS + ADDED_RULES + prompt
    elif role.name == "judge" or settings.agent.judge:
        read, written = JUDGES_FORM + case + answer + prompt * (role.name == "agent"), JUDGES_REPLY
    else:
        tools = sum(_tokens(as_text(tool.declared())) + TOOL_EXCHANGE / 2 for tool in settings.agent.tools)
        case += DSPYS_FORM * _uses_dspy(setup)
        # About half of a tool loop's replies are calls, which are short.
        read, written = prompt + steps * case + tools, (answer + INNER_ANSWER) / 2 if tools else answer
    read += _added_by_search(setup) if role.name == "agent" else 0
    thinking = (PROPOSERS_THINKING if role.name == "proposer" else THINKING) * thinks
    limit = max_tokens(role.params) if steps > 1 else output_limit(role.model, role.params)
    replies = [written + thinking, *[INNER_ANSWER + thinking] * (steps - 1)]
    return Lengths(read, sum(min(each, limit or each) for each in replies), thinks=thinks)


def _uses_dspy(setup: Experiment) -> bool:
    """DSPy wraps each prompt in a form of its own, which can be most of the request."""
    if not (target := setup.settings.agent.python):
        return False
    path, _ = locate(target, setup.source.folder)
    return bool(re.search(rb"^(import|from) dspy\b", path.read_bytes(), re.MULTILINE))


def _tokens(text: str) -> float:
    """About four ASCII characters make a token, and a Chinese character most of one."""
    ascii_chars = len(text.encode("ascii", "ignore"))
    return ascii_chars / 4 + 0.8 * (len(text) - ascii_chars)


def _case_tokens(setup: Experiment) -> float:
    cases, shown = setup.cases.train[:SAMPLED_CASES], setup.cases.identity.shown
    return MESSAGE_FRAME + fmean(_tokens(case.text + " ".join(map(as_text, shown(case).values()))) for case in cases)


def _answer_tokens(setup: Experiment) -> float:
    """A reply that must equal its expected answer is about as long, and any other is a few sentences."""
    expected = [
        _tokens(as_text(each.expected)) for each in setup.cases.train[:SAMPLED_CASES] if each.expected is not None
    ]
    metrics = [each for each in setup.settings.metrics.values() if isinstance(each, dict)]
    is_exact = any(each.get("type") in _EXACT_METRICS and "of" not in each for each in metrics)
    if expected and is_exact and not setup.settings.agent.judge:
        return fmean(expected)
    return max(FREE_ANSWER, fmean(expected or [0]))


def examples_tried(setup: Experiment) -> float:
    """How many examples a candidate may have. It is 0 if no part of the prompt can take any."""
    settings, names = setup.settings, list(setup.baseline.prompts)
    unfrozen = [each for each in names if each not in settings.search.frozen]
    parts = PromptParts(names, unfrozen, [tool.name for tool in settings.agent.tools], setup.scoring.names)
    if settings.agent.judge or settings.simulated_user or not parts.answering():
        return 0
    return min(settings.search.examples, MOST_OF_TRAIN * len(setup.cases.train))


def _added_by_search(setup: Experiment) -> float:
    """A candidate's prompt is longer than the baseline's. About half of them have examples."""
    example = _case_tokens(setup) + MESSAGE_FRAME + _answer_tokens(setup)
    return ADDED_RULES / 2 * bool(setup.settings.proposer_model) + examples_tried(setup) / 2 * example


def _thinks(role: Role) -> bool:
    params = role.params
    for asked in (params.get("reasoning_effort"), params.get("enable_thinking"), params.get("thinking")):
        if asked is not None:
            return asked not in (False, "none", "minimal", {"type": "disabled"})
    row = row_for(role.model)
    by_default = row.get("supports_reasoning") and row.get("litellm_provider") not in _THINK_WHEN_ASKED
    return bool(params.get("reasoning") or row.get("thinking_on_by_default", by_default))


# Many searches end after one turn of each proposer: it solved the task, or gained nothing and was dropped.
# Examples get a second turn, as no model has to prove itself first.
TYPICAL_TURNS = {REWRITE: 1, EXAMPLES: 1.5, SETTINGS: 2}
# A search that finds nothing has no finalist to confirm.
SHARE_WITH_A_FINALIST = 0.7
# A small budget is not always used up either: the search may be solved, or stop when no further race fits.
TYPICAL_SHARE_OF_BUDGET = 0.6
USES_OF_A_TOOL = 0.55
MOST_TYPICAL_STEPS = 4


@dataclass(frozen=True)
class ExpectedCost:
    expected_calls: int
    expected_usd: float | None
    expected_from: Literal["typical", "journal"]


@dataclass(frozen=True)
class _Work:
    scorings: float
    proposals: float


def expected_cost(setup: Experiment) -> ExpectedCost:
    settings, roles, known = setup.settings, roles_of(setup), journal_lengths(setup)
    per_case = calls_per_case(settings, setup.scoring, setup.cases.train)
    agent_calls = (per_case.usual_agent - per_case.user) * _tool_loop_factor(setup)
    work = _typical_work(setup, agent_calls + per_case.user + per_case.usual_judges)
    calls = {
        "agent": 0 if settings.agent.recorded else work.scorings * agent_calls,
        "judge": work.scorings * (per_case.usual_judges - per_case.embedder),
        "embedder": work.scorings * per_case.embedder,
        "user": work.scorings * per_case.user,
        "proposer": work.proposals,
    }
    costs = [_usd_per_call(role, known.get(role.key) or typical_lengths(setup, role)) for role in roles]
    usd = None
    if roles and None not in costs:
        usd = sum(calls[role.name] * _share(role, roles) * (each or 0) for role, each in zip(roles, costs, strict=True))
    total, budget = sum(calls.values()), search_budget(setup)
    # Whichever cap comes first stops the search, and so lowers both figures.
    kept = min(1, (budget.calls or math.inf) / max(1, total), (budget.usd or math.inf) / usd if usd else 1)
    source: Literal["typical", "journal"] = "journal" if any(role.key in known for role in roles) else "typical"
    return ExpectedCost(round(kept * total), usd and round(kept * usd, 10), source)


def _tool_loop_factor(setup: Experiment) -> float:
    """The budget's forecast takes two steps for any tool loop, but one with more tools tends to be longer."""
    agent = setup.settings.agent
    if agent.kind != "tools" or not agent.tools:
        return 1
    return min(agent.max_steps, MOST_TYPICAL_STEPS, 1 + USES_OF_A_TOOL * len(agent.tools)) / min(2, agent.max_steps)


def _typical_work(setup: Experiment, calls_per_scoring: float) -> _Work:
    settings, train, held_out = setup.settings, len(search_cases(setup)), len(setup.cases.holdout)
    search, budget = settings.search, search_budget(setup).calls or 0
    room = TYPICAL_SHARE_OF_BUDGET * max(0, budget / calls_per_scoring - train - 2 * held_out)
    if search.strategy == "random-examples":
        return _Work(train + room + 2 * held_out, 0)
    choices = math.prod(len(each) if isinstance(each, list) else WIDTH[SETTINGS] for each in search.params.values())
    others = choices * max(1, len(settings.searched_models)) - 1
    fields = {
        REWRITE: WIDTH[REWRITE] if settings.proposer_model else 0,
        EXAMPLES: WIDTH[EXAMPLES] if examples_tried(setup) else 0,
        SETTINGS: min(others, WIDTH[SETTINGS]),
    }
    turns = TYPICAL_TURNS | {SETTINGS: min(TYPICAL_TURNS[SETTINGS], math.ceil(others / WIDTH[SETTINGS]))}
    wanted = race_cost(len(setup.variants), train) + sum(
        turns[name] * race_cost(fields[name], train) for name in fields
    )
    searched = min(room, wanted)
    proposals = turns[REWRITE] * fields[REWRITE] * searched / wanted if searched else 0
    return _Work(train + searched + 2 * held_out * SHARE_WITH_A_FINALIST * bool(searched), proposals)


def _share(role: Role, roles: list[Role]) -> float:
    """Of its role's calls. Every candidate starts from the baseline's model, so that one gets half and its part."""
    alike = [each for each in roles if each.name == role.name]
    return 1 / len(alike) if role.name != "agent" else (1 / len(alike) + (role is alike[0])) / 2


def _usd_per_call(role: Role, lengths: Lengths) -> float | None:
    usage = Transcript(
        "",
        input_tokens=round(lengths.input),
        output_tokens=math.ceil(lengths.output),
        cached_input_tokens=round(lengths.cached_input),
        reasoning_tokens=int(lengths.thinks),
    )
    return tariff.of(usage) if (tariff := pricing_of(role.model)) else None


@dataclass(frozen=True)
class CostBounds:
    min_calls: int
    max_calls: int
    max_usd: float | None


def cost_of(setup: Experiment) -> CostBounds:
    settings, calls = setup.settings, search_budget(setup).calls or 0
    return CostBounds(
        least_calls(setup, strategy_for(settings.search)), calls, settings.budget.usd or _most_usd(setup, calls)
    )


def prices_of(setup: Experiment) -> list[ModelPrice]:
    tariffs = {role.alias: pricing_of(role.model) for role in roles_of(setup)}
    return [
        ModelPrice(model=alias, source=each.source, input=each.tiers[0].input, output=each.tiers[0].output)
        if each
        else ModelPrice(model=alias)
        for alias, each in tariffs.items()
    ]


def cost_warnings(setup: Experiment) -> Iterator[Notice]:
    tiered = {role.alias: pricing_of(role.model) for role in roles_of(setup) if role.params.get("service_tier")}
    for alias, tariff in tiered.items():
        if tariff and tariff.source == "table":
            yield Notice("warning.service_tier", alias=str(alias))


def _most_usd(setup: Experiment, calls: int) -> float | None:
    """Every call in the dearest role, with the longest prompt and case at a token for each byte, and a full reply."""
    settings, roles = setup.settings, roles_of(setup)
    if settings.agent != AgentSettings() or settings.simulated_user or not roles:
        return None
    text = setup.baseline.text
    prompt = max_prompt_chars(settings.search, setup.baseline) * len(text.encode()) // len(text)
    case = max(len(as_text(asdict(each)).encode()) for each in setup.cases.all)
    answer = max((_longest_reply(role) for role in roles if role.name == "agent"), default=0)
    worst = 0.0
    for role in roles:
        if not (tariff := pricing_of(role.model)):
            return None
        # A judge reads up to two answers.
        read = prompt + case + 2 * answer * (role.name in ("judge", "embedder"))
        if role.name == "proposer":
            # It reads the train cases, each with an answer, and a few earlier prompts.
            everything = 4 * prompt + len(setup.cases.train) * (case + answer)
            read = min(everything, BYTES_PER_TOKEN * proposer_tokens(settings) + prompt)
        worst = max(worst, tariff.most(read, _longest_reply(role)))
    return calls * worst


def _longest_reply(role: Role) -> int:
    return max_output_tokens(role.model, role.params, MAX_TOKENS)
