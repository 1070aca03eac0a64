"""What the proposer is told of the agent, the prompt and the metrics."""

from collections.abc import Iterator

from promptvet.prompts.content import fields, readable
from promptvet.search.recipe import Part, Recipe
from promptvet.search.task import Task
from promptvet_metrics.values import as_text


def briefing(task: Task, recipe: Recipe, part: str) -> str:
    lines = [*_owner(task), *_model(task, recipe), *_scoring(task), *_prompt(task, recipe, part)]
    if task.tools:
        lines += ["The model's tools:", *(as_text(each["function"]) for each in task.tools)]
    return "\n".join(lines)


def constraints(task: Task, part: Part, most_chars: int) -> str:
    text = part.instruction_with_rules
    fixed = [*sorted(part.syntax.slots(text).values()), *(each for each in task.settings.keep if each in text)]
    lines = [
        f"- The new instruction may have at most {most_chars} characters.",
        "- Write it in the language of the current instruction.",
        "- State general rules. Do not quote a case, or write a rule that fits only one.",
        "- Add no placeholder.",
        *([f"- {part.syntax.description}"] if part.syntax.description else []),
        *(f"- Keep this exactly: {each}" for each in fixed),
    ]
    return "\n".join(lines)


def _owner(task: Task) -> Iterator[str]:
    if task.settings.guidance:
        yield f"Guidance from the prompt's owner, which you must follow: {task.settings.guidance}"


def _model(task: Task, recipe: Recipe) -> Iterator[str]:
    if name := task.model_names.get(recipe.model or ""):
        params = f", with {as_text(recipe.params)}" if recipe.params else ""
        yield f"The model that must follow the instruction is {name}{params}."


def _scoring(task: Task) -> Iterator[str]:
    yield f"The aim is to raise the {task.objective.name}, and to break no metric that is a veto. The metrics:"
    yield from (f"- {name}: {as_text(each.identity())}" for name, each in task.shared_metrics.items())


def _prompt(task: Task, recipe: Recipe, name: str) -> Iterator[str]:
    part = recipe.parts[name]
    yield f'You are changing the instruction of the prompt part "{name}". {_destination(task, name, part)}'
    if isinstance(part.base, list) and len(part.base) > 1:
        yield f"These messages follow it, and stay as they are:\n{readable({name: part.base[1:]})}"
    if part.examples:
        yield f"{len(part.examples)} train cases are added to it as examples, so write none of your own."
    for other, each in recipe.parts.items():
        if other != name:
            yield f'The part "{other}" stays as it is. {_destination(task, other, each)} It reads:'
            yield each.instruction_with_rules


def _destination(task: Task, name: str, part: Part) -> str:
    if name in task.tool_parts:
        return "It is the description of the tool of that name."
    if task.agent_kind == "judge":
        return "It is the rubric by which a judge passes or fails an answer."
    if task.agent_kind != "tools":
        return "The owner's own program sends it to the model."
    if isinstance(part.base, list):
        return f"It is the first message, with the role {part.base[0]['role']}."
    if "input" in fields(part.base, part.syntax):
        return "It is the user's message, with its placeholders filled in."
    return "It is the system message, and the case's input follows as the user's."
