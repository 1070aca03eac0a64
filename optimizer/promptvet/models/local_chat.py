"""`local/NAME`: a Hugging Face chat model, run in this process on batches of requests."""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count, takewhile
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    DynamicLayer,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.utils.logging import disable_progress_bar

from promptvet.errors import CaseError, EvaluationError
from promptvet.hashing import digest
from promptvet.models.backend import max_tokens
from promptvet.notices import Notice
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message


class _Prepacked(torch.nn.Module):
    """A linear layer whose weights oneDNN lays out once, not on each call. That matters for short inputs.

    These operators are private. In bfloat16 the public ways, a plain `Linear` and `torch.utils.mkldnn`, take 1.2 to
    1.9 times as long. In float32 there is little between them.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.bias = linear.bias

    def forward(self, inputs: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def load(name: str) -> tuple[Any, Any]:
    """Returns the tokenizer and the model, downloading them on first use."""
    disable_progress_bar()
    processor = torch.cpu.get_capabilities()
    # Emulated bfloat16 is several times slower than float32.
    dtype = torch.bfloat16 if processor.get("avx512_bf16") else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    if processor.get("avx2") and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        for path in [path for path, module in model.named_modules() if type(module) is torch.nn.Linear]:
            model.set_submodule(path, _Prepacked(model.get_submodule(path)))
    return tokenizer, model


# Generates replies to several prompts that start alike, in one pass over the weights per token.
#
# The prompts are packed into a single sequence: the shared prefix once, then each prompt's own
# tokens. An attention mask lets a token see the prefix and its own prompt only. Nothing is padded,
# and the prefix's keys and values are neither computed nor stored twice. When replies are long, one
# that ends gives its place to a waiting prompt, so that no pass over the weights serves a lone straggler.

SHARED = -1
PREFIX_CACHE_BYTES = 2**30
# Short replies end at about the same time, and a new batch can share a longer prefix.
REFILL_AFTER_STEPS = 16

Layers = list[tuple[torch.Tensor, torch.Tensor]]


@dataclass(eq=False)
class DecodeJob:
    """One prompt, and the reply as it grows. `done` says whether the token limit cut it short."""

    prompt: list[int]
    max_tokens: int
    has_ended: Callable[[list[int]], bool]
    sampling: LogitsProcessorList | None
    generator: torch.Generator
    reply: list[int] = field(default_factory=list)
    done: Future[bool] = field(default_factory=Future)

    def advance(self, logits: torch.Tensor) -> None:
        if self.sampling is None:
            token = logits.argmax()
        else:
            scores = self.sampling(torch.tensor([self.reply]), logits.float()[None])[0]
            token = torch.multinomial(scores.softmax(-1), 1, generator=self.generator)
        self.reply.append(int(token))
        ended = self.has_ended(self.reply)
        if ended or len(self.reply) >= self.max_tokens:
            self.done.set_result(not ended)


Refill = Callable[[list[int], int], list[DecodeJob]]
"""Given a batch's prefix and how many other tokens it holds, takes waiting jobs that can join it."""


def shared_length(*prompts: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False)))


def _keep_only(cache: DynamicCache, owners: torch.Tensor, wanted: list[int]) -> torch.Tensor:
    kept = torch.isin(owners, torch.tensor(wanted))
    if not kept.all():
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    return owners[kept]


class BatchDecoder:
    """Runs jobs on one model, and remembers recent prefixes. For one thread at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._prefixes: dict[tuple[int, ...], Layers] = {}
        # Sliding windows and recurrent layers ignore a packed sequence's mask.
        self._can_pack = all(type(each) is DynamicLayer for each in DynamicCache(config=model.config).layers)

    @torch.inference_mode()
    def run(self, jobs: list[DecodeJob], refill: Refill = lambda prefix, packed_tokens: []) -> None:
        """Jobs that join are added to `jobs`."""
        if self._can_pack:
            self._run_packed(jobs, refill)
        else:
            for job in jobs:
                self._run_alone(job)

    def _run_alone(self, job: DecodeJob) -> None:
        cache, tokens = DynamicCache(config=self._model.config), job.prompt
        while not job.done.done():
            job.advance(self._forward(tokens, cache, logits_to_keep=1)[0])
            tokens = job.reply[-1:]

    def _run_packed(self, jobs: list[DecodeJob], refill: Refill) -> None:
        start = shared_length(*(job.prompt[:-1] for job in jobs))
        cache = self._prefix_cache(tuple(jobs[0].prompt[:start]))
        owners = torch.full((start,), SHARED)
        unread = {index: job.prompt[start:] for index, job in enumerate(jobs)}
        for step in count(1):
            tokens, new_owners, ends = [], [], []
            positions: list[int] = []
            for index, own in unread.items():
                length = len(jobs[index].prompt) + len(jobs[index].reply)
                tokens += own
                new_owners += [index] * len(own)
                positions += range(length - len(own), length)
                ends.append(len(tokens) - 1)
            owners = torch.cat([owners, torch.tensor(new_owners)])
            logits = self._forward(
                tokens,
                cache,
                attention_mask=self._mask(owners, len(tokens)),
                position_ids=torch.tensor([positions]),
                logits_to_keep=torch.tensor(ends),
            )
            for index, row in zip(unread, logits, strict=True):
                jobs[index].advance(row)
            unread = {index: jobs[index].reply[-1:] for index in unread if not jobs[index].done.done()}
            if not unread:
                return
            if step >= REFILL_AFTER_STEPS:
                owners = _keep_only(cache, owners, [SHARED, *unread])
                for job in refill(jobs[0].prompt[:start], len(owners) - start):
                    unread[len(jobs)] = job.prompt[start:]
                    jobs.append(job)

    def _mask(self, owners: torch.Tensor, new: int) -> torch.Tensor:
        """For each of the last `new` tokens, hides later tokens and other prompts' tokens."""
        visible = ((owners == SHARED) | (owners == owners[-new:, None])).tril(len(owners) - new)
        mask = torch.zeros(visible.shape, dtype=self._model.dtype)
        return mask.masked_fill(~visible, torch.finfo(mask.dtype).min)[None, None]

    def _prefix_cache(self, prefix: tuple[int, ...]) -> DynamicCache:
        """Computes only the part of `prefix` that no remembered prefix starts with."""
        cache = DynamicCache(config=self._model.config)
        nearest = max(self._prefixes, key=lambda known: shared_length(known, prefix), default=())
        if reused := shared_length(nearest, prefix):
            self._prefixes[nearest] = self._prefixes.pop(nearest)
            for index, (keys, values) in enumerate(self._prefixes[nearest]):
                cache.update(keys[:, :, :reused], values[:, :, :reused], index)
        if reused < len(prefix):
            self._forward(prefix[reused:], cache, logits_to_keep=1)
            self._remember(prefix, [(layer.keys, layer.values) for layer in cache.layers])
        return cache

    def _remember(self, prefix: tuple[int, ...], layers: Layers) -> None:
        self._prefixes[prefix] = layers
        token_bytes = sum(keys.nbytes + values.nbytes for keys, values in layers) // len(prefix)
        while len(self._prefixes) > 1 and sum(map(len, self._prefixes)) * token_bytes > PREFIX_CACHE_BYTES:
            del self._prefixes[next(iter(self._prefixes))]

    def _forward(self, tokens: Sequence[int], cache: DynamicCache, **options: Any) -> torch.Tensor:
        output = self._model(torch.tensor([tokens]), cache=cache, use_cache=True, **options)
        logits: torch.Tensor = output.logits[0]
        return logits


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
    log.info(Notice("warning.loading", model=name))
    try:
        return LocalModel(*load(name))
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise EvaluationError(f"cannot be loaded: {cause} Give a Hugging Face chat model or its folder.") from None


def next_batch(waiting: list[DecodeJob]) -> list[DecodeJob]:
    """The oldest job, with those others that make the work per job least."""
    first = waiting[0]
    shared = {job: shared_length(first.prompt, job.prompt) for job in waiting}
    jobs = sorted(waiting, key=lambda job: -shared[job])
    costs, total = {}, 0
    for size, job in enumerate(jobs, 1):
        total += len(job.prompt)
        packed = total - size * shared[job]
        if packed > MOST_PACKED_TOKENS:
            break
        costs[size] = (shared[job] + packed + DECODING_COST) / size
    return jobs[: min(costs, key=costs.__getitem__)]


class LocalModel:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError("it has no chat template.")
        self._tokenizer = tokenizer
        self._generator = BatchDecoder(model)
        self._window = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._waiting: list[DecodeJob] = []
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
            job = DecodeJob(prompt, limit, has_ended, _sampling(params), torch.Generator().manual_seed(seed))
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

    def _refill(self, longest: int, prefix: list[int], packed_tokens: int) -> list[DecodeJob]:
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

    def _gather(self) -> list[DecodeJob]:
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
