"""How many tokens a call takes: as the journal has seen, or else as is typical."""

import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from promptvet.analysis.blame import PromptParts
from promptvet.journal.store import has_journal, open_journal
from promptvet.models.backend import max_tokens
from promptvet.models.price_table import row_for
from promptvet.models.routing import output_limit
from promptvet.preflight.roles import Role
from promptvet.runtime.forecast import typical_turns
from promptvet.runtime.setup import Setup
from promptvet.search.proposers.examples import MOST_OF_TRAIN
from promptvet_metrics.custom import locate
from promptvet_metrics.records import Transcript
from promptvet_metrics.values import as_text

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


def journal_lengths(setup: Setup) -> dict[tuple[str, str], Lengths]:
    """By role and alias, from this experiment's latest runs with the same models."""
    if not has_journal():
        return {}
    models, added = setup.fingerprint()["models"], _added_by_search(setup)
    seen: defaultdict[tuple[str, str], list[tuple[Transcript, float]]] = defaultdict(list)
    with open_journal() as journal:
        for run_id in journal.run_ids(experiment=str(setup.source.path.resolve()))[:RECENT_RUNS]:
            run, full = journal.run(run_id, most_cases=0), {key for key in seen if len(seen[key]) >= ENOUGH_REPLIES}
            for each in journal.receipts(run_id) if run.fingerprint.get("models") == models else ():
                key, reply = (each.role, each.model or ""), each.reply
                if key not in full and not each.error and None not in (reply.input_tokens, reply.output_tokens):
                    seen[key].append((reply, added if run.kind == "eval" and each.role == "agent" else 0))
    return {
        key: Lengths(
            fmean((reply.input_tokens or 0) + extra for reply, extra in replies),
            fmean(reply.output_tokens or 0 for reply, _ in replies),
            fmean(reply.cached_input_tokens or 0 for reply, _ in replies),
            any(reply.reasoning_tokens for reply, _ in replies),
        )
        for key, replies in seen.items()
    }


def typical_lengths(setup: Setup, role: Role) -> Lengths:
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


def _uses_dspy(setup: Setup) -> bool:
    """DSPy wraps each prompt in a form of its own, which can be most of the request."""
    if not (target := setup.settings.agent.python):
        return False
    path, _ = locate(target, setup.source.folder)
    return bool(re.search(rb"^(import|from) dspy\b", path.read_bytes(), re.MULTILINE))


def _tokens(text: str) -> float:
    """About four ASCII characters make a token, and a Chinese character most of one."""
    ascii_chars = len(text.encode("ascii", "ignore"))
    return ascii_chars / 4 + 0.8 * (len(text) - ascii_chars)


def _case_tokens(setup: Setup) -> float:
    cases, shown = setup.cases.train[:SAMPLED_CASES], setup.cases.identity.shown
    return MESSAGE_FRAME + fmean(_tokens(case.text + " ".join(map(as_text, shown(case).values()))) for case in cases)


def _answer_tokens(setup: Setup) -> float:
    """A reply that must equal its expected answer is about as long, and any other is a few sentences."""
    expected = [
        _tokens(as_text(each.expected)) for each in setup.cases.train[:SAMPLED_CASES] if each.expected is not None
    ]
    metrics = [each for each in setup.settings.metrics.values() if isinstance(each, dict)]
    is_exact = any(each.get("type") in _EXACT_METRICS and "of" not in each for each in metrics)
    if expected and is_exact and not setup.settings.agent.judge:
        return fmean(expected)
    return max(FREE_ANSWER, fmean(expected or [0]))


def examples_tried(setup: Setup) -> float:
    """How many examples a candidate may have. It is 0 if no part of the prompt can take any."""
    settings, names = setup.settings, list(setup.baseline.prompts)
    unfrozen = [each for each in names if each not in settings.search.frozen]
    parts = PromptParts(names, unfrozen, [tool.name for tool in settings.agent.tools], setup.scoring.names)
    if settings.agent.judge or settings.simulated_user or not parts.answering():
        return 0
    return min(settings.search.examples, MOST_OF_TRAIN * len(setup.cases.train))


def _added_by_search(setup: Setup) -> float:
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
