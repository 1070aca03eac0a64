"""Takes chat requests from many threads, and answers them in batches."""

import atexit
import logging
import threading
import time
from functools import cache, partial
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from promptvet.errors import CaseError, EvaluationError
from promptvet.hashing import digest
from promptvet.models.backend import max_tokens
from promptvet.models.local import weights
from promptvet.models.local.generation import Generator, Job, shared_length
from promptvet.results.reasons import reason
from promptvet_metrics.records import Message, Transcript

log = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 256
GATHER_SECONDS = 0.02
MOST_PACKED_TOKENS = 2048
# What decoding one batch costs, in the prompt tokens that could be read in the same time.
DECODING_COST = 100

_loading = threading.Lock()
# One model computes at a time, since each uses every core.
processor = threading.Lock()
# Python aborts if it exits while a thread is inside torch.
atexit.register(processor.acquire)


def local_model(name: str) -> "LocalModel":
    """Loaded once, though several runs in one process ask at the same time."""
    with _loading:
        return _loaded(name)


@cache
def _loaded(name: str) -> "LocalModel":
    log.info(reason("warning.loading", model=name))
    try:
        return LocalModel(*weights.load(name))
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise EvaluationError(f"cannot be loaded: {cause} Give a Hugging Face chat model or its folder.") from None


def next_batch(waiting: list[Job]) -> list[Job]:
    """The oldest job, with those others that make the work per job least."""
    first = waiting[0]
    shared = {job: shared_length(first.prompt, job.prompt) for job in waiting}
    jobs = sorted(waiting, key=lambda job: -shared[job])
    costs, total = {}, 0
    for count, job in enumerate(jobs, 1):
        total += len(job.prompt)
        packed = total - count * shared[job]
        if packed > MOST_PACKED_TOKENS:
            break
        costs[count] = (shared[job] + packed + DECODING_COST) / count
    return jobs[: min(costs, key=costs.__getitem__)]


class LocalModel:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError("it has no chat template.")
        self._tokenizer = tokenizer
        self._generator = Generator(model)
        self._window = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._waiting: list[Job] = []
        self._arrival = threading.Condition()
        threading.Thread(target=self._serve, daemon=True).start()

    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        stop = params.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop

        def has_ended(reply: list[int]) -> bool:
            return reply[-1] in self._ends or any(each in self._decode(reply) for each in stops)

        seed = int(digest([messages, params, attempt], 15), 16)
        with self._arrival:
            prompt = self._encode(messages, params.get("chat_template_kwargs") or {})
            limit = min(max_tokens(params) or DEFAULT_MAX_TOKENS, self._window - len(prompt))
            job = Job(prompt, limit, has_ended, _sampling(params), torch.Generator().manual_seed(seed))
            self._waiting.append(job)
            self._arrival.notify()
        truncated = job.done.result()
        text = self._decode(job.reply)
        for each in stops:
            text = text.partition(each)[0]
        return Transcript(text, input_tokens=len(prompt), output_tokens=len(job.reply), truncated=truncated)

    def _encode(self, messages: list[Message], switches: Any) -> list[int]:
        if not isinstance(switches, dict):
            raise EvaluationError("`chat_template_kwargs` must be a mapping, such as {enable_thinking: false}.")
        try:
            prompt: list[int] = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, **switches
            )
        except (TemplateError, TypeError) as error:
            raise CaseError(f"the model's chat template refuses these messages: {error}") from None
        if len(prompt) >= self._window:
            raise CaseError(f"the prompt has {len(prompt)} tokens, and the model reads at most {self._window}")
        return prompt

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _serve(self) -> None:
        while True:
            with self._arrival:
                self._arrival.wait_for(lambda: self._waiting)
            with processor:
                batch = self._gather()
                try:
                    self._generator.run(batch, partial(self._refill, max(len(job.prompt) for job in batch)))
                except Exception as error:
                    for job in batch:
                        if not job.done.done():
                            job.done.set_exception(EvaluationError(f"failed to generate: {error}"))

    def _refill(self, longest: int, prefix: list[int], packed_tokens: int) -> list[Job]:
        """A prompt much longer than the batch's own may have a long prefix, which a new batch would share."""
        joining = []
        with self._arrival:
            for job in self._waiting:
                own = len(job.prompt) - len(prefix)
                fits = 0 < own <= min(MOST_PACKED_TOKENS - packed_tokens, 2 * (longest - len(prefix)))
                if fits and job.prompt[: len(prefix)] == prefix:
                    joining.append(job)
                    packed_tokens += own
            self._waiting = [job for job in self._waiting if job not in joining]
        return joining

    def _gather(self) -> list[Job]:
        """Waits until requests stop arriving: the threads that the last batch freed are sending theirs."""
        count = 0
        while count < (count := len(self._waiting)):
            time.sleep(GATHER_SECONDS)
        with self._arrival:
            batch = next_batch(self._waiting)
            self._waiting = [job for job in self._waiting if job not in batch]
        return batch


def _sampling(params: dict[str, Any]) -> LogitsProcessorList | None:
    if not params.get("temperature"):
        return None
    try:
        steps = [TemperatureLogitsWarper(float(params["temperature"]))]
        steps += [TopKLogitsWarper(params["top_k"])] if params.get("top_k") else []
        return LogitsProcessorList([*steps, TopPLogitsWarper(params.get("top_p", 1))])
    except (TypeError, ValueError) as error:
        raise EvaluationError(f"a parameter is wrong: {error}") from None
