"""The fields that a draft must have, each with what the generator is told of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from promptvet.cases.reading import variables
from promptvet.cases.slices import slice_value
from promptvet.errors import some
from promptvet.experiment.schema import Experiment
from promptvet_metrics import Case, Metric
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.values import is_empty

RUBRIC = "rubric"
RUBRIC_FORM = "one or two sentences that say what a right reply must do and must not do, for a judge to apply"
EXACT = "exactly the right reply, in the form that the prompt asks for, and nothing else"
REFERENCE = "a short right reply, with only the facts that any right reply must have"
CALLS = 'the right tool calls, as a JSON list such as [{"name": "tool", "args": {"key": "value"}}], or [] for none'
PHRASES = "a JSON list of short phrases"
FORMS = {
    "equals": EXACT,
    "starts-with": "the words that a right reply starts with",
    "contains": "one short phrase, spelt as any right reply would have it",
    "regex": "a regular expression",
    "number": "the right number",
    "json-match": "the right reply, as a JSON object",
    "checklist": "a JSON list of yes-or-no questions about a reply, to which a right reply gets yes",
    **dict.fromkeys(["set-recall", "set-precision"], "a JSON list of the right items"),
    **dict.fromkeys(["one-of", "contains-all", "contains-any", "sections", "tool-result-used"], PHRASES),
    **dict.fromkeys(["tool-trajectory", "calls-tool", "tool-selection", "tool-args", "efficiency"], CALLS),
}


@dataclass(frozen=True)
class Fields:
    """Each field with its meaning. The agent is `shown` some, and `others` are for the metrics and the slices.

    `answer` is "expected", or RUBRIC where no metric would read that.
    """

    shown: dict[str, str]
    others: dict[str, str]
    answer: str
    answer_form: str


def fields_for(
    settings: Experiment, prompt_fields: Sequence[str], metrics: Mapping[str, Metric], train: Sequence[Case]
) -> Fields:
    shown = dict(_shown(settings, prompt_fields, metrics, train))
    others = dict(reversed(list(_for_metrics(metrics))))
    is_usual = 2 * sum(case.expected is not None for case in train) > len(train)
    is_read_by_code = any(each.type == "python" for each in metrics.values()) or not settings.objective.mean
    form = others.pop("expected", None)
    if not form and (is_usual or is_read_by_code or not settings.judge_models):
        form = REFERENCE if settings.objective.mean else EXACT
    others = {name: f"{meaning}. Leave it out where it does not apply" for name, meaning in others.items()}
    for name in settings.cases.slices:
        values = sorted({slice_value(case, name) for case in train if not is_empty(case.get(name))})
        others[name] = f"the slice that the case is in: one of {some(values)}" if values else "the case's slice"
    others = {name: each for name, each in others.items() if name not in (*shown, "input", "id")}
    return Fields(shown, others, "expected" if form else RUBRIC, form or RUBRIC_FORM)


def _shown(
    settings: Experiment, prompt_fields: Sequence[str], metrics: Mapping[str, Metric], train: Sequence[Case]
) -> Iterator[tuple[str, str]]:
    agent, cases = settings.agent, settings.cases
    if agent.is_own and train:
        # The user's own agent fills its prompt itself, so its cases tell what it is sent.
        common = [name for name in variables(train[0], cases.columns) if all(name in each.fields for each in train)]
        yield from ((name, "as in the examples") for name in common if name not in (*cases.slices, cases.group_by))
    else:
        names = [name for name in prompt_fields if name not in ("input", "id")]
        yield from ((name, "what fills the prompt's slot of that name, in full") for name in names)
    is_grounded = any(isinstance(each, Grounded) and each.needs_context for each in metrics.values())
    if "context" in prompt_fields or (is_grounded and not agent.is_own and not agent.tools):
        yield "context", "the passages that a search would find for this input, in full"
    if agent.judge:
        yield agent.judge, "the answer that the prompt, which is a judge's rubric, is to judge"
    if settings.goal_field:
        yield settings.goal_field, "what the user wants and knows, told to whoever plays them in the conversation"


def _for_metrics(metrics: Mapping[str, Metric]) -> Iterator[tuple[str, str]]:
    for name, metric in metrics.items():
        for field in metric.fields():
            is_whole_value = getattr(metric, "value", None) == f"{{{{{field}}}}}"
            if metric.type.endswith("llm-rubric") and is_whole_value:
                form = RUBRIC_FORM
            else:
                usual = REFERENCE if field == "expected" else "text"
                form = FORMS.get(metric.type.removeprefix("not-"), usual) if is_whole_value else usual
            if metric.inverted:
                form = f'what a reply must NOT match under the metric "{name}" ({metric.type}), in its form'
            where = f", as it is found at `{metric.of}`" * (metric.of != "output")
            yield field, f'{form}{where} (read by the metric "{name}")'
