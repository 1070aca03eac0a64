"""The `cases generate` command, which has an LLM (the generator) write new test cases to a new file.

The generator is shown the prompt, some train cases and any documents, and never a held-out case. It plans what to test,
writes the cases, and then answers each case again as a check. Those steps are in `cases.generation`, and this file
connects them to the experiment and the model. The new cases are drafts, which cannot be held out until approved.

    generate_cases("experiment.yaml", count=50, out="drafts.jsonl", docs="docs/*.md")
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from promptvet.cases.fields import DRAFT, status_of
from promptvet.cases.files import case_file, check_writable
from promptvet.cases.generation.brief import Brief, fields_for
from promptvet.cases.generation.documents import Passage, read_passages
from promptvet.cases.generation.drafting import Drafting, Opinion, draft_row, marked_rows, second_opinions
from promptvet.cases.generation.plan import make_plan, objects_with
from promptvet.config.files import parse_yaml, read_text
from promptvet.config.loading import AnyExperiment, Source, read_source
from promptvet.config.prompts import readable
from promptvet.errors import CaseError, EvaluationError, InputError
from promptvet.evaluation.evaluator import Pool
from promptvet.models.gateway import Gateway
from promptvet.notices import Notice, Warn, log_warning
from promptvet.records import Record
from promptvet.results import Spent
from promptvet.runs.journal.store import Journal, open_journal
from promptvet.runs.ledger import Ledger
from promptvet.runs.preflight.experiment_checks import check_generator
from promptvet.runs.preflight.loading import PartialExperiment, open_partial_experiment
from promptvet.runs.session import Watcher, new_id
from promptvet_metrics.records import one_line, quote

File = str | PathLike[str]

MAX_DRAFTS = 2000
# A batch of cases is a long reply, and the usual limit is made for one answer.
TIMEOUT_SECONDS = 600
# Stands in for `cases.path` in an experiment that has no `cases` yet.
_NO_CASE_FILE = "no cases yet.jsonl"


class PlannedCell(Record, frozen=True):
    """One cell of the plan: a topic with one kind of input, and how many drafts were `planned` and `written` for it.

    `about` says what the topic is: a label, rule, tool, veto or slice.
    """

    topic: str
    about: str
    kind: str
    planned: int
    written: int


class Generated(Record, frozen=True):
    """The result of `cases generate`.

    Attributes:
        in_experiment: Whether the experiment's `cases` setting already includes the file `out`.
        coverage: The share of the plan's cells that have a draft.
        passages: The number of chunks that the documents were split into.
        duplicates: The number of drafts dropped as duplicates. `near_copies` and `unusable` count other dropped drafts.
        agreed: The number of drafts whose expected answer a second, blind call agreed with.
        disagreed: The number of drafts to which that call gave another answer.
        unchecked: The number of drafts to which that call gave no answer.
    """

    format: Literal[1] = 1
    out: str
    in_experiment: bool
    model: str
    asked: int
    drafts: int
    plan: list[PlannedCell]
    coverage: float
    passages: int
    passages_used: int
    duplicates: int
    near_copies: int
    unusable: int
    agreed: int
    disagreed: int
    unchecked: int
    spent: Spent


def generate_cases(
    experiment: AnyExperiment,
    *,
    count: int,
    out: File,
    docs: File | Sequence[File] = (),
    watcher: Watcher | None = None,
) -> Generated:
    """Writes up to `count` drafts to the new file `out`. `docs` are files, folders or globs.

    Raises EvaluationError, and writes nothing, if the run is cut short. Replies are cached, so repeating the call
    resumes the work.
    """
    if not 1 <= count <= MAX_DRAFTS:
        raise InputError(Notice("generate.bad_count", limit=MAX_DRAFTS))
    path = Path(out)
    check_writable(path)
    warn = log_warning
    loaded = open_partial_experiment(_read_source(experiment), warn)
    cases = loaded.cases
    if cases.all and all(case.attachments for case in cases.all):
        raise InputError(Notice("attachment.no_drafts", place=loaded.source.place("cases", "attachments")))
    patterns = [str(docs)] if isinstance(docs, (str, PathLike)) else list(map(str, docs))
    brief = _brief(loaded, read_passages(patterns, loaded.reads, cases.holdout_and(cases.returning_ids), warn))

    with (
        open_journal() as journal,
        closing(GatewayGenerator(loaded.source, journal, watcher or Watcher(), warn)) as generator,
    ):
        plan = make_plan(brief, generator, warn)
        drafting = Drafting(brief, plan, cases.identity, lambda draft: loaded.as_case(draft_row(draft, brief)))
        drafting.write(count, cases, generator)
        if not drafting.drafts:
            raise EvaluationError(_why_no_drafts(drafting, generator.name))
        opinions = second_opinions(drafting.drafts, brief, plan, generator)

    rows = marked_rows(drafting.drafts, opinions, brief, generator.name)
    case_file(path, loaded.reader().layout).save_new(rows)
    if len(drafting.drafts) < count:
        warn(Notice("generate.too_few", drafts=len(drafting.drafts), asked=count))
    if drafting.unusable:
        warn(Notice("generate.unusable", count=len(drafting.unusable), cause=drafting.unusable[0]))
    return _result(drafting, opinions, generator, asked=count, out=path, in_experiment=loaded.reads(path))


class GatewayGenerator:
    """The experiment's `generator` model. Its calls are cached, counted and held to the budget, like any run's."""

    def __init__(self, source: Source, journal: Journal, watcher: Watcher, warn: Warn) -> None:
        settings = source.settings
        assert settings.generator_model
        self._alias = settings.generator_model
        self.name = settings.endpoint(self._alias).name or self._alias
        self._warn = warn
        self._ledger = Ledger(settings.budget)
        first_path = journal.first_path(source.folder.resolve())
        self._gateway = Gateway(source, self._ledger, journal, new_id(), reuse=True, warn=warn, first_path=first_path)
        self._phase = ""
        self._pool = Pool(
            settings.run.concurrency, lambda done, total: watcher.progress(self._phase, done, total, self.spent())
        )

    def ask(self, phase: str, requests: Sequence[str], keys: list[str]) -> list[str]:
        """Sends the requests concurrently. A single failed call, such as a refusal, gives "". An outage raises."""
        self._phase = phase
        try:
            return self._pool.map(partial(self._call, keys), requests)
        except EvaluationError as error:
            raise type(error)(Notice("generate.cut_short", error=str(error))) from None

    def spent(self) -> Spent:
        """Returns what its calls have cost so far."""
        return self._ledger.spent()

    def close(self) -> None:
        """Closes its connections and stops its threads."""
        self._gateway.close()
        self._pool.close()

    def _call(self, keys: list[str], request: str) -> str:
        try:
            return self._gateway.chat(
                self._alias,
                [{"role": "user", "content": request}],
                self._gateway.own_params(self._alias),
                role="generator",
                usable=lambda reply: bool(objects_with(keys, reply.output)),
            ).output
        except CaseError as error:
            if error.outage:
                raise EvaluationError(Notice("generate.outage", model=self._alias, error=str(error))) from None
            self._warn(Notice("generate.call_failed", model=self._alias, error=str(error)))
            return ""


def _read_source(experiment: AnyExperiment) -> Source:
    """Reads the experiment file with this command's defaults: a longer timeout, and no need for `cases`."""
    if isinstance(experiment, str | PathLike):
        written = parse_yaml(read_text(Path(experiment)), Path(experiment)).value
    else:
        written = read_source(experiment, {}).document.value
    if not isinstance(written, dict):
        written = {}
    has_timeout = isinstance(written.get("run"), dict) and "timeout_s" in written["run"]
    overrides: dict[str, dict[str, Any]] = {"run": {"timeout_s": None if has_timeout else TIMEOUT_SECONDS}}
    if not written.get("cases"):
        overrides["cases"] = {"path": _NO_CASE_FILE}
    source = read_source(experiment, overrides)
    if source.settings.agent.recorded:
        raise InputError(Notice("generate.recorded", place=source.place("agent")))
    check_generator(source)
    return source


def _brief(experiment: PartialExperiment, passages: Sequence[Passage]) -> Brief:
    """Returns what the generator may be told. Raises InputError if there is no prompt, document or train case."""
    settings = experiment.source.settings
    prompts = experiment.baseline.prompts
    cases = experiment.cases
    train = []
    for case in cases.train:
        # An approved case is hidden if it may be held out later, since it could be shown as an example. A draft is only
        # ever listed as an input not to repeat, so it is hidden only if its group is due back in the held-out set.
        hidden_ids = cases.returning_ids if status_of(case) == DRAFT else cases.waiting_ids
        if case.id not in hidden_ids:
            train.append(case)
    if not (prompts or passages or train):
        raise InputError(Notice("generate.no_material", place=experiment.source.place("prompt")))
    fields = fields_for(settings, cases.identity.prompt_fields, experiment.metrics, train)
    tools = [tool.model_dump(exclude={"python"}, exclude_defaults=True) for tool in settings.agent.tools]
    return Brief(readable(prompts).strip(), tools, experiment.metrics, fields, train, passages, settings.cases.columns)


def _why_no_drafts(drafting: Drafting, model: str) -> str:
    if drafting.duplicates or drafting.near_copies:
        cause = Notice("generate.none_new")
    elif drafting.unusable:
        first = drafting.unusable[0]
        cause = Notice("generate.none_usable", cause=first.rstrip(".") if first.endswith(".") else first)
    else:
        cause = Notice("generate.none_json", reply=quote(one_line(drafting.last_reply)))
    return Notice("generate.none", model=model, cause=cause)


def _result(
    drafting: Drafting,
    opinions: Mapping[int, Opinion],
    generator: GatewayGenerator,
    *,
    asked: int,
    out: Path,
    in_experiment: bool,
) -> Generated:
    drafts = drafting.drafts
    planned = drafting.plan.allot(asked, {})
    written = Counter(draft.cell for draft in drafts)
    cells = [
        PlannedCell(
            topic=cell.topic, about=cell.about, kind=cell.kind, planned=planned.get(cell, 0), written=written[cell]
        )
        for cell in drafting.plan.cells
    ]
    agreed = sum(opinion.agrees for opinion in opinions.values())
    return Generated(
        out=str(out),
        in_experiment=in_experiment,
        model=generator.name,
        asked=asked,
        drafts=len(drafts),
        plan=cells,
        coverage=sum(cell.written > 0 for cell in cells) / len(cells),
        passages=len(drafting.brief.passages),
        passages_used=len({draft.passage for draft in drafts if draft.passage}),
        duplicates=drafting.duplicates,
        near_copies=drafting.near_copies,
        unusable=len(drafting.unusable),
        agreed=agreed,
        disagreed=len(opinions) - agreed,
        unchecked=len(drafts) - len(opinions),
        spent=generator.spent(),
    )
