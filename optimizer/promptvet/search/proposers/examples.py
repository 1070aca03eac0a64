"""The proposer of few-shot examples. It adds random, label-balanced sets of train cases to a prompt.

`example_pool` decides which cases make safe examples, `draw_examples` picks a set, and `propose` returns one new
candidate for each set. Sets differ so much in score that trying many pays better than improving one: swapping failed
cases into a set seldom gave a new best.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from promptvet.config.approval import awaits_approval
from promptvet.config.prompts import fields, slots
from promptvet.config.settings import SearchSettings
from promptvet.models.credentials import exposed_credentials
from promptvet.models.secrets import Secrets
from promptvet.records import Attempt
from promptvet.search.control_tokens import new_control_tokens
from promptvet.search.proposers import ProposalContext
from promptvet.search.recipe import Example, Proposal, Trial, examples_change
from promptvet.search.task import PromptParts, Task
from promptvet_metrics import Case
from promptvet_metrics.records import as_text, is_empty, labels_of
from promptvet_metrics.tool_calls import calls_in

# The largest share of train that one prompt may show. The rest must be enough to tell whether the examples help.
MAX_SHARE_OF_TRAIN = 1 / 3
# Matches the name of a placeholder, or of a key in the agent's `data`, that probably holds retrieved passages.
_RETRIEVED = re.compile(r"context|passage|doc|source|knowledge|retriev|chunk|资料|上下文|文档|知识", re.IGNORECASE)


def propose(context: ProposalContext, count: int) -> list[Proposal]:
    """Returns up to `count` children of the parent, each with a new set of examples in one part."""
    task = context.task
    recipe = context.parent.recipe
    size = max_examples(task)
    pool = example_pool(task, context.trials) if size else {}
    if not pool:
        return []

    part_names = task.parts.answering()
    proposals = []
    for _ in range(count):
        name = context.random.choice(part_names)
        cases = draw_examples([example.case for example in pool.values()], size, context.random)
        part = replace(recipe.parts[name], examples=tuple(pool[case.id] for case in cases))
        child = recipe.with_part(name, part).fitted_to(context.draw_max_chars())
        if shown := len(child.parts[name].examples):
            proposals.append(Proposal(child, context.change_of_part(name, examples_change(shown))))
    return proposals


def max_examples(task: Task) -> int:
    """Returns the most examples that a prompt of this task may show."""
    return example_limit(task.settings, task.parts, len(task.train), bool(task.tools))


def example_limit(settings: SearchSettings, parts: PromptParts, cases: int, has_tools: bool) -> int:
    """Returns the most examples from so many cases. It is 0 if no part takes any, or if the agent has tools."""
    if has_tools or not parts.answering():
        return 0
    return min(settings.examples, int(cases * MAX_SHARE_OF_TRAIN))


def draw_examples(cases: Sequence[Case], count: int, random: Random) -> list[Case]:
    """Returns `count` random cases in rounds. Each round has one case of every remaining label, in random order.

    With labels a, b and c, the order could be b a c, c a b. A small model tends to copy a label that comes many times
    in a row.
    """
    labels = labels_of(cases)
    drawn_by_label: Counter[str] = Counter()
    shuffled = random.sample(cases, len(cases))
    sort_keys = {}
    for case in shuffled:
        drawn_by_label[labels[case.id]] += 1
        round_number = drawn_by_label[labels[case.id]]
        sort_keys[case.id] = (round_number, random.random())
    return sorted(shuffled, key=lambda case: sort_keys[case.id])[:count]


def example_pool(task: Task, trials: Sequence[Trial]) -> dict[str, Example]:
    """Returns the train cases that are safe to use as examples, by id.

    Suppose that an answer came from a retrieved passage or a tool call. An example without that source would fix a
    changeable fact in the prompt, and teach the model to skip the tool. So an example includes its passage, a case
    whose passage is unknown is left out, and an agent with tools gets no examples.

    A case from a log is left out until a person has approved it, and so is any case that holds a credential.
    """
    varying_fields = _varying_fields(task)
    if task.tools or (not varying_fields and _has_a_slot_for_passages(task)):
        return {}
    secrets = Secrets()
    ever_looks_up = any(_looked_something_up(attempt) for trial in trials for attempt in trial.evaluation.attempts)
    pool = {}
    for case in task.train:
        if awaits_approval(case):
            continue
        attempts = _attempts_at(case, trials)
        answer = _answer(case, attempts)
        given = {name: as_text(case.get(name)) for name in varying_fields if not is_empty(case.get(name))}
        # A conversation is no single input, an attachment is no text, and a placeholder that cannot be escaped would
        # be filled in.
        all_text = "\n".join([case.text, answer, *given.values()])
        is_plain = isinstance(case.input, str) and not task.syntax.slots(task.syntax.escape(all_text))
        may_need_a_source = any(map(_looked_something_up, attempts)) if attempts else ever_looks_up
        if not answer or not is_plain or may_need_a_source:
            continue
        if not new_control_tokens(all_text, task.baseline.text) and not exposed_credentials(all_text, secrets):
            pool[case.id] = Example(case, answer, given)
    return pool


def _varying_fields(task: Task) -> list[str]:
    """Returns the fields beside the input that an answer may rest on, and that differ between the train cases."""
    names = [name for part, content in task.baseline.prompts.items() for name in fields(content, task.syntax_of(part))]
    retrieved = [name for case in task.train for name in task.shown(case) if name.casefold() in ("context", "passages")]
    return [
        name
        for name in dict.fromkeys([*names, *retrieved])
        if name != "input" and len({as_text(case.get(name)) for case in task.train}) > 1
    ]


def _has_a_slot_for_passages(task: Task) -> bool:
    parts = task.baseline.prompts.items()
    return any(_RETRIEVED.search(slot) for part, content in parts for slot in slots(content, task.syntax_of(part)))


def _attempts_at(case: Case, trials: Sequence[Trial]) -> list[Attempt]:
    results = [trial.evaluation.results[case.id] for trial in trials if case.id in trial.scored_ids]
    return [attempt for result in results for attempt in result.attempts]


def _answer(case: Case, attempts: Sequence[Attempt]) -> str:
    """Returns the answer to show in an example, or "" if there is none.

    That is the case's `expected` value. If that is missing or is a list, it is the agent's best passing output.
    """
    if case.expected is not None and not isinstance(case.expected, list):
        return as_text(case.expected).strip()
    passing = [attempt for attempt in attempts if attempt.passed and attempt.output is not None]
    whole = [attempt for attempt in passing if not attempt.truncated]
    if not whole:
        return ""
    best = max(whole, key=lambda attempt: attempt.score or 0)
    return (best.output or "").strip()


def _looked_something_up(attempt: Attempt) -> bool:
    has_retrieved = any(_RETRIEVED.search(name) and value for name, value in attempt.data.items())
    return has_retrieved or bool(calls_in(attempt.messages))
