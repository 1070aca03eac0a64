"""DSPy's GEPA and MIPROv2, on the arena's models and metrics."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from random import Random

import dspy
from arena import Arena, Best
from dspy.adapters.base import Prompt
from dspy.clients.lm15_boundary import request_kwargs
from dspy.lm15 import Message, Response, Usage
from dspy.teleprompt.gepa import InstructionProposer
from dspy.utils.callback import BaseCallback
from dspy.utils.exceptions import AdapterParseError

from promptvet.stats.sampling import stratified
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import as_text

# Room for the field names that DSPy's own adapters make the model write.
FORMAT_TOKENS = 24
GEPA_MINIBATCH = 8
GEPA_VALIDATION = 35
MIPRO_CANDIDATES = 12
MIPRO_INSTRUCTIONS = 4
MIPRO_BOOTSTRAPPED = 2
LEAD_IN = re.compile(r"\A[^:\n]*\binstruction\b[^:\n]*:\s+", re.IGNORECASE)


class PlainAdapter(dspy.Adapter):
    """The instruction, the demos as chat turns, and the input, with no markup: the form that promptvet sends.

    On tuning cases, a small model scored better with it than with DSPy's chat and XML formats.
    """

    def format(self, signature, demos, inputs) -> Prompt:
        turns = [turn for each in demos for turn in (Message.user(each["text"]), Message.assistant(each["answer"]))]
        return Prompt(system=signature.instructions, messages=(*turns, Message.user(inputs["text"])))

    def parse(self, signature, completion: str) -> dict:
        return {"answer": completion}


class ForgivingAdapter(dspy.XMLAdapter):
    """A proposer's reply without the tags is taken whole, as promptvet takes it. An unclosed tag is dropped."""

    def parse(self, signature, completion: str) -> dict:
        try:
            return super().parse(signature, completion)
        except AdapterParseError:
            text = re.sub(f"</?({'|'.join(signature.output_fields)})>", "", completion)
            return dict.fromkeys(signature.output_fields, text.strip())


class ReflectionAdapter(dspy.Adapter):
    """GEPA's own request, in plain lines. Shown tags, a small proposer copies them and drops the instruction."""

    def format(self, signature, demos, inputs) -> Prompt:
        parts = [
            f"Input: {each['Inputs']['text']}\n"
            f"Response: {each['Generated Outputs']['answer']}\n"
            f"Feedback: {each['Feedback']}"
            for each in inputs["examples_with_feedback"]
        ]
        parts.append(f"The assistant's instruction was:\n{inputs['current_instruction']}")
        parts.append("Write an improved version of that instruction. Reply with the instruction alone.")
        return Prompt(system=signature.instructions, messages=(Message.user("\n\n".join(parts)),))

    def parse(self, signature, completion: str) -> dict:
        return {"new_instruction": LEAD_IN.sub("", completion)}


ADAPTERS = {"plain": PlainAdapter, "chat": dspy.ChatAdapter, "xml": dspy.XMLAdapter, "json": dspy.JSONAdapter}


@dataclass
class Engine:
    reply: Callable[[list[dict]], str]

    def complete(self, request) -> Response:
        message = Message.assistant(self.reply(request_kwargs(request, "chat")["messages"]).strip() or "(nothing)")
        return Response(id=None, model=request.model, message=message, finish_reason="stop", usage=Usage())


def language_model(reply: Callable[[list[dict]], str]) -> dspy.LM:
    return dspy.LM("local/arena", engine=Engine(reply), cache=False, num_retries=0)


class Student(dspy.Module):
    def __init__(self, instruction: str, adapter: str) -> None:
        self.predict = dspy.Predict(dspy.Signature("text -> answer", instruction))
        self.adapter = adapter

    def forward(self, text: str) -> dspy.Prediction:
        with dspy.context(adapter=ADAPTERS[self.adapter]()):
            return self.predict(text=text)


@dataclass
class Peer:
    arena: Arena
    adapter: str
    calls: int
    seed: int

    def gepa(self) -> list[Best]:
        history, examples = [], self._examples()

        def is_spent(state) -> bool:
            scores = state.program_full_scores_val_set
            (instruction,) = state.program_candidates[scores.index(max(scores))].values()
            history.append(self.best(Student(instruction, self.adapter)))
            return self.arena.calls >= self.calls

        def metric(gold, prediction, *_) -> dspy.Prediction:
            score, feedback = self.arena.grade(gold.case, prediction.answer)
            return dspy.Prediction(score=score, feedback=feedback)

        with self._running():
            dspy.GEPA(
                metric,
                # Requests that it repeats cost it nothing, so `is_spent` is the real limit.
                max_metric_calls=3 * self.calls,
                reflection_lm=language_model(self.arena.propose),
                reflection_minibatch_size=GEPA_MINIBATCH,
                instruction_proposer=InstructionProposer(adapter=ReflectionAdapter()),
                add_format_failure_as_feedback=True,
                seed=self.seed,
                gepa_kwargs={"stop_callbacks": is_spent},
            ).compile(self._student(), trainset=examples, valset=examples[:GEPA_VALIDATION])
        return history

    def mipro(self) -> list[Best]:
        examples, trials = self._examples(), _Trials(self)
        with self._running(), dspy.context(callbacks=[trials]):
            optimizer = dspy.MIPROv2(
                lambda gold, prediction, trace=None: self.arena.grade(gold.case, prediction.answer)[0],
                prompt_model=language_model(self.arena.propose),
                max_bootstrapped_demos=MIPRO_BOOTSTRAPPED,
                max_labeled_demos=self.arena.setup.settings.search.examples,
                metric_threshold=1,
                auto=None,
                num_candidates=MIPRO_CANDIDATES,
                seed=self.seed,
            )
            optimizer.num_instruct_candidates = MIPRO_INSTRUCTIONS
            optimizer.compile(
                self._student(),
                trainset=examples,
                valset=examples,
                num_trials=3 * self.calls // len(examples),
                minibatch=False,
                program_aware_proposer=False,
                data_aware_proposer=False,
            )
        return trials.history

    def best(self, student: Student) -> Best:
        program = partial(self._answer, student.deepcopy(), language_model(self._reply))
        return Best(self.arena.calls, program, student.predict.signature.instructions, len(student.predict.demos))

    def _student(self) -> Student:
        return Student(self.arena.instruction, self.adapter)

    def _reply(self, messages: list[dict]) -> str:
        return self.arena.answer(messages, 0 if self.adapter == "plain" else FORMAT_TOKENS)

    def _answer(self, student: Student, model: dspy.LM, case: Case) -> str:
        try:
            with dspy.context(lm=model):
                return student(text=case.text).answer
        except AdapterParseError as error:
            return error.lm_response

    def _examples(self) -> list[dspy.Example]:
        """In an order whose every stretch is label-balanced."""
        train = self.arena.setup.cases.train
        labels = labels_of(train)
        order = stratified(train, lambda case: labels[case.id], Random(self.seed))
        return [dspy.Example(text=c.text, answer=as_text(c.expected), case=c).with_inputs("text") for c in order]

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Past its calls, a peer gets empty replies, and what it finds then is not counted."""
        logging.getLogger("dspy").setLevel(logging.CRITICAL)
        model = language_model(lambda messages: self._reply(messages) if self.arena.calls <= self.calls else "")
        threads = self.arena.setup.settings.run.concurrency
        with dspy.context(lm=model, adapter=ForgivingAdapter(), num_threads=threads, max_errors=self.calls * 10):
            yield


class _Trials(BaseCallback):
    """MIPROv2 hands over the first of its best-scoring programs."""

    def __init__(self, peer: Peer) -> None:
        self.history: list[Best] = []
        self._peer = peer
        self._score = -1.0

    def on_evaluate_start(self, call_id, instance, inputs) -> None:
        self._program = inputs["program"]

    def on_evaluate_end(self, call_id, outputs, exception=None) -> None:
        if outputs and outputs.score > self._score:
            self._score = outputs.score
            self.history.append(self._peer.best(self._program))
