"""Estimates what `promptvet optimize` will cost, for `promptvet validate` to print. It calls no model.

`max_search_usd` gives an upper bound. `expected_cost` gives the likely cost, as a sum over the roles in which models
are called (the agent, the judges, the proposer that rewrites prompts, and so on):

    the calls of a typical search in that role * the price of a call of typical length

The two private sections below estimate those two factors. Lengths come from the experiment's latest runs in the
journal, or else from its prompt and cases. A scoring is one candidate run and scored on one case. The confirmation is
the final test of the search's best candidate, which takes two scorings for each held-out case.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

from promptvet.config.prompts import text_of
from promptvet.config.settings import AgentSettings, Model, Settings
from promptvet.evaluation.agents.python import agent_file
from promptvet.models.backend import max_tokens
from promptvet.models.prices import pricing_of, row_for
from promptvet.models.reply_limits import MAX_TOKENS, max_output_tokens
from promptvet.models.routing import output_limit
from promptvet.notices import Notice
from promptvet.results import ModelPrice
from promptvet.runs.budget import (
    calls_per_case,
    has_tool_loop,
    held_out_scorings,
    opening_cases,
    proposer_tokens,
    search_budget,
    search_cases,
    typical_turns,
)
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import has_journal, open_journal
from promptvet.search.origins import origins_of
from promptvet.search.proposers.examples import MAX_SHARE_OF_TRAIN
from promptvet.search.race import race_cost
from promptvet.search.sampling import BLIND_SHARE
from promptvet.search.strategies.native import EXAMPLES, NARROW_WIDTH, REWRITE, SETTINGS, WIDTH
from promptvet.search.task import BYTES_PER_TOKEN, PromptParts, max_prompt_chars, search_settings
from promptvet_metrics import Transcript
from promptvet_metrics.records import as_text

# How much of the journal, and of the cases, is read for lengths.
RECENT_RUNS = 10
ENOUGH_REPLIES = 200
SAMPLED_CASES = 200

# The typical lengths of the parts of a call. A frame is a chat message's overhead, and a template is the fixed text
# of a role's prompt. "User" is the simulated user.
MESSAGE_FRAME_TOKENS = 5
FREE_ANSWER_TOKENS = 60
INTERMEDIATE_REPLY_TOKENS = 15
TOOL_EXCHANGE_TOKENS = 50
THINKING_TOKENS = 400
DSPY_TEMPLATE_TOKENS = 180
JUDGE_TEMPLATE_TOKENS = 300
JUDGE_REPLY_TOKENS = 80
USER_TEMPLATE_TOKENS = 280
USER_MESSAGE_TOKENS = 20
PROPOSER_TEMPLATE_TOKENS = 600
PROPOSER_THINKING_TOKENS = 1200
PROPOSER_FINDINGS_TOKENS = 80
ADDED_RULES_TOKENS = 60

# The turns that each proposer of the native search typically gets. After the first rewrites come one more turn on the
# blind cases, and a last rewrite from every case. Many example sets often find a gain, which earns them a second turn.
LATER_REWRITES = 2
EXAMPLES_TURNS = 1.5
SETTINGS_TURNS = 2
# After the first rewrites a strong agent has little left to gain, so most races end early, at this share of their cost.
SHARE_OF_LATER_RACES = 0.6
# The share of the agent's calls whose prompt has few-shot examples, in a search that tries few sets of them, or many.
SHARE_WITH_FEW_EXAMPLE_SETS = 0.15
SHARE_WITH_MANY_EXAMPLE_SETS = 0.5
# A search that finds nothing has no finalist to confirm.
SHARE_WITH_A_FINALIST = 0.7
# A small budget is not always used up either: the search may be solved, or stop when no further race fits.
TYPICAL_SHARE_OF_BUDGET = 0.6
# A tool loop typically takes one call, plus this many for each declared tool, up to a maximum.
CALLS_PER_DECLARED_TOOL = 0.55
MAX_TYPICAL_TOOL_STEPS = 4

# With one of these metrics, an answer is about as long as the expected answer.
EXACT_METRICS = ("equals", "one-of")
# These providers' reasoning models think only when a parameter asks them to.
PROVIDERS_THAT_THINK_ON_REQUEST = ("anthropic", "dashscope", "mistral")

RoleName = Literal["agent", "proposer", "judge", "user", "embedder", "generator"]


@dataclass(frozen=True)
class ModelRole:
    """One model in one role, with the parameters that it is sent there."""

    name: RoleName
    alias: str
    model: Model
    params: dict[str, Any]

    @classmethod
    def with_own_params(cls, name: RoleName, alias: str, settings: Settings) -> Self:
        """Returns a role in which the model is sent the parameters that it has under `models`."""
        model = settings.endpoint(alias)
        return cls(name, alias, model, model.params)


@dataclass(frozen=True)
class ExpectedCost:
    """The likely cost of a search. `usd` is None unless every model has a price."""

    calls: int
    usd: float | None
    lengths_from: Literal["typical", "journal"]


def search_roles(experiment: Experiment) -> list[ModelRole]:
    """Returns every model that a search calls, once for each of its roles. The baseline's model comes first."""
    settings = experiment.settings
    roles = []
    if not settings.agent.recorded:
        for alias in settings.searched_models:
            model = settings.endpoint(alias)
            params = model.params | settings.params if settings.agent.judge else dict(settings.params)
            roles.append(ModelRole("agent", alias, model, params))
        if settings.prompt and settings.proposer_model:
            roles.append(ModelRole.with_own_params("proposer", settings.proposer_model, settings))
    if settings.user_model:
        roles.append(ModelRole.with_own_params("user", settings.user_model, settings))
    if embedder := experiment.scoring.embedder:
        roles.append(ModelRole("embedder", embedder, settings.endpoint(embedder), {}))
    for alias in experiment.scoring.judge_models:
        roles.append(ModelRole.with_own_params("judge", alias, settings))
    return roles


def model_prices(experiment: Experiment) -> list[ModelPrice]:
    """Returns the price of each model that a search calls, as far as it is known."""
    models = {role.alias: role.model for role in search_roles(experiment)}
    prices = []
    for alias, model in models.items():
        if pricing := pricing_of(model):
            price = pricing.tiers[0]
            prices.append(ModelPrice(model=alias, source=pricing.source, input=price.input, output=price.output))
        else:
            prices.append(ModelPrice(model=alias))
    return prices


def price_warnings(experiment: Experiment) -> Iterator[Notice]:
    """Yields a warning for each model that is sent a `service_tier`, and priced as if it were not."""
    tiered = {role.alias: role.model for role in search_roles(experiment) if role.params.get("service_tier")}
    for alias, model in tiered.items():
        pricing = pricing_of(model)
        if pricing and pricing.source == "table":
            yield Notice("warning.service_tier", alias=alias)


def max_search_usd(experiment: Experiment) -> float | None:
    """Returns the most that a search can cost, or None if no bound is known.

    A cap in USD is that bound. Otherwise every call is assumed to be in the most expensive role, with the longest
    prompt and case at one token per byte, and a reply of maximum length. Only a plain prompt with priced models has
    such a bound.
    """
    settings = experiment.settings
    if settings.budget.usd:
        return settings.budget.usd
    roles = search_roles(experiment)
    if settings.agent != AgentSettings() or settings.simulated_user or not roles:
        return None

    text = experiment.baseline.text
    # All lengths here are in bytes. The limit on characters is converted at the baseline's bytes per character.
    prompt = max_prompt_chars(settings.search, experiment.baseline) * len(text.encode()) // len(text)
    longest_case = max(len(as_text(asdict(case)).encode()) for case in experiment.cases.all)
    answer = max((_longest_reply(role) for role in roles if role.name == "agent"), default=0)
    max_call_usd = 0.0
    for role in roles:
        pricing = pricing_of(role.model)
        if not pricing:
            return None
        request = prompt + longest_case
        if role.name in ("judge", "embedder"):
            # A judge or an embedder reads up to two answers.
            request += 2 * answer
        elif role.name == "proposer":
            # The proposer reads the train cases, each with an answer, and a few earlier prompts.
            everything = 4 * prompt + len(experiment.cases.train) * (longest_case + answer)
            request = min(everything, BYTES_PER_TOKEN * proposer_tokens(settings) + prompt)
        max_call_usd = max(max_call_usd, pricing.most(request, _longest_reply(role)))
    return (search_budget(experiment).calls or 0) * max_call_usd


def expected_cost(experiment: Experiment) -> ExpectedCost:
    """Returns what a search is likely to cost, within its budget."""
    roles = search_roles(experiment)
    calls_by_role = _expected_calls(experiment)
    calls = sum(calls_by_role.values())
    observed = _observed_lengths(experiment)

    costs = []
    for role in roles:
        lengths = observed.get((role.name, role.alias)) or _typical_lengths(experiment, role)
        per_call = _usd_per_call(role, lengths)
        if per_call is not None:
            costs.append(calls_by_role[role.name] * _share_of_calls(role, roles) * per_call)
    usd = sum(costs) if roles and len(costs) == len(roles) else None

    # Whichever cap comes first stops the search, and so lowers both figures.
    budget = search_budget(experiment) if experiment.cases.train else experiment.settings.budget
    affordable = min(1, (budget.calls or math.inf) / max(1, calls))
    if usd:
        affordable = min(affordable, (budget.usd or math.inf) / usd)
        usd = round(affordable * usd, 10)
    has_observed = any((role.name, role.alias) in observed for role in roles)
    return ExpectedCost(round(affordable * calls), usd, "journal" if has_observed else "typical")


# How many calls a search makes


class _SearchSize(NamedTuple):
    """How often a search scores a candidate on a case, and how often it asks the proposer."""

    scorings: float
    proposals: float


def _expected_calls(experiment: Experiment) -> dict[str, float]:
    """Returns the calls of a typical search, by role."""
    settings = experiment.settings
    per_case = calls_per_case(settings, experiment.scoring, experiment.cases.typical)
    agent_calls = per_case.usual_agent - per_case.user
    if has_tool_loop(settings):
        # The budget's forecast takes two steps for any tool loop, but one with more tools tends to be longer.
        agent = settings.agent
        steps = min(agent.max_steps, MAX_TYPICAL_TOOL_STEPS, 1 + CALLS_PER_DECLARED_TOOL * len(agent.tools))
        agent_calls *= steps / min(2, agent.max_steps)
    scorings, proposals = _typical_search(experiment, agent_calls + per_case.user + per_case.usual_judges)
    return {
        "agent": 0 if settings.agent.recorded else scorings * agent_calls,
        "judge": scorings * (per_case.usual_judges - per_case.embedder),
        "embedder": scorings * per_case.embedder,
        "user": scorings * per_case.user,
        "proposer": proposals,
    }


def _typical_search(experiment: Experiment, calls_per_scoring: float) -> _SearchSize:
    """Returns the size of a typical search, including the baseline's scoring and the confirmation."""
    train = len(opening_cases(experiment))
    confirmation = held_out_scorings(experiment.settings, 2 * len(experiment.cases.holdout))
    if not train:
        return _SearchSize(confirmation, 0)
    if experiment.settings.search.strategy == "one-rewrite":
        return _SearchSize(2 * train + confirmation, len(_parts(experiment).main))
    affordable = (search_budget(experiment).calls or 0) / calls_per_scoring
    room = TYPICAL_SHARE_OF_BUDGET * max(0, affordable - train - confirmation)
    if experiment.settings.search.strategy == "random-examples":
        return _SearchSize(train + room + confirmation, 0)

    wanted = _native_races(experiment, train)
    raced = min(room, wanted.scorings)
    if not raced:
        return _SearchSize(train, 0)
    proposals = wanted.proposals * raced / wanted.scorings
    return _SearchSize(train + raced + confirmation * SHARE_WITH_A_FINALIST, proposals)


def _native_races(experiment: Experiment, train: int) -> _SearchSize:
    """Returns the size of the native search's races on `train` cases, if the budget does not cut them short.

    A race scores a batch of candidates by successive halving. The user's own prompt variants race once. Then each turn
    of a proposer races as many candidates as that proposer's `WIDTH`, or its `NARROW_WIDTH` once the agent has proved
    strong, as it is assumed to.
    """
    settings = experiment.settings
    first_rewrites, later_rewrites = (WIDTH[REWRITE], LATER_REWRITES) if settings.proposer_model else (0, 0)
    if not _max_examples(experiment):
        on_examples = 0.0
    elif _tries_many_example_sets(settings):
        on_examples = EXAMPLES_TURNS * race_cost(WIDTH[EXAMPLES], train)
    else:
        on_examples = SHARE_OF_LATER_RACES * race_cost(NARROW_WIDTH[EXAMPLES], train)

    choices = [
        len(values) if isinstance(values, list) else WIDTH[SETTINGS] for values in settings.search.params.values()
    ]
    other_settings = math.prod(choices) * max(1, len(settings.searched_models)) - 1
    settings_turns = min(SETTINGS_TURNS, math.ceil(other_settings / WIDTH[SETTINGS]))

    scorings = (
        race_cost(len(experiment.variants), train)
        + race_cost(first_rewrites, train)
        + later_rewrites * SHARE_OF_LATER_RACES * race_cost(NARROW_WIDTH[REWRITE], train)
        + on_examples
        + settings_turns * race_cost(min(other_settings, WIDTH[SETTINGS]), train)
    )
    return _SearchSize(scorings, first_rewrites + later_rewrites)


def _tries_many_example_sets(settings: Settings) -> bool:
    """Returns whether the search tries many. The native one tries few once its rewrites show the agent to be strong."""
    return not settings.proposer_model or settings.search.goal == "cost" or settings.search.strategy != "native"


def _max_examples(experiment: Experiment) -> float:
    """Returns how many examples a candidate may have, which is 0 if the search adds none to this prompt."""
    settings = experiment.settings
    if settings.search.strategy == "one-rewrite" or settings.agent.tools or not _parts(experiment).answering():
        return 0
    return min(search_settings(settings).examples, MAX_SHARE_OF_TRAIN * len(experiment.cases.train))


def _parts(experiment: Experiment) -> PromptParts:
    settings, baseline = experiment.settings, experiment.baseline
    origins = origins_of(experiment.source.parts, baseline.prompts, settings.syntax, settings.agent.is_own)
    tools = [tool.name for tool in settings.agent.tools]
    metrics = experiment.scoring.metric_by_name
    return PromptParts.of(baseline, settings.search, tools, metrics, origins, proposer_tokens(settings))


def _share_of_calls(role: ModelRole, roles: Sequence[ModelRole]) -> float:
    """Returns a model's share of the calls in its role."""
    peers = [other for other in roles if other.name == role.name]
    even_share = 1 / len(peers)
    if role.name != "agent":
        return even_share
    # Every candidate starts from the baseline's model, so that one gets half, and the other half is shared evenly.
    return (even_share + 1) / 2 if role is peers[0] else even_share / 2


# How long a call is


@dataclass(frozen=True)
class _CallLengths:
    """The mean tokens of a call, and whether some of its output is thinking."""

    input: float
    output: float
    cached_input: float = 0
    thinks: bool = False


def _usd_per_call(role: ModelRole, lengths: _CallLengths) -> float | None:
    pricing = pricing_of(role.model)
    if not pricing:
        return None
    usage = Transcript(
        "",
        input_tokens=round(lengths.input),
        output_tokens=math.ceil(lengths.output),
        cached_input_tokens=round(lengths.cached_input),
        # Any number above 0 selects the price for thinking output.
        reasoning_tokens=1 if lengths.thinks else 0,
    )
    return pricing.of(usage)


def _observed_lengths(experiment: Experiment) -> dict[tuple[str, str], _CallLengths]:
    """Returns the mean call lengths by (role, model alias), from this experiment's latest runs with the same models."""
    if not has_journal():
        return {}
    models = experiment.fingerprint()["models"]
    added_by_search = _tokens_added_by_search(experiment)
    sums_by_role: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    with open_journal() as journal:
        for run in islice(journal.headers(experiment=str(experiment.source.path.resolve())), RECENT_RUNS):
            if run.fingerprint["models"] != models:
                continue
            for totals in journal.token_totals(run.id):
                sums = sums_by_role[totals.role, totals.model or ""]
                if sums["replies"] >= ENOUGH_REPLIES:
                    continue
                # An `eval` sent the baseline's prompt, and a search sends longer ones.
                extra = added_by_search if run.kind == "eval" and totals.role == "agent" else 0
                sums["replies"] += totals.replies
                sums["input"] += totals.input + extra * totals.replies
                sums["output"] += totals.output
                sums["cached_input"] += totals.cached_input
                sums["reasoning"] += totals.reasoning
    return {
        role: _CallLengths(
            input=sums["input"] / sums["replies"],
            output=sums["output"] / sums["replies"],
            cached_input=sums["cached_input"] / sums["replies"],
            thinks=sums["reasoning"] > 0,
        )
        for role, sums in sums_by_role.items()
    }


def _typical_lengths(experiment: Experiment, role: ModelRole) -> _CallLengths:
    """Estimates a call's lengths from the prompt and the cases, allowing for thinking and for the output limit."""
    if role.name == "embedder":
        return _CallLengths(input=2 * _answer_tokens(experiment), output=0)
    steps = 1
    if role.name == "agent" and experiment.settings.agent.is_own:
        # The user's own agent is a black box, so it is assumed to make one model call for each part of its prompt.
        # Descriptions and a skill's files only go along with those calls.
        origins = _parts(experiment).origins
        kinds = [origins[name].kind if name in origins else "key" for name in experiment.baseline.prompts]
        steps = max(1, sum(kind in ("signature", "constant", "key") for kind in kinds))
    request, last_reply = _request_and_reply_tokens(experiment, role, steps)
    if role.name == "agent":
        request += _tokens_added_by_search(experiment)

    replies = [last_reply] + [INTERMEDIATE_REPLY_TOKENS] * (steps - 1)
    thinks = _thinks(role)
    if thinks:
        thinking = PROPOSER_THINKING_TOKENS if role.name == "proposer" else THINKING_TOKENS
        replies = [reply + thinking for reply in replies]
    limit = max_tokens(role.params) if steps > 1 else output_limit(role.model, role.params)
    if limit:
        replies = [min(reply, limit) for reply in replies]
    return _CallLengths(input=request, output=sum(replies), thinks=thinks)


def _request_and_reply_tokens(experiment: Experiment, role: ModelRole, steps: int) -> tuple[float, float]:
    """Returns a role's typical input tokens, summed over its `steps` model calls, and the tokens of its last reply."""
    settings = experiment.settings
    # An agent reads a skill's supporting files only now and then, and the proposer gets excerpts of them.
    supporting = _parts(experiment).texts
    texts = [text_of(content) for name, content in experiment.baseline.prompts.items() if name not in supporting]
    prompt = _tokens("\n".join(texts)) + MESSAGE_FRAME_TOKENS
    case = _case_tokens(experiment)
    answer = _answer_tokens(experiment)
    if settings.simulated_user:
        # The agent and the user read half of the conversation on average, and the others all of it.
        conversation = (typical_turns(settings) - 1) * (answer + USER_MESSAGE_TOKENS + 2 * MESSAGE_FRAME_TOKENS)
        case += conversation if role.name in ("proposer", "judge") else conversation / 2

    if role.name == "user":
        return USER_TEMPLATE_TOKENS + case + answer, USER_MESSAGE_TOKENS
    if role.name == "proposer":
        excerpts = min(sum(map(_tokens, supporting.values())), proposer_tokens(settings) / 4)
        request = PROPOSER_TEMPLATE_TOKENS + prompt + excerpts + _tokens_of_read_cases(experiment, case, answer)
        return request, PROPOSER_FINDINGS_TOKENS + ADDED_RULES_TOKENS + prompt
    if role.name == "judge":
        return JUDGE_TEMPLATE_TOKENS + case + answer, JUDGE_REPLY_TOKENS
    if settings.agent.judge:
        return JUDGE_TEMPLATE_TOKENS + case + answer + prompt, JUDGE_REPLY_TOKENS

    if _uses_dspy(experiment):
        # DSPy wraps each prompt in a template of its own, which can be most of the request.
        case += DSPY_TEMPLATE_TOKENS
    tools = sum(_tokens(as_text(tool.declared())) + TOOL_EXCHANGE_TOKENS / 2 for tool in settings.agent.tools)
    # About half of a tool loop's replies are calls, which are short.
    reply = (answer + INTERMEDIATE_REPLY_TOKENS) / 2 if tools else answer
    return prompt + steps * case + tools, reply


def _tokens_of_read_cases(experiment: Experiment, case: float, answer: float) -> float:
    """Returns the length of the cases in a request to the proposer. Only the scored ones have the agent's answer."""
    cases = search_cases(experiment)
    expected = sum(_tokens(as_text(read.expected)) for read in cases if read.expected is not None)
    tokens = len(cases) * (case + 2 * MESSAGE_FRAME_TOKENS) + expected
    strategy = experiment.settings.search.strategy
    if strategy != "one-rewrite":
        tokens += len(opening_cases(experiment)) * (answer + 4 * MESSAGE_FRAME_TOKENS)
    return min(tokens * (1 - BLIND_SHARE if strategy == "native" else 1), proposer_tokens(experiment.settings))


def _tokens_added_by_search(experiment: Experiment) -> float:
    """Returns how many tokens a typical candidate adds to the baseline's prompt, in rules and in examples."""
    rules = ADDED_RULES_TOKENS if experiment.settings.proposer_model else 0
    example = _case_tokens(experiment) + MESSAGE_FRAME_TOKENS + _answer_tokens(experiment)
    share = (
        SHARE_WITH_MANY_EXAMPLE_SETS if _tries_many_example_sets(experiment.settings) else SHARE_WITH_FEW_EXAMPLE_SETS
    )
    return rules / 2 + share * _max_examples(experiment) * example


def _case_tokens(experiment: Experiment) -> float:
    """Returns the mean length of a case's input, with the fields that the prompt shows."""
    shown = experiment.cases.identity.shown
    sample = experiment.cases.typical[:SAMPLED_CASES]
    texts = [case.text + " ".join(map(as_text, shown(case).values())) for case in sample]
    return MESSAGE_FRAME_TOKENS + fmean(map(_tokens, texts))


def _answer_tokens(experiment: Experiment) -> float:
    """Returns a typical answer's tokens: the expected answer's for an exact match, or else a few sentences."""
    settings = experiment.settings
    sample = experiment.cases.train[:SAMPLED_CASES]
    expected = [_tokens(as_text(case.expected)) for case in sample if case.expected is not None]
    metrics = [metric for metric in settings.metrics.values() if isinstance(metric, dict)]
    is_exact = any(metric.get("type") in EXACT_METRICS and "of" not in metric for metric in metrics)
    if expected and is_exact and not settings.agent.judge:
        return fmean(expected)
    return max(FREE_ANSWER_TOKENS, fmean(expected or [0]))


def _tokens(text: str) -> float:
    """Estimates a text's tokens, at four ASCII characters per token, and 0.8 tokens for any other character."""
    ascii_chars = len(text.encode("ascii", "ignore"))
    return ascii_chars / 4 + 0.8 * (len(text) - ascii_chars)


def _longest_reply(role: ModelRole) -> int:
    return max_output_tokens(role.model, role.params, MAX_TOKENS)


def _uses_dspy(experiment: Experiment) -> bool:
    target = experiment.settings.agent.python
    if not target or experiment.source.objects.agent:
        return False
    path = agent_file(experiment.settings.agent, experiment.source.folder)
    return bool(re.search(rb"^(import|from) dspy\b", path.read_bytes(), re.MULTILINE))


def _thinks(role: ModelRole) -> bool:
    """Returns whether the model thinks before it answers, because its parameters ask it to or by default."""
    params = role.params
    for asked in (params.get("reasoning_effort"), params.get("enable_thinking"), params.get("thinking")):
        if asked is not None:
            return asked not in (False, "none", "minimal", {"type": "disabled"})
    row = row_for(role.model)
    by_default = row.get("supports_reasoning") and row.get("litellm_provider") not in PROVIDERS_THAT_THINK_ON_REQUEST
    return bool(params.get("reasoning") or row.get("thinking_on_by_default", by_default))
