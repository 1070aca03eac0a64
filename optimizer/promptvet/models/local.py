"""Back ends for `local/NAME` models: Hugging Face models that run on the CPU, in this process.

`routing` imports this file only when such a model is used. It has three parts: `LocalModel` queues chat requests from
many threads, `BatchDecoder` generates their replies together, and `LocalEmbedder` serves embedding models.

A job is one request's prompt with its growing reply. An evaluation's prompts usually begin with the same system prompt.
That common run of tokens is the prefix, and its attention keys and values (the KV cache) are computed once.
"""

import atexit
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from semantic_text_splitter import TextSplitter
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
from promptvet.models.backend import Embeddings, max_tokens
from promptvet.notices import Notice, kind_of
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message, digest, text_in, wrap_in_list

log = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 256
# A batch starts once no new request has arrived for this long.
GATHER_SECONDS = 0.02
# The most tokens that a batch may hold, not counting its prefix.
MAX_PACKED_TOKENS = 2048
# The time that generating one batch's replies takes, as the number of prompt tokens that could be read in that time.
DECODING_COST = 100
PREFIX_CACHE_BYTES = 2**30
# Waiting jobs join a running batch only after this many tokens. Short replies end at about the same time, so it is
# better to let the batch end: a new batch can share a longer prefix.
REFILL_AFTER_STEPS = 16
# Each token in a batch has an "owner": the index of its job, or SHARED if it belongs to the prefix.
SHARED = -1

Layers = list[tuple[torch.Tensor, torch.Tensor]]
"""The attention keys and values of a prefix, for each layer."""

Refill = Callable[[list[int], int], list["DecodeJob"]]
"""Given a batch's prefix and how many other tokens it holds, takes waiting jobs that can join it."""

_loading = threading.Lock()
# One model computes at a time, since each uses every core.
_computing = threading.Lock()
# Python aborts if it exits while a thread is inside torch.
atexit.register(_computing.acquire)


def local_model(name: str) -> "LocalModel":
    """Returns a chat model, which is loaded once for the whole process. Raises EvaluationError if it cannot be."""
    with _loading:
        return _loaded_chat_model(name)


@cache
def _loaded_chat_model(name: str) -> "LocalModel":
    log.info(Notice("warning.loading", model=name))
    try:
        return LocalModel(*load(name))
    except (OSError, ValueError) as error:
        cause = str(error) if kind_of(str(error)) else str(error).splitlines()[0]
        raise EvaluationError(Notice("call.no_chat_model", cause=cause)) from None


def load(name: str) -> tuple[Any, Any]:
    """Returns the tokenizer and the model, downloading them on first use."""
    disable_progress_bar()
    capabilities = torch.cpu.get_capabilities()
    # Emulated bfloat16 is several times slower than float32.
    dtype = torch.bfloat16 if capabilities.get("avx512_bf16") else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    if capabilities.get("avx2") and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        for path in [path for path, module in model.named_modules() if type(module) is torch.nn.Linear]:
            model.set_submodule(path, _Prepacked(model.get_submodule(path)))
    return tokenizer, model


class _Prepacked(torch.nn.Module):
    """A linear layer whose weights oneDNN reorders once, and not on each call. That matters for short inputs.

    It uses private torch operators. In bfloat16 the public alternatives, a plain `Linear` and `torch.utils.mkldnn`,
    take 1.2 to 1.9 times as long. In float32 they are about as fast.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.bias = linear.bias

    def forward(self, inputs: torch.Tensor) -> Any:
        """Applies the layer."""
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


class LocalModel:
    """The back end for a chat model. Callers queue their requests, and one thread decodes them in batches."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError(Notice("call.no_template"))
        self._tokenizer = tokenizer
        self._decoder = BatchDecoder(model)
        self._context_tokens = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
        self._end_tokens = {tokenizer.eos_token_id, *wrap_in_list(model.generation_config.eos_token_id)}
        self._waiting: list[DecodeJob] = []
        self._arrival = threading.Condition()
        threading.Thread(target=self._serve, daemon=True).start()

    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        """Waits for the reply. Sampling is seeded by the request and the attempt, so that a run can be repeated."""
        stop = params.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop

        def has_ended(reply: list[int]) -> bool:
            return reply[-1] in self._end_tokens or any(stop_text in self._decode(reply) for stop_text in stops)

        # 15 hexadecimal digits fit in torch's 64-bit seed.
        seed = int(digest([messages, params, attempt], 15), 16)
        with self._arrival:
            prompt = self._encode(messages, params.get("chat_template_kwargs") or {})
            limit = min(max_tokens(params) or DEFAULT_MAX_TOKENS, self._context_tokens - len(prompt))
            job = DecodeJob(prompt, limit, has_ended, _sampling(params), torch.Generator().manual_seed(seed))
            self._waiting.append(job)
            self._arrival.notify()
        truncated = job.done.result()
        text = self._decode(job.reply)
        for stop_text in stops:
            text = text.partition(stop_text)[0]
        return Transcript(text, input_tokens=len(prompt), output_tokens=len(job.reply), truncated=truncated)

    def _encode(self, messages: list[Message], template_options: Any) -> list[int]:
        if not isinstance(template_options, dict):
            raise EvaluationError(Notice("call.template_options"))
        messages = [_with_joined_parts(message) for message in messages]
        try:
            prompt: list[int] = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, **template_options
            )
        except (TemplateError, TypeError) as error:
            raise CaseError(Notice("call.template_refuses", cause=error)) from None
        if len(prompt) >= self._context_tokens:
            raise CaseError(Notice("call.too_long", tokens=len(prompt), most=self._context_tokens))
        return prompt

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _serve(self) -> None:
        """Decodes batches for ever, on the background thread. An exception fails the unfinished jobs of its batch."""
        while True:
            with self._arrival:
                self._arrival.wait_for(lambda: self._waiting)
            with _computing:
                batch = self._gather()
                try:
                    self._decoder.run(batch, partial(self._refill, max(len(job.prompt) for job in batch)))
                except Exception as error:
                    for job in batch:
                        if not job.done.done():
                            job.done.set_exception(EvaluationError(Notice("call.not_generated", cause=error)))

    def _refill(self, longest: int, prefix: list[int], packed_tokens: int) -> list["DecodeJob"]:
        """Removes and returns the waiting jobs that can join a running batch.

        A job can join if it starts with the batch's `prefix` and fits beside the batch's `packed_tokens`. `longest` is
        the length of the batch's longest prompt. A job with over twice as many tokens after the prefix is left to wait,
        since it may have a long prefix that a new batch would share.
        """
        joining = []
        with self._arrival:
            for job in self._waiting:
                new_tokens = len(job.prompt) - len(prefix)
                fits = 0 < new_tokens <= min(MAX_PACKED_TOKENS - packed_tokens, 2 * (longest - len(prefix)))
                if fits and job.prompt[: len(prefix)] == prefix:
                    joining.append(job)
                    packed_tokens += new_tokens
            self._waiting = [job for job in self._waiting if job not in joining]
        return joining

    def _gather(self) -> list["DecodeJob"]:
        """Takes the next batch once requests stop arriving, as the last batch's callers are about to send more."""
        seen = 0
        while seen < len(self._waiting):
            seen = len(self._waiting)
            time.sleep(GATHER_SECONDS)
        with self._arrival:
            batch = next_batch(self._waiting)
            self._waiting = [job for job in self._waiting if job not in batch]
        return batch


def _sampling(params: dict[str, Any]) -> LogitsProcessorList | None:
    """Returns the steps that shape the next token's distribution, or None for greedy decoding."""
    if not params.get("temperature"):
        return None
    try:
        steps: list[Any] = [TemperatureLogitsWarper(float(params["temperature"]))]
        if params.get("top_k"):
            steps.append(TopKLogitsWarper(params["top_k"]))
        return LogitsProcessorList([*steps, TopPLogitsWarper(params.get("top_p", 1))])
    except (TypeError, ValueError) as error:
        raise EvaluationError(Notice("call.wrong_parameter", cause=error)) from None


@dataclass(eq=False)
class DecodeJob:
    """One prompt, and its reply as it grows. The result of `done` is whether the token limit cut the reply short."""

    prompt: list[int]
    max_tokens: int
    has_ended: Callable[[list[int]], bool]
    sampling: LogitsProcessorList | None
    generator: torch.Generator
    reply: list[int] = field(default_factory=list)
    done: Future[bool] = field(default_factory=Future)

    def advance(self, logits: torch.Tensor) -> None:
        """Adds the next token to the reply, and sets `done` if it is the last."""
        if self.sampling is None:
            token = logits.argmax()
        else:
            scores = self.sampling(torch.tensor([self.reply]), logits.float()[None])[0]
            token = torch.multinomial(scores.softmax(-1), 1, generator=self.generator)
        self.reply.append(int(token))
        ended = self.has_ended(self.reply)
        if ended or len(self.reply) >= self.max_tokens:
            self.done.set_result(not ended)


def next_batch(waiting: list[DecodeJob]) -> list[DecodeJob]:
    """Returns the oldest waiting job, together with the other jobs that minimise the work per job.

    Jobs are added in order of how long a prefix they share with the oldest. Each one spreads the fixed costs (the
    prefix and the decoding) more thinly, but may shorten the prefix that the whole batch shares.
    """
    first = waiting[0]
    shared = {job: shared_length(first.prompt, job.prompt) for job in waiting}
    jobs = sorted(waiting, key=lambda job: -shared[job])
    cost_per_job = {}
    total = 0
    for size, job in enumerate(jobs, 1):
        total += len(job.prompt)
        packed = total - size * shared[job]
        if packed > MAX_PACKED_TOKENS:
            break
        cost_per_job[size] = (shared[job] + packed + DECODING_COST) / size
    return jobs[: min(cost_per_job, key=lambda size: cost_per_job[size])]


class BatchDecoder:
    """Generates replies to several prompts with a common prefix, in one forward pass for each token.

    The prompts are packed into a single sequence: the prefix once, and then the rest of each prompt. An attention mask
    lets a token see only the prefix and its own job. For the prompts "A B C" and "A B D E":

        tokens     A       B       C  D  E
        owners     SHARED  SHARED  0  1  1
        positions  0       1       2  2  3

    Nothing is padded, and the prefix's keys and values are neither computed nor stored twice. When replies are long, a
    finished job gives its place to a waiting one, so that forward passes are not spent on a single slow job.

    The decoder caches recent prefixes between batches. It is not thread-safe.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._prefixes: dict[tuple[int, ...], Layers] = {}
        # Sliding windows and recurrent layers ignore a packed sequence's mask.
        self._can_pack = all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)

    @torch.inference_mode()
    def run(self, jobs: list[DecodeJob], refill: Refill = lambda prefix, packed_tokens: []) -> None:
        """Decodes until every job is done. Those that join through `refill` are added to `jobs`."""
        if self._can_pack:
            self._run_packed(jobs, refill)
        else:
            for job in jobs:
                self._run_alone(job)

    def _run_alone(self, job: DecodeJob) -> None:
        cache = DynamicCache(config=self._model.config)
        tokens = job.prompt
        while not job.done.done():
            job.advance(self._forward(tokens, cache, logits_to_keep=1)[0])
            tokens = job.reply[-1:]

    def _run_packed(self, jobs: list[DecodeJob], refill: Refill) -> None:
        """Decodes the jobs as one sequence. `unread` has each unfinished job's tokens that are not yet in the cache."""
        # A prompt's last token is never part of the prefix, since its logits give the reply's first token.
        prefix_length = shared_length(*(job.prompt[:-1] for job in jobs))
        prefix = jobs[0].prompt[:prefix_length]
        cache = self._prefix_cache(tuple(prefix))
        owners = torch.full((prefix_length,), SHARED)
        unread = {index: job.prompt[prefix_length:] for index, job in enumerate(jobs)}
        for step in itertools.count(1):
            owners = self._step(jobs, unread, cache, owners)
            unread = {index: jobs[index].reply[-1:] for index in unread if not jobs[index].done.done()}
            if not unread:
                return
            if step >= REFILL_AFTER_STEPS:
                owners = _keep_only(cache, owners, [SHARED, *unread])
                for job in refill(prefix, len(owners) - prefix_length):
                    unread[len(jobs)] = job.prompt[prefix_length:]
                    jobs.append(job)

    def _step(
        self, jobs: list[DecodeJob], unread: dict[int, list[int]], cache: DynamicCache, owners: torch.Tensor
    ) -> torch.Tensor:
        """Reads each job's unread tokens in one pass, and adds a token to its reply. Returns every token's owner."""
        tokens: list[int] = []
        new_owners: list[int] = []
        positions: list[int] = []
        last_indexes = []
        for index, job_tokens in unread.items():
            length = len(jobs[index].prompt) + len(jobs[index].reply)
            tokens += job_tokens
            new_owners += [index] * len(job_tokens)
            positions += range(length - len(job_tokens), length)
            last_indexes.append(len(tokens) - 1)
        owners = torch.cat([owners, torch.tensor(new_owners)])
        logits = self._forward(
            tokens,
            cache,
            attention_mask=self._mask(owners, len(tokens)),
            position_ids=torch.tensor([positions]),
            logits_to_keep=torch.tensor(last_indexes),
        )
        for index, row in zip(unread, logits, strict=True):
            jobs[index].advance(row)
        return owners

    def _mask(self, owners: torch.Tensor, new: int) -> torch.Tensor:
        """Returns the mask that hides later tokens, and other prompts' tokens, from each of the last `new` tokens."""
        visible = ((owners == SHARED) | (owners == owners[-new:, None])).tril(len(owners) - new)
        mask = torch.zeros(visible.shape, dtype=self._model.dtype)
        return mask.masked_fill(~visible, torch.finfo(mask.dtype).min)[None, None]

    def _prefix_cache(self, prefix: tuple[int, ...]) -> DynamicCache:
        """Returns a KV cache for `prefix`. Only the tokens after the best match among cached prefixes are computed."""
        cache = DynamicCache(config=self._model.config)
        nearest = max(self._prefixes, key=lambda known: shared_length(known, prefix), default=())
        if reused := shared_length(nearest, prefix):
            # Moved to the end, as the least recently used prefix is the first to be forgotten.
            self._prefixes[nearest] = self._prefixes.pop(nearest)
            for index, (keys, values) in enumerate(self._prefixes[nearest]):
                cache.update(keys[:, :, :reused], values[:, :, :reused], index)
        if reused < len(prefix):
            self._forward(prefix[reused:], cache, logits_to_keep=1)
            self._remember(prefix, [(layer.keys, layer.values) for layer in cache.layers])
        return cache

    def _remember(self, prefix: tuple[int, ...], layers: Layers) -> None:
        """Caches a prefix's keys and values, and evicts the least recently used prefixes beyond PREFIX_CACHE_BYTES."""
        self._prefixes[prefix] = layers
        token_bytes = sum(keys.nbytes + values.nbytes for keys, values in layers) // len(prefix)
        while len(self._prefixes) > 1 and sum(map(len, self._prefixes)) * token_bytes > PREFIX_CACHE_BYTES:
            del self._prefixes[next(iter(self._prefixes))]

    def _forward(self, tokens: Sequence[int], cache: DynamicCache, **options: Any) -> torch.Tensor:
        output = self._model(torch.tensor([tokens]), cache=cache, use_cache=True, **options)
        logits: torch.Tensor = output.logits[0]
        return logits


def shared_length(*prompts: Sequence[int]) -> int:
    """Returns the length of the prefix that all the prompts share."""
    return sum(1 for _ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False)))


def _keep_only(cache: DynamicCache, owners: torch.Tensor, wanted: list[int]) -> torch.Tensor:
    """Drops from the cache the tokens of every owner that is not `wanted`, and returns the owners of the rest."""
    kept = torch.isin(owners, torch.tensor(wanted))
    if not kept.all():
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    return owners[kept]


class LocalEmbedder:
    """The back end for a Sentence Transformers model, which is loaded once for the whole process."""

    def __init__(self, name: str) -> None:
        """Raises EvaluationError if the model cannot be loaded."""
        with _computing:
            self._model = _loaded_embedder(name)
        self._special_tokens: int = self._model.tokenizer.num_special_tokens_to_add()

    def embed(self, texts: list[str], params: dict[str, Any]) -> Embeddings:
        """Returns the texts' vectors. That of a long text is the mean of its windows', weighted by their lengths."""
        with _computing:
            windows_by_text = [self._windows(text) for text in texts]
            windows = list(itertools.chain(*windows_by_text))
            lengths = [self._length(window) for window in windows]
            vectors = self._model.encode(windows, show_progress_bar=False)
        means = []
        for start, end in itertools.pairwise([0, *itertools.accumulate(map(len, windows_by_text))]):
            is_whole = end - start == 1
            means.append(vectors[start] if is_whole else np.average(vectors[start:end], 0, lengths[start:end]))
        return Embeddings.of(means, len(texts), sum(lengths) + len(windows) * self._special_tokens)

    def _windows(self, text: str) -> list[str]:
        """Splits a text, between sentences where it can, into pieces that the model reads whole."""
        capacity = self._model.max_seq_length - self._special_tokens
        if self._length(text) <= capacity:
            return [text]
        return TextSplitter.from_callback(self._length, capacity).chunks(text) or [text]

    def _length(self, text: str) -> int:
        return len(self._model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


@cache
def _loaded_embedder(name: str) -> Any:
    # Imported late, since it takes seconds and a chat model does not need it.
    from sentence_transformers import SentenceTransformer

    log.info(Notice("warning.loading", model=name))
    disable_progress_bar()
    try:
        return SentenceTransformer(name, device="cpu")
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise EvaluationError(Notice("call.no_embedder", cause=cause)) from None


def _with_joined_parts(message: Message) -> Message:
    """Returns a message in text parts as one text. A chat template may print a list as it stands."""
    parts = message.get("content")
    is_text = isinstance(parts, list) and all(isinstance(part, str) or "text" in part for part in parts)
    return {**message, "content": text_in(parts)} if is_text else message
