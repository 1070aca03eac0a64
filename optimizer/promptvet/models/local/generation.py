"""Generates replies to several prompts that start alike, in one pass over the weights per token.

The prompts are packed into a single sequence: the shared prefix once, then each prompt's own
tokens. An attention mask lets a token see the prefix and its own prompt only. Nothing is padded,
and the prefix's keys and values are neither computed nor stored twice. When replies are long, one
that ends gives its place to a waiting prompt, so that no pass over the weights serves a lone straggler.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, LogitsProcessorList

SHARED = -1
PREFIX_CACHE_BYTES = 2**30
# Short replies end at about the same time, and a new batch can share a longer prefix.
REFILL_AFTER_STEPS = 16

Layers = list[tuple[torch.Tensor, torch.Tensor]]


@dataclass(eq=False)
class Job:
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


Refill = Callable[[list[int], int], list[Job]]
"""Given a batch's prefix and how many other tokens it holds, takes waiting jobs that can join it."""


def shared_length(*prompts: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False)))


def _keep_only(cache: DynamicCache, owners: torch.Tensor, wanted: list[int]) -> torch.Tensor:
    kept = torch.isin(owners, torch.tensor(wanted))
    if not kept.all():
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    return owners[kept]


class Generator:
    """Runs jobs on one model, and remembers recent prefixes. For one thread at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._prefixes: dict[tuple[int, ...], Layers] = {}
        # Sliding windows and recurrent layers ignore a packed sequence's mask.
        self._can_pack = all(type(each) is DynamicLayer for each in DynamicCache(config=model.config).layers)

    @torch.inference_mode()
    def run(self, jobs: list[Job], refill: Refill = lambda prefix, packed_tokens: []) -> None:
        """Jobs that join are added to `jobs`."""
        if self._can_pack:
            self._run_packed(jobs, refill)
        else:
            for job in jobs:
                self._run_alone(job)

    def _run_alone(self, job: Job) -> None:
        cache, tokens = DynamicCache(config=self._model.config), job.prompt
        while not job.done.done():
            job.advance(self._forward(tokens, cache, logits_to_keep=1)[0])
            tokens = job.reply[-1:]

    def _run_packed(self, jobs: list[Job], refill: Refill) -> None:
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
