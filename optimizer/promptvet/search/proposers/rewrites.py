"""The instruction rewritten from failures, or shortened. In a long one, only one passage changes."""

from dataclasses import replace

from promptvet.evaluation.outcome import Outcome
from promptvet.search.proposers.asking import Answer, Request, ask, feedback
from promptvet.search.proposers.context import Context
from promptvet.search.proposers.passages import DELETE, passages
from promptvet.search.recipe import Part
from promptvet.search.trial import Proposal
from promptvet_metrics.values import quote


def propose(context: Context, count: int) -> list[Proposal]:
    if not context.task.ask_proposer:
        return []
    work: list[tuple[str, list[Outcome]]]
    if context.task.settings.goal == "cost":
        work = [(context.random.choice(context.task.parts.open), [])] if context.task.parts.open else []
    else:
        blamed = context.blamed()
        drawn = context.random.choices(blamed, k=count) if blamed else []
        work = [(name, [outcome for suspect, outcome in blamed if suspect == name]) for name, _ in drawn]
    parts = context.parent.recipe.parts
    requests = [_request(context, parts[name], failures) for name, failures in work]
    answers = ask(context, requests, [parts[name].instruction_with_rules for name, _ in work])
    return [_proposal(context, name, answer) for (name, _), answer in zip(work, answers, strict=True)]


def _request(context: Context, part: Part, failures: list[Outcome]) -> Request:
    """With no failures, it asks for a shorter text."""
    text, spans = part.instruction_with_rules, passages(part.instruction)
    fixed = [*sorted(part.syntax.slots(text).values()), *(each for each in context.task.settings.keep if each in text)]
    inputs = {"fixed_texts": "\n".join(fixed) or "(none)"}
    inputs |= {"failures": feedback(context, failures)} if failures else {}
    if not spans:
        return Request("Rewrite" if failures else "Shorten", inputs | {"instruction": text})
    numbered = "\n\n".join(f"[{number}] {part.instruction[slice(*span)]}" for number, span in enumerate(spans, 1))
    return Request("EditPassage" if failures else "ShortenPassage", inputs | {"passages": numbered})


def _proposal(context: Context, name: str, answer: Answer) -> Proposal:
    if answer.problem:
        return Proposal(None, answer.problem)
    recipe = context.parent.recipe
    part = recipe.parts[name]
    text, spans = part.instruction, passages(part.instruction)
    if not spans:
        ending = text[len(text.rstrip("\n")) :]
        child, change = replace(part.rewritten(answer.text + ending), rules=()), quote(answer.text)
    elif (number := answer.fields.get("number", 0)) not in range(1, len(spans) + 1):
        return Proposal(None, f"the proposer named none of the {len(spans)} passages")
    elif answer.text == DELETE:
        # The break after it goes too, or for the last passage the one before it.
        start, end = (spans[number - 1][0], spans[number][0]) if number < len(spans) else (spans[-2][1], spans[-1][1])
        child, change = part.rewritten(text[:start] + text[end:]), f"deletes {quote(text[start:end])}"
    else:
        (start, end), new = spans[number - 1], answer.text.removeprefix(f"[{number}]").lstrip()
        child, change = part.rewritten(text[:start] + new + text[end:]), f"passage {number}: {quote(new)}"
    return Proposal(recipe.with_part(name, child), context.describe(name, change))
