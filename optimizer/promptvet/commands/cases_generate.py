"""`cases generate`: drafts cases from the prompt, the train cases so far, and documents."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.cases.appending import new_file
from promptvet.cases.fields import DRAFT, status_of
from promptvet.cases.generation.asking import Generator
from promptvet.cases.generation.brief import Brief, Passage, fields_for, read_passages
from promptvet.cases.generation.drafting import Drafting, Opinion, RowMaker, second_opinions
from promptvet.cases.generation.plan import make_plan
from promptvet.cases.writing import check_writable
from promptvet.config.files import parse_yaml, read_text, write_files
from promptvet.config.loading import Source, read_source
from promptvet.config.prompts import readable
from promptvet.errors import EvaluationError, InputError
from promptvet.notices import Notice
from promptvet.records import Record
from promptvet.results import Spent
from promptvet.runs.journal.store import open_journal
from promptvet.runs.preflight.loading import SoFar, load_so_far
from promptvet.runs.preflight.model_checks import check_generator
from promptvet.runs.session import Watcher
from promptvet_metrics.values import one_line, quote


class PlannedCell(Record, frozen=True):
    """One topic with one kind of input. `about` is what the topic is: a label, rule, tool, veto or slice."""

    topic: str
    about: str
    kind: str
    planned: int
    written: int


class Generated(Record, frozen=True):
    """`coverage` is the share of the plan's cells that have a draft. `in_experiment` says if it reads `out` already.

    `duplicates`, `near_copies` and `unusable` were dropped. The second call `agreed`, `disagreed`, or left `unchecked`.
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


log = logging.getLogger(__name__)

File = str | PathLike[str]
MOST_DRAFTS = 2000
NO_CASES = "no cases yet.jsonl"
# A batch of cases is a long reply, and the usual limit is made for one answer.
TIMEOUT_SECONDS = 600


def generate_cases(
    experiment: File, *, count: int, out: File, docs: File | Sequence[File] = (), watcher: Watcher | None = None
) -> Generated:
    """Writes up to `count` drafts to the new file `out`. `docs` are files, folders or globs.

    Raises EvaluationError, and writes nothing, if the run is cut short. The same call then goes on from the cache.
    """
    if not 1 <= count <= MOST_DRAFTS:
        raise InputError(f"--count: give the number of cases to draft, from 1 to {MOST_DRAFTS:,}.")
    check_writable(path := Path(out))
    so_far = load_so_far(_read_source(Path(experiment)))
    patterns = [str(docs)] if isinstance(docs, (str, PathLike)) else list(map(str, docs))
    cases = so_far.cases
    brief = _brief(so_far, read_passages(patterns, so_far.reads, cases.holdout_and(cases.returning)))
    with open_journal() as journal, closing(Generator(so_far.source, journal, watcher or Watcher())) as generator:
        rows = RowMaker(brief, generator.name)
        plan = make_plan(brief, generator.ask)
        drafting = Drafting(brief, plan, cases.identity, lambda draft: so_far.as_case(rows.plain(draft)))
        drafting.write(count, cases, generator.ask)
        if not drafting.drafts:
            raise EvaluationError(_why_none(drafting, generator.name))
        opinions = second_opinions(drafting.drafts, brief, plan, generator.ask)
    # Again, as the calls may have taken minutes.
    check_writable(path)
    write_files({path: new_file(rows.marked(drafting.drafts, opinions), path, so_far.reader().layout)})
    if len(drafting.drafts) < count:
        log.warning(Notice("generate.too_few", drafts=len(drafting.drafts), asked=count))
    if drafting.unusable:
        log.warning(Notice("generate.unusable", count=len(drafting.unusable), cause=drafting.unusable[0]))
    return _result(drafting, opinions, count, path, so_far.reads(path), generator.name, generator.spent())


def _read_source(experiment: Path) -> Source:
    written = parse_yaml(read_text(experiment), experiment).value
    written = written if isinstance(written, dict) else {}
    has_timeout = isinstance(written.get("run"), dict) and "timeout_s" in written["run"]
    defaults = {"run": {"timeout_s": None if has_timeout else TIMEOUT_SECONDS}}
    source = read_source(experiment, defaults if written.get("cases") else {**defaults, "cases": {"path": NO_CASES}})
    if source.settings.agent.recorded:
        raise InputError(f"{source.place('agent')}: a new case would have no recorded reply. Use a live agent.")
    check_generator(source)
    return source


def _brief(so_far: SoFar, passages: Sequence[Passage]) -> Brief:
    settings, prompts, cases = so_far.source.settings, so_far.baseline.prompts, so_far.cases
    # An approved case that may yet be held out must be no example. A draft is only listed, so that it is not repeated.
    train = [
        each for each in cases.train if each.id not in (cases.returning if status_of(each) == DRAFT else cases.waiting)
    ]
    if not (prompts or passages or train):
        raise InputError(f"{so_far.source.place('prompt')}: there is nothing to draft from. Add it, or give `--docs`.")
    fields = fields_for(settings, cases.identity.prompt_fields, so_far.metrics, train)
    tools = [tool.model_dump(exclude={"python"}, exclude_defaults=True) for tool in settings.agent.tools]
    return Brief(readable(prompts).strip(), tools, so_far.metrics, fields, train, passages, settings.cases.columns)


def _why_none(drafting: Drafting, model: str) -> str:
    if drafting.duplicates or drafting.near_copies:
        cause = "It only repeated cases that you have. Give it `--docs`, or"
    elif drafting.unusable:
        cause = f"The first was dropped: {drafting.unusable[0].rstrip('.')}. Check the prompt and the metrics, or"
    else:
        cause = f"It was asked for JSON, and replied {quote(one_line(drafting.last_reply))}. If that is cut short, "
        cause += "raise its `max_tokens`. Otherwise,"
    return f'Model "{model}" wrote no usable case, so nothing was saved. {cause} name a stronger model in `generator`.'


def _result(
    drafting: Drafting, opinions: Mapping[int, Opinion], asked: int, out: Path, is_read: bool, model: str, spent: Spent
) -> Generated:
    drafts, plan = drafting.drafts, drafting.plan
    planned, written = plan.allot(asked, {}), Counter(each.cell for each in drafts)
    agreed = sum(each.agrees for each in opinions.values())
    return Generated(
        out=str(out),
        in_experiment=is_read,
        model=model,
        asked=asked,
        drafts=len(drafts),
        plan=[
            PlannedCell(topic=c.topic, about=c.about, kind=c.kind, planned=planned.get(c, 0), written=written[c])
            for c in plan.cells
        ],
        coverage=sum(bool(written[cell]) for cell in plan.cells) / len(plan.cells),
        passages=len(drafting.brief.passages),
        passages_used=len({each.passage for each in drafts if each.passage}),
        duplicates=drafting.duplicates,
        near_copies=drafting.near_copies,
        unusable=len(drafting.unusable),
        agreed=agreed,
        disagreed=len(opinions) - agreed,
        unchecked=len(drafts) - len(opinions),
        spent=spent,
    )
