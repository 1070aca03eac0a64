"""`Brief`: all that the generator is told of the experiment. It never includes held-out cases.

Every request is made from it. Before it come the passages that a request shows, and the fields that a draft needs.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from promptvet.cases.fields import DRAFT, slice_value, status_of
from promptvet.cases.generation.documents import Passage
from promptvet.cases.reading import ANSWER_COLUMNS, INPUT_COLUMNS, variables
from promptvet.config.settings import Columns, Settings
from promptvet.errors import some
from promptvet.stats import stable_sample
from promptvet_metrics import Case, Metric
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.records import as_text, is_chinese, is_empty, labels_of

PASSAGES_PER_REQUEST = 25


def passages_for(passages: Sequence[Passage], request_number: int) -> list[Passage]:
    """Returns the passages to show in one request: all of them if they fit, or else every nth.

    The offset depends on `request_number`, so successive requests cover all passages. Of 60 passages, request 0 gets
    numbers 0, 3, 6 and so on, and request 1 gets 1, 4, 7 and so on.
    """
    stride = math.ceil(len(passages) / PASSAGES_PER_REQUEST) or 1
    return list(passages[request_number % stride :: stride])


def passage_blocks(passages: Sequence[Passage]) -> str:
    """Returns the passages as a request shows them, numbered from 1."""
    return "\n".join(
        f'<passage number="{number}">\n{passage.text}\n</passage>' for number, passage in enumerate(passages, 1)
    )


RUBRIC = "rubric"
"""The key for a draft's answer if no metric reads `expected`. The draft then gets a rubric for an LLM judge."""

# A form is the instruction that tells the generator how to write a value. FORMS has the form for each type of metric.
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
class DraftFields:
    """The fields that a draft needs besides its input. Each name maps to a description for the generator.

    For the prompt "Answer a {{tier}} customer." and one `equals` metric on `expected`, `shown` has the key "tier",
    `others` is empty, `answer` is "expected", and `answer_form` starts with EXACT.

    Attributes:
        shown: The fields that the agent is shown.
        others: The fields that only metrics read, and the slices (fields by which results are broken down).
        answer: The key for the answer: "expected", or RUBRIC.
        answer_form: The instruction for how to write the answer.
    """

    shown: dict[str, str]
    others: dict[str, str]
    answer: str
    answer_form: str


def fields_for(
    settings: Settings, prompt_fields: Sequence[str], metrics: Mapping[str, Metric], train: Sequence[Case]
) -> DraftFields:
    """Returns the fields that a draft needs for the experiment to run and score it."""
    shown = _shown_fields(settings, prompt_fields, metrics, train)
    # In a dict the last duplicate wins. Reversing the pairs lets the first metric that reads a field describe it.
    for_metrics = dict(reversed(_metric_fields(metrics)))
    answer_form = for_metrics.pop("expected", None) or _default_answer_form(settings, metrics, train)
    others = {name: f"{meaning}. Leave it out where it does not apply" for name, meaning in for_metrics.items()}
    for name in settings.cases.slices:
        values = sorted({slice_value(case, name) for case in train if not is_empty(case.get(name))})
        others[name] = f"the slice that the case is in: one of {some(values)}" if values else "the case's slice"
    others = {name: meaning for name, meaning in others.items() if name not in (*shown, "input", "id")}
    if answer_form:
        return DraftFields(shown, others, answer="expected", answer_form=answer_form)
    return DraftFields(shown, others, answer=RUBRIC, answer_form=RUBRIC_FORM)


def _default_answer_form(settings: Settings, metrics: Mapping[str, Metric], train: Sequence[Case]) -> str | None:
    """Returns the form of `expected` when no metric names that field, or None if drafts should get a rubric instead."""
    if not settings.objective.mean:
        # An objective such as F1 compares the reply with `expected` as a class label.
        return EXACT
    most_have_expected = 2 * sum(case.expected is not None for case in train) > len(train)
    may_be_read_by_code = any(metric.type == "python" for metric in metrics.values())
    if most_have_expected or may_be_read_by_code or not settings.judge_models:
        return REFERENCE
    return None


def _shown_fields(
    settings: Settings, prompt_fields: Sequence[str], metrics: Mapping[str, Metric], train: Sequence[Case]
) -> dict[str, str]:
    """Returns the fields that the agent is shown besides the input, each with its description for the generator."""
    agent = settings.agent
    fields = {}
    if agent.is_own and train:
        # An agent that the user wrote fills in its prompt itself, so the fields are inferred from the existing cases.
        bookkeeping = (*settings.cases.slices, settings.cases.group_by)
        for name in variables(train[0], settings.cases.columns):
            if name not in bookkeeping and all(name in case.fields for case in train):
                fields[name] = "as in the examples"
    else:
        for name in prompt_fields:
            if name not in ("input", "id"):
                fields[name] = "what fills the prompt's slot of that name, in full"
    is_grounded = any(isinstance(metric, Grounded) and metric.needs_context for metric in metrics.values())
    if "context" in prompt_fields or (is_grounded and not agent.is_own and not agent.tools):
        fields["context"] = "the passages that a search would find for this input, in full"
    if agent.judge:
        fields[agent.judge] = "the answer that the prompt, which is a judge's rubric, is to judge"
    if settings.goal_field:
        fields[settings.goal_field] = "what the user wants and knows, told to whoever plays them in the conversation"
    return fields


def _metric_fields(metrics: Mapping[str, Metric]) -> list[tuple[str, str]]:
    fields = []
    for name, metric in metrics.items():
        where = "" if metric.of == "output" else f", as it is found at `{metric.of}`"
        for field in metric.fields():
            fields.append((field, f'{_form_of(field, name, metric)}{where} (read by the metric "{name}")'))
    return fields


def _form_of(field: str, name: str, metric: Metric) -> str:
    """Returns the instruction for how to write `field`, which the metric called `name` reads.

    The form for the metric's type applies only if the field is the metric's whole value, as in `value: "{{field}}"`.
    """
    if metric.inverted:
        return f'what a reply must NOT match under the metric "{name}" ({metric.type}), in its form'
    usual = REFERENCE if field == "expected" else "text"
    is_whole_value = getattr(metric, "value", None) == "{{" + field + "}}"
    if not is_whole_value:
        return usual
    if metric.type.endswith("llm-rubric"):
        return RUBRIC_FORM
    return FORMS.get(metric.type.removeprefix("not-"), usual)


# How many train cases the generator is shown, and the length to which each of their values is cut.
MAX_EXAMPLES = 15
MAX_EXAMPLE_CHARS = 1500

_CHINESE = re.compile("[\u4e00-\u9fff]")
# The words by which a prompt shows that its inputs may be in another language than its own.
_ABOUT_OTHER_LANGUAGES = re.compile("[英法德外多][文语]|语种|[何么的种]语言|翻译|译[成为]|海外|代码|日志|SQL|English")
_ABOUT_CHINESE = re.compile("chinese|mandarin|china|language|lingual|translat", re.IGNORECASE)


@dataclass(frozen=True)
class Brief:
    """Everything that the generator may be told about the experiment.

    Attributes:
        prompt: The agent's prompt, as readable text.
        train: The cases that may be shown. The caller must leave out every approved case that may be held out later.
        columns: The experiment's names for the id, input and expected columns.
    """

    prompt: str
    tools: Sequence[Mapping[str, Any]]
    metrics: Mapping[str, Metric]
    fields: DraftFields
    train: Sequence[Case]
    passages: Sequence[Passage]
    columns: Columns

    @property
    def input_keys(self) -> list[str]:
        """The keys under which a reply may give a draft's input.

        The generator is asked for "input", but may copy a name from the prompt, or use a common one such as "question".
        """
        return ["input", self.columns.input, *INPUT_COLUMNS]

    @property
    def answer_keys(self) -> list[str]:
        """The keys under which a reply may give a draft's answer, except names that other fields have."""
        keys = ["expected", self.columns.expected, *ANSWER_COLUMNS, "output"]
        return [key for key in keys if key not in (*self.fields.shown, *self.fields.others)]

    @cached_property
    def reviewed(self) -> list[Case]:
        """The train cases that are not drafts. Drafts are unchecked and may be held out later, so are no examples."""
        return [case for case in self.train if status_of(case) != DRAFT]

    @cached_property
    def labels(self) -> list[str]:
        """The class labels of the reviewed cases. Empty unless the task is classification."""
        labels = labels_of([case for case in self.reviewed if isinstance(case.expected, str)])
        return sorted(set(labels.values()) - {""})

    @cached_property
    def examples(self) -> list[Case]:
        """A fixed sample of the reviewed cases, stratified by label."""
        labels = labels_of(self.reviewed)
        return stable_sample(self.reviewed, MAX_EXAMPLES, lambda case: (labels[case.id],)) if labels else []

    @cached_property
    def is_chinese(self) -> bool:
        """Whether the prompt is in Chinese or, with no prompt, the examples and documents are."""
        other_texts = [case.text for case in self.examples] + [passage.text for passage in self.passages[:5]]
        return is_chinese(self.prompt or " ".join(other_texts))

    @property
    def language(self) -> str:
        """The words that tell the generator which language to write in."""
        usual = "Chinese" if self.is_chinese else "the language that the prompt is written in"
        return f"{usual}, unless the prompt or the examples show that its users write another"

    @cached_property
    def _may_mix_languages(self) -> bool:
        """Whether anything suggests that users write English to a Chinese prompt, or Chinese to any other."""
        inputs = [case.text for case in self.reviewed]
        if self.is_chinese:
            return bool(_ABOUT_OTHER_LANGUAGES.search(self.prompt)) or any(map(_is_latin_prose, inputs))
        texts = [self.prompt, *inputs, *(passage.text for passage in self.passages)]
        return not self.prompt or bool(_ABOUT_CHINESE.search(self.prompt)) or any(map(_CHINESE.search, texts))

    def is_in_wrong_language(self, text: str) -> bool:
        """Returns whether a draft's input is English where the users write Chinese, or the reverse."""
        return not self._may_mix_languages and (_is_latin_prose(text) if self.is_chinese else is_chinese(text))

    def agent_blocks(self) -> list[str]:
        tools = "\n".join(map(as_text, self.tools))
        return [block("prompt", self.prompt), block("tools", tools)]

    def all_blocks(self) -> list[str]:
        metrics = [as_text({"name": name} | _options_for_generator(metric)) for name, metric in self.metrics.items()]
        examples = [self._example(number, case) for number, case in enumerate(self.examples, 1)]
        return [*self.agent_blocks(), block("metrics", "\n".join(metrics)), block("examples", "\n".join(examples))]

    def _example(self, number: int, case: Case) -> str:
        names = [*self.fields.shown, *self.fields.others, "expected"]
        values = {"input": case.text} | {name: case.get(name) for name in names if not is_empty(case.get(name))}
        return as_text({"example": number} | {name: _shortened(value) for name, value in values.items()})


def _is_latin_prose(text: str) -> bool:
    """Returns whether a text is words with no Chinese among them, and not a lone name, a number or code."""
    words = re.findall(r"(?<!\S)[A-Za-z'’]{2,}[,.?!]?(?!\S)", text)
    return len(words) > 1 and not _CHINESE.search(text) and not re.search(r"[={}<>_\\]", text)


def block(name: str, text: str) -> str:
    """Returns the text between `<name>` and `</name>` lines, or "" if the text is blank."""
    return f"<{name}>\n{text.strip()}\n</{name}>" if text.strip() else ""


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs if paragraph)


def _options_for_generator(metric: Metric) -> dict[str, Any]:
    """Returns the options that describe what a metric checks, without details such as a judge's worked examples."""
    return metric.model_dump(mode="json", include={"type", "value", "rubric", "veto", "of"}, exclude_defaults=True)


def _shortened(value: Any) -> Any:
    text = as_text(value)
    return value if len(text) <= MAX_EXAMPLE_CHARS else f"{text[:MAX_EXAMPLE_CHARS]}…"
