"""Connects DSPy's MIPROv2 to promptvet. `miprov2.py` imports this file only when that strategy runs.

MIPROv2 optimises a DSPy program, so the prompt is presented as a stand-in program with one predictor for each prompt
part. That program never calls a model. Each candidate's instructions and demos (few-shot examples) are copied out of it
and scored through a `PeerRun` (see `peer.py`), so the user's agent never sees DSPy.
"""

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
from promptvet_metrics.records import as_text

# DSPy's default limit, both for bootstrapped demos (the agent's own passing answers) and for labelled demos.
MAX_EXAMPLES = 4
# Given to DSPy in place of an empty or failed reply. As an instruction, it means "leave the part unchanged".
NO_REPLY = "(no reply)"
# DSPy strips a leading label, such as "Instruction:", from a new instruction, and would take the start of front matter
# or a docstring's "Args:" for one. This invisible character at both ends of a text prevents that.
SHIELD = "\u2063"


def optimise(peer: PeerRun, learning: Sequence[Case], preset: str) -> None:
    """Runs DSPy's MIPROv2 with one of its presets. Every candidate that it tries becomes a trial of the `peer`."""
    optimiser = _Optimiser(peer, learning, preset)
    with _quiet(), dspy.context(adapter=_RequirementsAdapter(optimiser.requirements, bool(peer.task.origins))):
        optimiser.compile(
            optimiser.program,
            trainset=[_dspy_example(case) for case in learning],
            valset=[_dspy_example(case).copy(id=case.id) for case in peer.validation],
            # The program-aware proposer would read the stand-in program's source, which says nothing about the agent.
            program_aware_proposer=False,
        )


def _dspy_example(case: Case) -> Any:
    answer = "" if case.expected is None else as_text(case.expected)
    return dspy.Example(input=case.text, answer=answer).with_inputs("input")


@contextmanager
def _quiet() -> Iterator[None]:
    """Keeps DSPy's and Optuna's logs and warnings off the terminal."""
    logger = logging.getLogger("dspy")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="dspy|optuna")
            yield
    finally:
        logger.setLevel(level)


class _PromptProgram(dspy.Module):  # type: ignore[misc]
    """The stand-in program. DSPy runs it only to bootstrap demos, and gets the `passing` answers, keyed by input."""

    def __init__(self, instructions: Sequence[str], passing: dict[str, str]) -> None:
        self.parts = [dspy.Predict(dspy.Signature("input -> answer", instruction)) for instruction in instructions]
        self.passing = passing

    def forward(self, input: str) -> Any:
        """Returns the known answer, or "" if the baseline failed, and adds it to DSPy's trace for each predictor."""
        prediction = dspy.Prediction(answer=self.passing.get(input, ""))
        dspy.settings.trace.extend((part, {"input": input}, prediction) for part in self.parts)
        return prediction


class _Optimiser(dspy.MIPROv2):  # type: ignore[misc]
    """MIPROv2, with promptvet's scoring in place of DSPy's evaluator."""

    def __init__(self, peer: PeerRun, learning: Sequence[Case], preset: str) -> None:
        task = peer.task
        self._peer = peer
        self._validation_by_id = {case.id: case for case in peer.validation}

        pool = example_pool(task, peer.scorer.trials)
        self._examples_by_input = {case.text: pool[case.id] for case in learning if case.id in pool}
        baseline_results = peer.scorer.baseline.evaluation.results
        passing = {
            text: example.answer
            for text, example in self._examples_by_input.items()
            if baseline_results[example.case.id].passed
        }
        self.program = _PromptProgram([part.instruction for part in peer.open_parts.values()], passing)

        # DSPy tidies an instruction's white space, and an untouched part must stay as it was written.
        tidied = [predictor.signature.instructions for predictor in self.program.parts]
        self._tidied_instructions = dict(zip(peer.open_parts, tidied, strict=True))
        self.requirements = {text: peer.requirements(name) for name, text in self._tidied_instructions.items()}

        can_show_examples = self._examples_by_input and task.parts.answering()
        max_examples = min(MAX_EXAMPLES, task.settings.examples) if can_show_examples else 0
        proposer = dspy.LM("local/proposer", engine=_ProposerEngine(peer), cache=False, num_retries=0)
        super().__init__(
            metric=lambda example, prediction, trace=None: bool(prediction.answer),
            prompt_model=proposer,
            task_model=proposer,
            max_bootstrapped_demos=max_examples,
            max_labeled_demos=max_examples,
            auto=preset,
            # Optuna accepts only unsigned 32-bit seeds.
            seed=task.settings.seed % 2**32,
        )

    def _bootstrap_fewshot_examples(self, *arguments: Any, **options: Any) -> Any:
        # DSPy prints its progress here.
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            return super()._bootstrap_fewshot_examples(*arguments, **options)

    def _optimize_prompt_parameters(self, program: Any, instructions: Any, demos: Any, _: Any, *rest: Any) -> Any:
        """Overrides DSPy's search step, only to replace its fourth argument, the evaluator, with `_evaluate`."""
        return super()._optimize_prompt_parameters(program, instructions, demos, self._evaluate, *rest)

    def _evaluate(self, program: Any, devset: Sequence[Any], **_: Any) -> Any:
        """Scores one of DSPy's candidate programs as a trial, in per cent. One that a guard refuses scores 0."""
        peer = self._peer
        instructions = {}
        examples = {}
        for (name, original), predictor in zip(peer.open_parts.items(), program.parts, strict=True):
            text = predictor.signature.instructions.replace(SHIELD, "")
            is_untouched = text in (self._tidied_instructions[name], NO_REPLY)
            instructions[name] = original.instruction if is_untouched else text
            if name in peer.task.parts.answering():
                inputs = [demo.input for demo in predictor.demos if demo.input in self._examples_by_input]
                examples[name] = [self._examples_by_input[shown] for shown in inputs]
        trial = peer.trial(instructions, examples)
        scores = peer.scores(trial, [self._validation_by_id[row.id] for row in devset]) if trial else [0]
        return dspy.Prediction(score=round(100 * fmean(scores), 2), results=[])


class _ProposerEngine:
    """A DSPy engine that sends each request to promptvet's proposer model."""

    def __init__(self, peer: PeerRun) -> None:
        self._peer = peer

    def __deepcopy__(self, memo: Any) -> "_ProposerEngine":
        # DSPy copies its models, and every copy must spend the same budget.
        return self

    def complete(self, request: Any) -> Any:
        text = self._peer.ask(request_kwargs(request, "chat")["messages"]).strip() or NO_REPLY
        return Response(
            id=None, model=request.model, message=Message.assistant(text), finish_reason="stop", usage=Usage()
        )


class _RequirementsAdapter(dspy.XMLAdapter):  # type: ignore[misc]
    """DSPy's XML adapter, with two changes.

    `format` appends promptvet's constraints to each request for a new instruction. `parse` accepts a reply that lacks
    the expected XML tags, and uses its whole text for every output field. With `shields`, it also puts `SHIELD` around
    a new instruction.
    """

    def __init__(self, requirements_by_instruction: dict[str, str], shields: bool) -> None:
        super().__init__()
        self._shields = shields
        self._requirements = requirements_by_instruction

    def format(self, signature: Any, demos: Any, inputs: dict[str, Any]) -> Any:
        if requirements := self._requirements.get(inputs.get("basic_instruction", "")):
            signature = signature.with_instructions(f"{signature.instructions}\n\n{requirements}")
        return super().format(signature, demos, inputs)

    def parse(self, signature: Any, completion: str) -> Any:
        try:
            outputs = super().parse(signature, completion)
        except AdapterParseError:
            text = re.sub(f"</?({'|'.join(signature.output_fields)})>", "", completion)
            outputs = dict.fromkeys(signature.output_fields, text.strip() or NO_REPLY)
        if self._shields and "proposed_instruction" in outputs:
            outputs["proposed_instruction"] = f"{SHIELD}{outputs['proposed_instruction']}{SHIELD}"
        return outputs
