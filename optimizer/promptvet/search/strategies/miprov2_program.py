"""The prompt as a DSPy program, with a predictor for each part. promptvet scores it, so no agent sees DSPy."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from statistics import fmean
from typing import Any

import dspy
from dspy.clients.lm15_boundary import request_kwargs
from dspy.lm15 import Message, Response, Usage
from dspy.utils.exceptions import AdapterParseError

from promptvet.search.proposers.examples import example_pool
from promptvet.search.strategies.peer import PeerRun
from promptvet_metrics import Case
from promptvet_metrics.values import as_text

# DSPy's default, both for the agent's own passing answers and for labelled cases.
MOST_EXAMPLES = 4
NO_REPLY = "(no reply)"


def optimise(peer: PeerRun, learning: Sequence[Case], preset: str) -> None:
    optimiser = _Optimiser(peer, learning, preset)
    with _quiet(), dspy.context(adapter=_Adapter(optimiser.terms)):
        optimiser.compile(
            optimiser.program,
            trainset=[_example(case) for case in learning],
            valset=[_example(case).copy(id=case.id) for case in peer.validation],
            # It would read this file's source, which says nothing of the agent.
            program_aware_proposer=False,
        )


def _example(case: Case) -> Any:
    answer = "" if case.expected is None else as_text(case.expected)
    return dspy.Example(input=case.text, answer=answer).with_inputs("input")


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("dspy")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="dspy|optuna")
            yield
    finally:
        logger.setLevel(level)


class _Program(dspy.Module):  # type: ignore[misc]
    """DSPy calls it only to collect passing answers, and gets those that the baseline has already given."""

    def __init__(self, instructions: Sequence[str], passing: dict[str, str]) -> None:
        self.parts = [dspy.Predict(dspy.Signature("input -> answer", each)) for each in instructions]
        self.passing = passing

    def forward(self, input: str) -> Any:
        prediction = dspy.Prediction(answer=self.passing.get(input, ""))
        dspy.settings.trace.extend((part, {"input": input}, prediction) for part in self.parts)
        return prediction


class _Optimiser(dspy.MIPROv2):  # type: ignore[misc]
    def __init__(self, peer: PeerRun, learning: Sequence[Case], preset: str) -> None:
        task, outcomes = peer.task, peer.scorer.baseline.evaluation.results
        pool = example_pool(task, peer.scorer.trials)
        self._peer = peer
        self._cases = {case.id: case for case in peer.validation}
        self._examples = {case.text: pool[case.id] for case in learning if case.id in pool}
        passing = {text: each.answer for text, each in self._examples.items() if outcomes[each.case.id].pass_rate == 1}
        self.program = _Program([part.instruction for part in peer.first_parts.values()], passing)
        # DSPy tidies an instruction's white space, and an untouched part must stay as it was written.
        self._tidied = dict(zip(peer.first_parts, (p.signature.instructions for p in self.program.parts), strict=True))
        self.terms = {text: peer.terms(name) for name, text in self._tidied.items()}
        most = min(MOST_EXAMPLES, task.settings.examples) if self._examples and task.parts.answering() else 0
        proposer = dspy.LM("local/proposer", engine=_Engine(peer), cache=False, num_retries=0)
        super().__init__(
            metric=lambda example, prediction, trace=None: bool(prediction.answer),
            prompt_model=proposer,
            task_model=proposer,
            max_bootstrapped_demos=most,
            max_labeled_demos=most,
            auto=preset,
            # Optuna takes no other seeds.
            seed=task.settings.seed % 2**32,
        )

    def _bootstrap_fewshot_examples(self, *arguments: Any, **options: Any) -> Any:
        """It prints its progress."""
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            return super()._bootstrap_fewshot_examples(*arguments, **options)

    def _optimize_prompt_parameters(self, program: Any, instructions: Any, demos: Any, _: Any, *rest: Any) -> Any:
        return super()._optimize_prompt_parameters(program, instructions, demos, self._evaluate, *rest)

    def _evaluate(self, program: Any, devset: Sequence[Any], **_: Any) -> Any:
        peer, instructions, examples = self._peer, {}, {}
        for (name, first), part in zip(peer.first_parts.items(), program.parts, strict=True):
            text = part.signature.instructions
            instructions[name] = first.instruction if text in (self._tidied[name], NO_REPLY) else text
            if name in peer.task.parts.answering():
                examples[name] = [self._examples[each.input] for each in part.demos if each.input in self._examples]
        trial = peer.trial(instructions, examples)
        points = peer.points(trial, [self._cases[each.id] for each in devset]) if trial else [0]
        return dspy.Prediction(score=round(100 * fmean(points), 2), results=[])


class _Engine:
    def __init__(self, peer: PeerRun) -> None:
        self._peer = peer

    def __deepcopy__(self, memo: Any) -> "_Engine":
        return self

    def complete(self, request: Any) -> Any:
        text = self._peer.ask(request_kwargs(request, "chat")["messages"]).strip() or NO_REPLY
        return Response(
            id=None, model=request.model, message=Message.assistant(text), finish_reason="stop", usage=Usage()
        )


class _Adapter(dspy.XMLAdapter):  # type: ignore[misc]
    """Adds promptvet's terms to a request for an instruction, and takes a reply without the tags whole."""

    def __init__(self, terms: dict[str, str]) -> None:
        super().__init__()
        self._terms = terms

    def format(self, signature: Any, demos: Any, inputs: dict[str, Any]) -> Any:
        if terms := self._terms.get(inputs.get("basic_instruction", "")):
            signature = signature.with_instructions(f"{signature.instructions}\n\n{terms}")
        return super().format(signature, demos, inputs)

    def parse(self, signature: Any, completion: str) -> Any:
        try:
            return super().parse(signature, completion)
        except AdapterParseError:
            text = re.sub(f"</?({'|'.join(signature.output_fields)})>", "", completion)
            return dict.fromkeys(signature.output_fields, text.strip() or NO_REPLY)
