"""Estimates how many tokens a typical call has in each role.

Lengths come from the experiment's latest runs in the journal, or else from its prompt and cases.
"""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from promptvet.config.prompts import render, text_of
from promptvet.errors import CaseError
from promptvet.evaluation.agents.python import agent_file
from promptvet.models.backend import max_tokens
from promptvet.models.prompt_cache import caches_if_asked, shared_texts
from promptvet.models.token_bounds import output_limit
from promptvet.runs.budget import proposer_tokens, typical_turns
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import has_journal, open_journal
from promptvet.runs.preflight.roles import ModelRole
from promptvet.runs.preflight.search_size import TypicalSearch
from promptvet_metrics import Transcript
from promptvet_metrics.records import as_text

# How much of the journal, and of the cases, is read for lengths.
RECENT_RUNS = 10
ENOUGH_REPLIES = 200
SAMPLED_CASES = 200

# The typical lengths of the parts of a call. A frame is a chat message's overhead, and a template is the fixed text
# of a role's prompt. "User" is the simulated user.
MESSAGE_FRAME_TOKENS = 5
ATTACHMENT_TOKENS = 1500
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

# With one of these metrics, an answer is about as long as the expected answer.
EXACT_METRICS = ("equals", "one-of")
# The models that think unless a parameter tells them not to.
THINKS_BY_DEFAULT = re.compile(
    r"/o\d|gpt-([5-9]|oss)|claude-[a-z]+-[5-9]|gemini-(2\.5|[3-9])|deepseek-(r|v4|flash)|grok-(?!.*non-reasoning)"
    r"|glm-(4\.[6-9]|[5-9])|kimi-k(2\.|[3-9])|qwen(3\.|[4-9])|qwq|doubao-seed|minimax-m|thinking"
)

# The tokens that the shared start of Claude's requests must have to be cached.
MIN_CACHED_TOKENS = {r"haiku-4|opus-4-[56]": 4096, r"opus-4-7": 2048, r"-4\b|-3-|sonnet-5($|@|-\d{8})": 1024, "": 512}
# Each candidate's first call writes its prompt to the cache, and the others read it. Simulated searches write 1 to 2%.
SHARE_OF_CACHE_WRITES = 0.02


@dataclass(frozen=True)
class CallLengths:
    """The mean tokens of a call, and whether some of its output is thinking."""

    input: float
    output: float
    cached_input: float = 0
    cache_write: float = 0
    thinks: bool = False


def usd_per_call(search: TypicalSearch, role: ModelRole, observed: CallLengths | None) -> float | None:
    """Returns the price of a call of the `observed` length, or else of a typical one. None if the model has none."""
    if not role.pricing:
        return None
    lengths = _with_prompt_cache(search, role, observed or _typical_lengths(search, role))
    usage = Transcript(
        "",
        input_tokens=round(lengths.input),
        output_tokens=math.ceil(lengths.output),
        cached_input_tokens=round(lengths.cached_input),
        cache_write_tokens=round(lengths.cache_write),
        # Any number above 0 selects the price for thinking output.
        reasoning_tokens=1 if lengths.thinks else 0,
    )
    return role.pricing.of(usage)


def _with_prompt_cache(search: TypicalSearch, role: ModelRole, lengths: CallLengths) -> CallLengths:
    """Adds the reads and writes of Claude's prompt cache, which holds what the built-in agent's calls share."""
    experiment = search.experiment
    settings, name = experiment.settings, role.model.name
    if role.name != "agent" or settings.agent.kind != "tools" or not caches_if_asked(role.model):
        return lengths
    tools = {tool.name: as_text(tool.declared()) for tool in settings.agent.tools}
    (prompt,) = [content for part, content in experiment.baseline.prompts.items() if part not in tools]
    template = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    prefixes = []
    for case in experiment.cases.typical[:SAMPLED_CASES]:
        with suppress(CaseError):
            shared = shared_texts(render(prompt, case, settings.syntax), template)
            prefixes.append("".join([*tools.values(), *shared]))
    prefix = fmean(map(_tokens, prefixes or [""]))
    if prefix < next(tokens for models, tokens in MIN_CACHED_TOKENS.items() if re.search(models, name)):
        return lengths
    # The same share of the call is cached, whether its length was observed or not.
    prefix *= lengths.input / _typical_lengths(search, role).input
    written = SHARE_OF_CACHE_WRITES * prefix
    return replace(lengths, cached_input=prefix - written, cache_write=written)


def observed_lengths(search: TypicalSearch) -> dict[tuple[str, str], CallLengths]:
    """Returns the mean call lengths by (role, model alias), from this experiment's latest runs with the same models."""
    if not has_journal():
        return {}
    experiment = search.experiment
    models = experiment.fingerprint()["models"]
    added_by_search = _tokens_added_by_search(search)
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
        role: CallLengths(
            input=sums["input"] / sums["replies"],
            output=sums["output"] / sums["replies"],
            cached_input=sums["cached_input"] / sums["replies"],
            thinks=sums["reasoning"] > 0,
        )
        for role, sums in sums_by_role.items()
    }


def _typical_lengths(search: TypicalSearch, role: ModelRole) -> CallLengths:
    """Estimates a call's lengths from the prompt and the cases, allowing for thinking and for the output limit."""
    experiment = search.experiment
    if role.name == "embedder":
        return CallLengths(input=2 * _answer_tokens(experiment), output=0)
    steps = 1
    if role.name == "agent" and experiment.settings.agent.is_own:
        # The user's own agent is a black box, so it is assumed to make one model call for each part of its prompt.
        # Descriptions and a skill's files only go along with those calls.
        origins = search.parts.origins
        kinds = [origins[name].kind if name in origins else "key" for name in experiment.baseline.prompts]
        steps = max(1, sum(kind in ("signature", "constant", "key") for kind in kinds))
    request, last_reply = _request_and_reply_tokens(search, role, steps)
    if role.name == "agent":
        request += _tokens_added_by_search(search)

    replies = [last_reply] + [INTERMEDIATE_REPLY_TOKENS] * (steps - 1)
    thinks = _thinks(role)
    if thinks:
        thinking = PROPOSER_THINKING_TOKENS if role.name == "proposer" else THINKING_TOKENS
        replies = [reply + thinking for reply in replies]
    limit = max_tokens(role.params) if steps > 1 else output_limit(role.model, role.params)
    if limit:
        replies = [min(reply, limit) for reply in replies]
    return CallLengths(input=request, output=sum(replies), thinks=thinks)


def _request_and_reply_tokens(search: TypicalSearch, role: ModelRole, steps: int) -> tuple[float, float]:
    """Returns a role's typical input tokens, summed over its `steps` model calls, and the tokens of its last reply."""
    experiment = search.experiment
    settings = experiment.settings
    # An agent reads a skill's supporting files only now and then, and the proposer gets excerpts of them.
    supporting = search.parts.texts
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
        request = PROPOSER_TEMPLATE_TOKENS + prompt + excerpts + _tokens_of_read_cases(search, case, answer)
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


def _tokens_of_read_cases(search: TypicalSearch, case: float, answer: float) -> float:
    """Returns the length of the cases in a request to the proposer. Only the scored ones have the agent's answer."""
    expected = sum(_tokens(as_text(read.expected)) for read in search.cases if read.expected is not None)
    tokens = len(search.cases) * (case + 2 * MESSAGE_FRAME_TOKENS) + expected
    if search.forecast.reads_answers:
        tokens += search.outline.cases * (answer + 4 * MESSAGE_FRAME_TOKENS)
    return min(tokens * search.forecast.read_share, proposer_tokens(search.experiment.settings))


def _tokens_added_by_search(search: TypicalSearch) -> float:
    """Returns how many tokens a typical candidate adds to the baseline's prompt, in rules and in examples."""
    experiment = search.experiment
    rules = ADDED_RULES_TOKENS if experiment.settings.proposer_model else 0
    example = _case_tokens(experiment) + MESSAGE_FRAME_TOKENS + _answer_tokens(experiment)
    return rules / 2 + search.forecast.example_share * search.outline.examples * example


def _case_tokens(experiment: Experiment) -> float:
    """Returns the mean length of a case's input, with the fields that the prompt shows."""
    shown = experiment.cases.identity.shown
    sample = experiment.cases.typical[:SAMPLED_CASES]
    texts = [case.text + " ".join(map(as_text, shown(case).values())) for case in sample]
    files = fmean(len(case.attachments) for case in sample)
    return MESSAGE_FRAME_TOKENS + fmean(map(_tokens, texts)) + files * ATTACHMENT_TOKENS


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
    return bool(params.get("reasoning") or THINKS_BY_DEFAULT.search(role.model.name.lower()))
