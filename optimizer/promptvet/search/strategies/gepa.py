"""The `gepa` strategy, which runs the GEPA optimiser from its authors' `gepa` package.

GEPA has an LLM reflect on a few cases at a time to rewrite an instruction, and picks each parent from a Pareto front.
The settings are those of `dspy.GEPA`: three cases for each reflection, and merges. As DSPy advises, it reflects on most
of the train cases and validates on few: the native strategy's blind ones. All model calls and scoring go through a
`PeerRun` (see `peer.py`).
"""

import logging
import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from promptvet.search.proposers.case_evidence import CaseEvidence
from promptvet.search.proposers.pictures import illustrated
from promptvet.search.proposers.replies import unwrapped
from promptvet.search.recipe import Trial
from promptvet.search.sampling import Opening
from promptvet.search.scorer import Scorer
from promptvet.search.strategies.peer import Peer, PeerRun
from promptvet.search.strategy import Choice
from promptvet.search.task import BYTES_PER_TOKEN, Task
from promptvet_metrics import Case

# The number of cases in one reflection, and the most cases in the validation set.
MINIBATCH = 3
MAX_VALIDATION = 35
# A step that yields no new candidate (an idle step) may make no call, so the budget alone would not end the search.
MAX_IDLE_STEPS = 30
# Below any real score, so that GEPA accepts no refused candidate, even on a tie.
REFUSED_SCORE = -1.0
# The start of a Markdown code fence, with its language.
_FIRST_FENCE = re.compile(r"^```(\w*)", re.M)


class Gepa(Peer):
    """The `gepa` strategy."""

    opening = Opening(readable=0, blind=MAX_VALIDATION)
    quotes_cases = True

    def min_scorings(self, cases: int, variants: int) -> int:
        """Returns the cost of two reflections, and of one candidate on every case."""
        return 2 * (1 + MINIBATCH) + cases + MINIBATCH

    def run(self, task: Task, scorer: Scorer) -> Choice:
        """Runs GEPA until it is idle or the budget ends, and returns its choice."""
        validation = task.split.blind[:MAX_VALIDATION] or task.split.readable[:MAX_VALIDATION]
        learning = task.split.readable + task.split.blind[MAX_VALIDATION:]
        peer = PeerRun(task, scorer, validation, min_seen=len(validation))
        return peer.search(lambda: _GepaAdapter(peer).optimise(learning))


class _GepaAdapter:
    """The adapter, logger and stop condition that `gepa.optimize` calls back. GEPA dictates the signatures."""

    # None tells GEPA to use its built-in reflection step.
    propose_new_texts = None

    def __init__(self, peer: PeerRun) -> None:
        self._peer = peer
        self._trials_at_last_step = 0
        self._idle_steps = 0
        self._reflecting_on = ""
        self._reflected_cases: list[Case] = []

    def optimise(self, learning: list[Case]) -> None:
        """Runs GEPA. Every candidate that it tries is recorded as a trial."""
        import gepa
        from gepa.strategies.instruction_proposal import InstructionProposalSignature

        peer = self._peer
        request = InstructionProposalSignature.default_prompt_template
        gepa.optimize(
            seed_candidate={name: part.instruction for name, part in peer.open_parts.items()},
            trainset=learning,
            valset=list(peer.validation),
            adapter=self,
            reflection_lm=self._reflect,
            reflection_prompt_template={name: f"{request}\n\n{peer.requirements(name)}" for name in peer.open_parts},
            reflection_minibatch_size=MINIBATCH,
            use_merge=True,
            stop_callbacks=self._is_idle,
            logger=self,
            seed=peer.task.settings.seed,
        )

    def evaluate(self, batch: list[Case], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        """Scores a candidate, given as instructions by part name. GEPA passes the trajectories back for reflection."""
        from gepa import EvaluationBatch

        trial = self._peer.trial(candidate, examples={})
        scores = self._peer.scores(trial, batch) if trial else [REFUSED_SCORE] * len(batch)
        trajectories = [(trial, case) for case in batch] if capture_traces else None
        return EvaluationBatch(outputs=[None] * len(batch), scores=scores, trajectories=trajectories)

    def make_reflective_dataset(
        self, candidate: dict[str, str], eval_batch: Any, components_to_update: list[str]
    ) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """Returns the cases to reflect on, which are the same for every part."""
        self._reflecting_on = components_to_update[0]
        self._reflected_cases = [case for _, case in eval_batch.trajectories]
        records = [
            {"Input, response and feedback": self._feedback(trial, case)} for trial, case in eval_batch.trajectories
        ]
        return dict.fromkeys(components_to_update, records)

    def log(self, message: str) -> None:
        """Keeps GEPA's progress off the terminal."""
        logging.getLogger(__name__).debug("%s", message)

    def _feedback(self, trial: Trial, case: Case) -> str:
        """Returns a case and the trial's result on it, in the format that the native strategy uses."""
        task = self._peer.task
        if trial.evaluation.results[case.id].error:
            # The cause is left out, since a traceback quotes the source of the agent or of a metric.
            return f"input: {case.text}\nerror: the case could not be scored"
        evidence = CaseEvidence(task, [case], trial.evaluation, task.proposer_tokens * BYTES_PER_TOKEN // 2)
        return "".join(evidence.groups(1, Random(0)))

    def _reflect(self, prompt: Any) -> str:
        """Asks the proposer model, and returns its reply inside a Markdown code fence.

        GEPA takes the text between the outermost fences as the new instruction. If an unfenced reply contained a fenced
        sample of JSON, GEPA would keep only that sample. So a reply is wrapped unless its first fence is for plain
        text.
        """
        reply = self._peer.ask(
            illustrated([{"role": "user", "content": prompt}], self._reflected_cases, self._peer.task)
        )
        part = self._peer.open_parts[self._reflecting_on]
        if part.origin:
            # A skill's file or a docstring may have fences of any kind in it.
            return f"```\n{unwrapped(reply, part.instruction, is_tagged=False)}\n```"
        fence = _FIRST_FENCE.search(reply)
        if fence and fence[1] in ("", "text", "markdown", "md"):
            return reply
        return f"```\n{reply}\n```"

    def _is_idle(self, gepa_state: Any) -> bool:
        """Returns whether `MAX_IDLE_STEPS` steps in a row have made no new trial. GEPA calls this at every step."""
        trials = len(self._peer.scorer.trials)
        self._idle_steps = self._idle_steps + 1 if trials == self._trials_at_last_step else 0
        self._trials_at_last_step = trials
        return self._idle_steps >= MAX_IDLE_STEPS
