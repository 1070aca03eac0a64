"""Asks the proposer model for new instructions, and turns its replies into proposals."""

from collections.abc import Sequence
from dataclasses import dataclass

from promptvet.results.reasons import english
from promptvet.search.guards import objection
from promptvet.search.proposers.context import Context
from promptvet.search.proposers.examples import fitted
from promptvet.search.proposers.rewriting import requests
from promptvet.search.proposers.rewriting.briefing import briefing, constraints
from promptvet.search.proposers.rewriting.evidence import Evidence, as_data
from promptvet.search.proposers.rewriting.fitting import BYTES_PER_TOKEN, clipped, size
from promptvet.search.proposers.rewriting.history import history
from promptvet.search.proposers.rewriting.language import change_of_language
from promptvet.search.proposers.rewriting.replies import UnusableReply, changed_by, findings_in, suspects_in
from promptvet.search.recipe import Part, Recipe
from promptvet.search.task import Task
from promptvet.search.trial import Insight, Proposal
from promptvet_metrics.records import Message, Transcript
from promptvet_metrics.values import as_text, quote

# In a prompt that its owner wrote and that is longer than this, the proposer edits passages.
LONG_CHARS = 1200
# With many long cases in one request the advice turns general, so they are read in groups.
MOST_GROUPS = 8
# A proposer with less room than this gets a sample, as it could not merge the groups' findings.
LEAST_TOKENS_TO_MERGE = 8000
LEAST_TOKENS = 1500
LEAST_CASE_BYTES = 600
WORDING_BYTES = 2000


@dataclass(frozen=True)
class Job:
    """One instruction to be written for the context's parent. With `shorten`, it is to be shorter and no worse."""

    context: Context
    part: str
    most_chars: int
    shorten: bool

    @property
    def current(self) -> Part:
        return self.context.parent.recipe.parts[self.part]


class Writer:
    """Remembers, for one search, the `calls` that it made, its `replies`, and why each `refused` one was."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._tokens = task.proposer_tokens
        self._readings: dict[str, str] = {}
        self.calls = 0
        self.replies = 0
        self.refused: list[str] = []

    def propose(self, contexts: Sequence[Context], shorten: bool, spare_calls: int) -> list[Proposal]:
        """One proposal for each context that has something to improve. `spare_calls` may go on reading in groups."""
        jobs = [job for each in contexts if (job := self._job(each, shorten))]
        for job in jobs:
            self._read_in_groups(job, spare_calls)
        replies = self._first_replies(jobs)
        proposals = [self._proposal(job, reply) for job, reply in zip(jobs, replies, strict=True)]
        faulty = [
            (index, reply)
            for index, reply in enumerate(replies)
            if not proposals[index].recipe and isinstance(reply, Transcript) and reply.output and not reply.truncated
        ]
        again = self._ask([self._repair(jobs[index], reply.output, proposals[index].change) for index, reply in faulty])
        for (index, _), reply in zip(faulty, again, strict=True):
            if (repaired := self._proposal(jobs[index], reply)).recipe:
                proposals[index] = repaired
        self.replies += len(jobs)
        self.refused += [each.change for each in proposals if not each.recipe]
        return proposals

    def _job(self, context: Context, shorten: bool) -> Job | None:
        recipe = context.parent.recipe
        parts = self._task.parts.open if shorten else [part for part, _ in context.blamed()]
        if not parts:
            return None
        name = context.random.choice(parts)
        own = len(recipe.parts[name].instruction_with_rules)
        others = len(recipe.without_examples().candidate.text) - own
        return Job(context, name, own - 1 if shorten else int(context.room_chars()) - others, shorten)

    def _first_replies(self, jobs: Sequence[Job]) -> Sequence[Transcript | str]:
        """If every request fails, they may be too long for this model, so they are made smaller and sent again."""
        while True:
            sent = [self._request(job, index) for index, job in enumerate(jobs)]
            replies = self._ask(sent)
            tokens = max((size(as_text(each)) for each in sent), default=0) // BYTES_PER_TOKEN
            if not all(isinstance(each, str) for each in replies) or min(tokens, self._tokens) <= LEAST_TOKENS:
                return replies
            self._tokens = max(LEAST_TOKENS, min(tokens, self._tokens) // 4)

    def _request(self, job: Job, index: int) -> list[Message]:
        context, room = job.context, self._room(job)
        past = history(context, job.part, self.refused, room // 4)
        readings = clipped(self._readings.get(job.part, ""), room // 3)
        evidence = self._evidence(job, room - size(past, readings))
        is_first = not any(trial.insight for trial in context.trials)
        approaches = requests.FIRST_APPROACHES if is_first else requests.LATER_APPROACHES
        # The number keeps a request from equalling an earlier one, which would get the same cached reply.
        ask = f"This is request {self.replies + index + 1}. "
        ask += requests.SHORTEN if job.shorten else approaches[index % len(approaches)]
        ask += requests.NO_REPEATS if past else ""
        return requests.request(
            f"{ask}\n\n{self._rules(job, is_first)}",
            agent=self._briefing(job),
            overview=evidence.overview(),
            findings_from_other_cases=readings,
            cases="".join(evidence.groups(1, context.random)),
            earlier_attempts=past,
            instruction=job.current.instruction_with_rules,
        )

    def _read_in_groups(self, job: Job, spare_calls: int) -> None:
        """Once for each part, if its cases do not fit one request."""
        if job.part in self._readings or job.shorten or self._tokens < LEAST_TOKENS_TO_MERGE:
            return
        evidence, text = self._evidence(job, self._room(job)), job.current.instruction_with_rules
        groups = [] if evidence.fits else evidence.groups(min(MOST_GROUPS, spare_calls), job.context.random)
        replies = self._ask(
            [
                requests.request(requests.READ, agent=self._briefing(job), cases=each, instruction=text)
                for each in groups
            ]
        )
        self._readings[job.part] = as_data("\n\n".join(each.output for each in replies if isinstance(each, Transcript)))

    def _repair(self, job: Job, reply: str, problem: str) -> list[Message]:
        return requests.request(
            f"{requests.repair(problem)}\n\n{self._rules(job, is_first=True)}",
            agent=self._briefing(job),
            instruction=job.current.instruction_with_rules,
            your_reply=clipped(reply, self._room(job)),
        )

    def _rules(self, job: Job, is_first: bool) -> str:
        is_long = len(Part(self._task.baseline.prompts[job.part]).instruction) > LONG_CHARS
        return f"{constraints(self._task, job.current, job.most_chars)}\n\n{requests.reply_form(is_long, is_first)}"

    def _briefing(self, job: Job) -> str:
        return clipped(briefing(self._task, job.context.parent.recipe, job.part), self._tokens * BYTES_PER_TOKEN // 4)

    def _room(self, job: Job) -> int:
        """For cases, findings and history. The instruction is never cut."""
        taken = size(self._briefing(job), job.current.instruction_with_rules, self._rules(job, False)) + WORDING_BYTES
        return max(LEAST_CASE_BYTES, self._tokens * BYTES_PER_TOKEN - taken)

    def _evidence(self, job: Job, room: int) -> Evidence:
        return Evidence(self._task, job.context.parent.evaluation, room)

    def _ask(self, messages: Sequence[list[Message]]) -> Sequence[Transcript | str]:
        assert self._task.ask_proposer
        self.calls += len(messages)
        return self._task.ask_proposer(messages) if messages else []

    def _proposal(self, job: Job, reply: Transcript | str) -> Proposal:
        if isinstance(reply, str):
            return Proposal(None, english("trial.why_proposer_failed", error=reply))
        if reply.truncated:
            return Proposal(None, english("trial.why_cut_short"))
        try:
            part = changed_by(reply.output, job.current)
        except UnusableReply as error:
            return Proposal(None, str(error))
        recipe = fitted(job.context.parent.recipe.with_part(job.part, part), self._task.max_chars)
        added = part.rules[len(job.current.rules) :] if part.base == job.current.base else ()
        findings = findings_in(reply.output)
        change = f"adds {quote(' '.join(added))}" if added else quote(findings or part.instruction)
        if why := self._objection(job, recipe):
            return Proposal(None, f"{why}: {change}")
        ids = {number: name for name, number in self._task.numbers.items()}
        suspects = {ids[number]: why for number, why in suspects_in(reply.output).items() if number in ids}
        return Proposal(recipe, job.context.describe(job.part, change), Insight(findings, suspects))

    def _objection(self, job: Job, recipe: Recipe) -> str | None:
        """The scorer's guards, and those that apply only to what a model wrote."""
        task, before = self._task, job.current.instruction_with_rules
        if why := objection(task, recipe, tried=()):
            return why
        names = " ".join(as_text(case.expected) for case in task.train if case.expected is not None)
        written = [line for line in recipe.parts[job.part].instruction_with_rules.splitlines() if line not in before]
        if change := change_of_language(before, "\n".join(written), names):
            return english("trial.why_language", change=change)
        named = [each for each in sorted(set(task.labels.values())) if each in job.context.parent.recipe.wording]
        lost = [each for each in named if each not in recipe.wording]
        return english("trial.why_loses_label", label=quote(lost[0])) if job.shorten and lost else None
