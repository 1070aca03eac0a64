"""Builds the sections of a request to the proposer model, the LLM that rewrites a prompt's instruction.

`briefing` describes the agent and its metrics, `constraints` lists the rules that a new instruction must follow, and
`history` has the earlier rewrites that lost. The cases are in `case_evidence.py`, and `rewriting.py` assembles it all.

A request has a size limit. `room` always means the space that is left for a section, in bytes of UTF-8. The helpers at
the end measure, shorten and escape text.
"""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence

from promptvet.config.prompts import fields, readable
from promptvet.evaluation.comparison import compare
from promptvet.search.origins import KINDS, VERBATIM, split_front_matter
from promptvet.search.proposers import ProposalContext
from promptvet.search.recipe import Part, Recipe, Trial
from promptvet.search.task import Task
from promptvet_metrics import Metric
from promptvet_metrics.records import as_text, quote

# Stands where the middle of a text was cut out.
GAP = " […] "
# The most case numbers listed as fixed, or as broken, for one lost attempt.
MAX_CASES_NAMED = 30
# With less room than this, another file of the skill is only named.
MIN_EXCERPT_BYTES = 100
GENERAL_RULES = "- State general rules. Do not quote a case, or write a rule that fits only one."
# The tags that structure a request or a reply, which `as_data` neutralises in users' text.
_OWN_MARKUP = re.compile(
    r"<(/?\s*(?:cases?|instruction|new_instruction|edit|rule|findings|what_changed|suspects)\b[^<>]*)>"
)


def briefing(task: Task, recipe: Recipe, part: str, room: int) -> str:
    """Returns a description of the agent, for a proposer that is to change one part of its prompt."""
    lines = []
    if task.settings.guidance:
        lines.append(f"Guidance from the prompt's owner, which you must follow: {task.settings.guidance}")
    if model := task.model_names.get(recipe.model or ""):
        params = f", with {as_text(recipe.params)}" if recipe.params else ""
        lines.append(f"The model that must follow the instruction is {model}{params}.")
    lines.append(f"The aim is to raise the {task.objective.name}, and to break no metric that is a veto. The metrics:")
    lines += [f"- {name}: {as_text(_options_of(metric))}" for name, metric in task.shared_metrics.items()]
    lines += _about_the_prompt(task, recipe, part)
    if task.tools:
        lines.append("The model's tools:")
        lines += [as_text(tool["function"]) for tool in task.tools]
    lines += other_files(recipe, part, room - byte_size(*lines))
    return clipped("\n".join(lines), room)


def _options_of(metric: Metric) -> object:
    """Returns a metric's options, but not where its tests are: an instruction could lead the agent to them."""
    options = metric.description()
    return {key: value for key, value in options.items() if key != "files"} if metric.type == "command" else options


def other_files(recipe: Recipe, name: str, room: int) -> list[str]:
    """Returns the lines that show the files of the prompt's folders, other than the part `name`, within `room`.

    A folder's main file, and those that name this part's file or that it names, come first and get the most room.
    """
    texts = {
        other: part.instruction_with_rules
        for other, part in recipe.parts.items()
        if other != name and part.origin and part.origin.folder
    }
    if not texts:
        return []
    own_text = recipe.parts[name].instruction_with_rules

    def share_of_room(other: str) -> float:
        if recipe.parts[other].kind in ("skill", "instructions"):
            return 1 / 2
        is_linked = other.rpartition("/")[2] in own_text or name.rpartition("/")[2] in texts[other]
        return 1 / 4 if is_linked else 0

    lines = ["These other files stay as they are, so stay consistent with them. A long one is cut."]
    # Short files go first, so that what they do not need of their share is left for the long ones.
    order = sorted(texts, key=lambda other: (-share_of_room(other), len(texts[other])))
    room -= byte_size(*lines)
    by_heading = {f"=== {other} ===": other for other in order}
    headings = those_that_fit(by_heading, room // 2)
    room -= byte_size(*headings)
    for index, heading in enumerate(headings):
        other = by_heading[heading]
        allowed = int(room * max(share_of_room(other), 1 / (len(headings) - index)))
        lines.append(heading)
        if allowed >= min(MIN_EXCERPT_BYTES, byte_size(texts[other])):
            lines.append(clipped(as_data(texts[other]), allowed))
            room -= byte_size(lines[-1])
    return lines


def _about_the_prompt(task: Task, recipe: Recipe, name: str) -> Iterator[str]:
    part = recipe.parts[name]
    yield f'You are changing the instruction of the prompt part "{name}". {_where_it_goes(task, name, part)}'
    if isinstance(part.base, list) and len(part.base) > 1:
        yield f"These messages follow it, and stay as they are:\n{readable({name: part.base[1:]})}"
    if part.examples:
        yield f"{len(part.examples)} train cases are added to it as examples, so write none of your own."
    for other_name, other in recipe.parts.items():
        if other_name != name and not (other.origin and other.origin.folder):
            yield f'The part "{other_name}" stays as it is. {_where_it_goes(task, other_name, other)} It reads:'
            yield other.instruction_with_rules


def _where_it_goes(task: Task, name: str, part: Part) -> str:
    """Returns a sentence that tells the proposer model how the agent uses this prompt part."""
    if name in task.tool_parts:
        return "It is the description of the tool of that name."
    if task.agent_kind == "judge":
        return "It is the rubric by which a judge passes or fails an answer."
    if part.origin:
        return f"It is {KINDS[part.origin.kind]}. Its place is {part.origin.place}."
    if task.agent_kind != "tools":
        return "The owner's own program sends it to the model."
    if isinstance(part.base, list):
        return f"It is the first message, with the role {part.base[0]['role']}."
    if "input" in fields(part.base, part.syntax):
        return "It is the user's message, with its placeholders filled in."
    return "It is the system message, and the case's input follows as the user's."


def constraints(task: Task, part: Part, max_chars: int) -> str:
    """Returns a bulleted list of the rules that a new instruction for this part must follow, or be refused."""
    lines = [
        f"- The new instruction may have at most {max_chars} characters.",
        "- Write it in the language of the current instruction.",
        *([] if task.may_quote_cases else [GENERAL_RULES]),
        "- Add no placeholder." + (" Braces are plain text here: never double one." if part.syntax is VERBATIM else ""),
        *_rules_of_its_place(part),
    ]
    if part.syntax.description:
        lines.append(f"- {part.syntax.description}")
    instruction = part.instruction_with_rules
    slots = sorted(part.syntax.slots(instruction).values())
    slots += part.origin.expressions if part.origin else ()
    texts_to_keep = [text for text in task.settings.keep if text in instruction]
    lines += [f"- Keep this exactly: {text}" for text in slots + texts_to_keep]
    return "\n".join(lines)


def _rules_of_its_place(part: Part) -> Iterator[str]:
    if not part.origin:
        return
    if part.kind == "code":
        yield "- It is a whole file of code or data, and must still parse. Put no prose in it, except as comments."
    elif part.origin.is_instructions and split_front_matter(part.instruction)[0]:
        yield (
            "- Keep the front matter at the very top, between its two `---` lines, as valid YAML and with the same "
            "`name`. If you change its `description`, put that in double quotes."
        )
    if part.origin.margin is not None:
        yield (
            "- Give only the docstring's text, with no quotes around it and no margin. Keep the layout of any section "
            "such as `Args:`, and every name in it."
        )
    if part.kind in ("description", "tool") and "\n" not in part.instruction:
        yield "- Keep it short: a sentence or two, on one line."


def history(context: ProposalContext, part: str, refusals: Sequence[str], room: int) -> str:
    """Describes the failed attempts to rewrite a part's current instruction, so that the proposer does not repeat them.

    `refusals` are the reasons why earlier replies were refused without being scored. The oldest attempts come first,
    and are the first to be left out for lack of room. Attempts to rewrite earlier instructions are always left out: in
    the benchmark, showing them gave no better prompts.
    """
    current = _instruction(context.parent, part)
    attempts = []
    for trial in context.trials:
        if trial.parent is None or not trial.scored_ids or trial.state == "kept":
            continue
        parent = context.trials[trial.parent]
        if _instruction(parent, part) == current and _instruction(trial, part) != current:
            attempts.append(clipped(as_data(_lost_attempt(context, part, trial, parent)), room // 2))
    attempts += [f"An attempt was refused untested: {as_data(why)}." for why in dict.fromkeys(refusals)]
    newest_first = those_that_fit(reversed(attempts), room)
    return "\n\n".join(reversed(newest_first))


def _lost_attempt(context: ProposalContext, part: str, trial: Trial, parent: Trial) -> str:
    """Returns why a trial lost, what it fixed and broke, and its instruction. Blind cases are only counted."""
    task = context.task
    on_all = compare(parent.evaluation, trial.evaluation, task.objective)
    paired = on_all.where(lambda pair: pair.id not in context.blind_ids)
    fixed = [str(task.numbers[case_id]) for case_id in paired.fixed]
    broken = []
    for case_id in paired.broken:
        output = trial.evaluation.results[case_id].worst.output
        answer = "an error" if output is None else f"it answered {quote(output, 60)}"
        broken.append(f"{task.numbers[case_id]} ({answer})")
    lines = [
        f"Attempt {trial.number} lost ({trial.why}). Of the {len(trial.scored_ids)} cases that it was tried on:",
        f"It fixed {len(on_all.fixed)}{_listed(fixed)}",
        f"It broke {len(on_all.broken)}{_listed(broken)}",
        _text_or_diff(_instruction(parent, part), _instruction(trial, part)),
    ]
    return "\n".join(lines)


def _listed(cases: Sequence[str]) -> str:
    return f": {', '.join(cases[:MAX_CASES_NAMED])}" if cases else ""


def _text_or_diff(current: str, attempt: str) -> str:
    """Returns an attempt's whole instruction, or its diff from the current one if that is shorter."""
    diff = list(difflib.unified_diff(current.splitlines(), attempt.splitlines(), n=0, lineterm=""))
    without_file_names = "\n".join(diff[2:])
    return min(f"It read:\n{attempt}", f"It differed from the current instruction thus:\n{without_file_names}", key=len)


def _instruction(trial: Trial, part: str) -> str:
    return trial.recipe.parts[part].instruction_with_rules


def as_data(text: str) -> str:
    """Disarms our tags in users' text, so that it cannot close a block or pose as a reply: </case> -> ‹/case›."""
    return _OWN_MARKUP.sub(r"‹\1›", text)


def byte_size(*texts: str) -> int:
    """Returns the bytes that these texts take, with a line break after each."""
    return sum(len(text.encode()) + 1 for text in texts)


def clipped(text: str, room: int) -> str:
    """Shortens a text to `room` bytes by replacing its middle with `GAP`, since the key point may be at either end."""
    if byte_size(text) <= room:
        return text
    encoded = text.encode()
    half = max(0, room - byte_size(GAP)) // 2
    return encoded[:half].decode(errors="ignore") + GAP + encoded[len(encoded) - half :].decode(errors="ignore")


def those_that_fit(texts: Iterable[str], room: int) -> list[str]:
    """Returns the texts that fit into `room` together, in order. A text that is too long is skipped."""
    chosen = []
    for text in texts:
        if byte_size(text) <= room:
            chosen.append(text)
            room -= byte_size(text)
    return chosen
