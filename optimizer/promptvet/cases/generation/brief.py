"""All that the generator may know: the experiment without its held-out cases, and the user's documents."""

import glob
import logging
import mimetypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from semantic_text_splitter import MarkdownSplitter, TextSplitter

from promptvet.cases.fields import DRAFT, PASSAGE, slice_value, status_of
from promptvet.cases.reading import ANSWERS, INPUTS, variables
from promptvet.config.files import read_text
from promptvet.config.prompts import quoted_in
from promptvet.config.settings import Columns, Settings
from promptvet.errors import InputError, Problems, some
from promptvet.hashing import digest
from promptvet.notices import Notice
from promptvet.stats import stable_sample
from promptvet_metrics import Case, Metric
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import as_text, is_chinese, is_empty

log = logging.getLogger(__name__)

PASSAGE_CHARS = (300, 1000)
PASSAGES_PER_REQUEST = 25
AS_TEXT = "Save it as UTF-8 text or Markdown"


@dataclass(frozen=True)
class Passage:
    """`place` is its file and line."""

    place: str
    text: str

    @property
    def key(self) -> str:
        return f"p-{digest(self.text, 10)}"


def read_passages(
    patterns: Sequence[str], is_case_file: Callable[[Path], bool], held_out: Sequence[Case]
) -> list[Passage]:
    """None from a case file of the experiment, none that quotes a held-out case, and none that one was drafted from."""
    files, problems = list[Path](), Problems()
    for pattern in patterns:
        if not (found := _files(pattern)):
            problems.append(
                f'--docs: no file matches "{pattern}". Give a file, a folder or a glob such as "docs/*.md".'
            )
        files += found
    passages: dict[str, Passage] = {}
    for path in dict.fromkeys(files):
        if is_case_file(path):
            log.warning(Notice("generate.not_a_document", file=str(path)))
            continue
        with problems.collect():
            passages |= {each.text: each for each in _split(path) if each.text not in passages}
    problems.raise_any()
    used = [case.get(PASSAGE) for case in held_out]
    if spoilt := [each for each in passages.values() if each.key in used or quoted_in(each.text, held_out, "")]:
        log.warning(Notice("generate.passages_held_out", count=len(spoilt), place=spoilt[0].place))
    for each in spoilt:
        del passages[each.text]
    if patterns and not passages:
        raise InputError("--docs: the files hold no text to write cases about. Give others.")
    return list(passages.values())


def share_of(passages: Sequence[Passage], request: int) -> list[Passage]:
    """All of them if they fit in one request. Otherwise each request gets others, from all over the documents."""
    stride = -(-len(passages) // PASSAGES_PER_REQUEST) or 1
    return list(passages[request % stride :: stride])


def listed(passages: Sequence[Passage]) -> str:
    return "\n".join(f'<passage number="{n}">\n{each.text}\n</passage>' for n, each in enumerate(passages, 1))


def _files(pattern: str) -> list[Path]:
    if Path(pattern).is_file():
        return [Path(pattern)]
    pattern = f"{glob.escape(pattern)}/**" if Path(pattern).is_dir() else pattern
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207 (may be absolute)
    return [path for path in map(Path, sorted(found)) if path.is_file() and not _is_a_picture(path)]


def _is_a_picture(path: Path) -> bool:
    return (mimetypes.guess_type(path.name)[0] or "").startswith("image/")


def _split(path: Path) -> list[Passage]:
    text = read_text(path, advice=AS_TEXT)
    if "\0" in text or text.startswith("%PDF"):
        raise InputError(f"{path}: is not text. {AS_TEXT}.")
    is_markdown = path.suffix.lower() in (".md", ".markdown", ".mdx")
    splitter = MarkdownSplitter(PASSAGE_CHARS) if is_markdown else TextSplitter(PASSAGE_CHARS)
    passages, line, counted = [], 1, 0
    for start, chunk in splitter.chunk_indices(text):
        line, counted = line + text.count("\n", counted, start), start
        passages.append(Passage(f"{path.as_posix()}:{line}", chunk))
    return passages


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
    settings: Settings, prompt_fields: Sequence[str], metrics: Mapping[str, Metric], train: Sequence[Case]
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
    settings: Settings, prompt_fields: Sequence[str], metrics: Mapping[str, Metric], train: Sequence[Case]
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


MOST_EXAMPLES = 15
EXAMPLE_CHARS = 1500


@dataclass(frozen=True)
class Brief:
    prompt: str
    tools: Sequence[Mapping[str, Any]]
    metrics: Mapping[str, Metric]
    fields: Fields
    train: Sequence[Case]
    passages: Sequence[Passage]
    columns: Columns

    @property
    def input_keys(self) -> list[str]:
        """A generator may name a draft's parts as the prompt does, or as is usual, whatever it was asked."""
        return ["input", self.columns.input, *INPUTS]

    @property
    def answer_keys(self) -> list[str]:
        keys = ["expected", self.columns.expected, *ANSWERS, "output"]
        return [each for each in keys if each not in (*self.fields.shown, *self.fields.others)]

    @cached_property
    def reviewed(self) -> list[Case]:
        """A draft is no model for other drafts, and may yet be held out."""
        return [case for case in self.train if status_of(case) != DRAFT]

    @cached_property
    def labels(self) -> list[str]:
        labels = labels_of([case for case in self.reviewed if isinstance(case.expected, str)])
        return sorted(set(labels.values()) - {""})

    @cached_property
    def examples(self) -> list[Case]:
        labels = labels_of(self.reviewed)
        return stable_sample(self.reviewed, MOST_EXAMPLES, lambda case: (labels[case.id],)) if labels else []

    @cached_property
    def is_chinese(self) -> bool:
        others = [case.text for case in self.examples] + [each.text for each in self.passages[:5]]
        return is_chinese(self.prompt or " ".join(others))

    @property
    def language(self) -> str:
        usual = "Chinese" if self.is_chinese else "the language that the prompt is written in"
        return f"{usual}, unless the prompt or the examples show that its users write another"

    def agent(self) -> list[str]:
        """The blocks of a request that tell what the agent is."""
        tools = "\n".join(map(as_text, self.tools))
        return [block("prompt", self.prompt), block("tools", tools)]

    def in_full(self) -> list[str]:
        """With how it is scored, and real cases."""
        metrics = [as_text({"name": name} | _options(each)) for name, each in self.metrics.items()]
        examples = [self._example(number, case) for number, case in enumerate(self.examples, 1)]
        return [*self.agent(), block("metrics", "\n".join(metrics)), block("examples", "\n".join(examples))]

    def _example(self, number: int, case: Case) -> str:
        names = [*self.fields.shown, *self.fields.others, "expected"]
        values = {"input": case.text} | {name: case.get(name) for name in names if not is_empty(case.get(name))}
        cut = {
            k: v if len(as_text(v)) <= EXAMPLE_CHARS else f"{as_text(v)[:EXAMPLE_CHARS]}…" for k, v in values.items()
        }
        return as_text({"example": number} | cut)


def block(name: str, text: str) -> str:
    return f"<{name}>\n{text.strip()}\n</{name}>" if text.strip() else ""


def request(*paragraphs: str) -> str:
    return "\n\n".join(each.strip() for each in paragraphs if each)


def _options(metric: Metric) -> dict[str, Any]:
    """Those that say what is wanted. A judge's worked examples and a function's path do not."""
    return metric.model_dump(mode="json", include={"type", "value", "rubric", "veto", "of"}, exclude_defaults=True)
