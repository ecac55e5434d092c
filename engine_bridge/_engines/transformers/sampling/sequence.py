"""The state of one request on the worker thread, and the choice of its next token."""

import math
import time
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.transformers.cache import ids_key, prompt_key
from promptwire.engine_bridge._engines.transformers.capabilities import ExtraArgs
from promptwire.engine_bridge._engines.transformers.model import Network, PromptMedia
from promptwire.engine_bridge._engines.transformers.sampling.grammar import Grammar
from promptwire.engine_bridge._engines.transformers.sampling.processors import (
    Processor,
    build_processors,
)
from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest, FinishReason
from promptwire.inputs import EMBEDDING_ID, EngineError, InputError, decoder_side, ids_of

_LOGPROB_ROWS = 256  # how many positions' distributions are in memory at once


class Sequence:
    """One reply in progress: its request, its ids so far, and how the next id is chosen.

    It is created on the event loop. After that it belongs to the worker thread, and the event loop
    only sets `ended`, to abort it.
    """

    def __init__(
        self,
        request: EngineRequest,
        network: Network,
        media: PromptMedia,
        extra: ExtraArgs,
        grammar: Grammar | None,
        send: Callable[[EngineOutput | Exception], None],
    ) -> None:
        self.request = request
        self.network = network
        self.extra = extra
        self.num_beams = extra.get("num_beams", 1)
        self._grammar = grammar
        self._send = send
        self.inputs = decoder_side(request.inputs)
        self.ids = list(ids_of(self.inputs))
        """The prompt and the reply so far."""
        self.ids[0] = extra.get("decoder_start_token_id", self.ids[0])
        self.prompt_length = len(self.ids)
        self.media = media
        self.deadline = time.monotonic() + extra.get("max_time", math.inf)
        self.cached_tokens = 0
        self.ended = False
        self.isolated = False
        """Whether it must run alone, because it was in a batch that failed."""
        self.prompt_awaited = False
        """Whether another sequence is waiting to reuse the KV states of this prompt."""
        self.prompt_logprobs: list[float | None] = [None]
        self.prompt_top: list[dict[int, float] | None] = [None]

    @property
    def started(self) -> bool:
        """Whether the reply has its first token."""
        return len(self.ids) > self.prompt_length

    @property
    def needs_prompt_logits(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self.started

    @property
    def key(self) -> bytes:
        """The key of its ids so far in the prefix cache."""
        return self._prompt_key + ids_key(self.ids[self.prompt_length :])

    @cached_property
    def _prompt_key(self) -> bytes:
        return prompt_key(self.inputs, self.network.identity)

    @cached_property
    def custom_positions(self) -> Tensor | None:
        return self.network.custom_positions(self.ids[: self.prompt_length], self.media.tensors)

    @cached_property
    def history(self) -> Tensor:
        """The prompt's ids for the logits processors, without the embedding rows."""
        prompt = self.ids[: self.prompt_length]
        return self.network.tensor([[token for token in prompt if token != EMBEDDING_ID]])

    @property
    def seed(self) -> int | None:
        """The seed. The `n` replies of one beam search all use the seed of the first."""
        seed = self.request.params.seed
        index = self.request.index if self.num_beams > 1 else 0
        return None if seed is None else (seed - index) % 2**63

    @cached_property
    def generator(self) -> torch.Generator:
        generator = torch.Generator(self.network.device)
        return generator.manual_seed(generator.seed() if self.seed is None else self.seed)

    @cached_property
    def _processors(self) -> list[Processor]:
        return build_processors(self.request, self.extra, self.network.device)

    def apply_processors(self, replies: list[list[int]], scores: Tensor) -> Tensor:
        """Apply the request's logits processors to `scores`, which has a row for each reply."""
        if self._processors:
            tail = self.network.tensor(replies)
            ids = torch.cat([self.history.expand(len(tail), -1), tail], dim=1)
            scores = scores.clone()
            for processor in self._processors:
                scores = processor(ids, scores)
        return scores

    def choose(self, logits: Tensor, likeliest: int) -> int:
        """Choose the next id from raw logits. `likeliest` is their argmax, or -1 if not finite."""
        if likeliest < 0 and not self.extra.get("remove_invalid_values"):
            raise EngineError("the model's logits are not numbers; try dtype='float32'")
        params = self.request.params
        if not (params.temperature or self._processors or self._grammar):
            return likeliest
        if self._grammar is not None:
            logits = self._grammar.masked(logits)
            if self._grammar.complete:  # Only a stop id can follow, whatever min_tokens says.
                return int(logits.argmax())
        scores = self.apply_processors([self.ids[self.prompt_length :]], logits[None])
        # An extreme penalty overflows to infinity, which softmax would turn into a NaN.
        scores = scores.nan_to_num(nan=-math.inf, neginf=-math.inf)
        if scores.max() == -math.inf:
            raise InputError("the request's bans and constraints leave no token to sample")
        if params.temperature:
            # The same draw as torch.multinomial, without its assertion, which can disable a GPU.
            probabilities = scores.softmax(-1)
            noise = torch.empty_like(probabilities).exponential_(generator=self.generator)
            scores = probabilities / noise.clamp_(min=torch.finfo(noise.dtype).tiny)
        return int(scores.argmax())

    def append(self, token: int, logprobs: Tensor | None) -> None:
        """Add a sampled id and send it. `logprobs` is the raw distribution, if it was asked for."""
        reason: FinishReason | None = None
        if token in self.request.params.stop_token_ids or (
            self._grammar is not None and self._grammar.consume(token)
        ):
            reason = "stop"
        elif (
            len(self.ids) + 1 - self.prompt_length >= self.request.max_tokens
            or time.monotonic() > self.deadline
        ):
            reason = "length"
        if logprobs is None:
            self.extend([token], [], [], reason)
        else:
            top = top_logprobs(logprobs[None], self.request.params.logprobs)
            self.extend([token], [float(logprobs[token])], top, reason)

    def extend(
        self,
        tokens: list[int],
        logprobs: list[float],
        top: list[dict[int, float]],
        reason: FinishReason | None,
    ) -> None:
        """Add ids to the reply, and send them as one output."""
        params = self.request.params
        prompt = self.needs_prompt_logits
        self._send(
            EngineOutput(
                token_ids=tokens,
                logprobs=None if params.logprobs is None else logprobs,
                top_logprobs=top if params.logprobs else None,
                finish_reason=reason,
                cached_tokens=None if self.started else self.cached_tokens,
                prompt_logprobs=self.prompt_logprobs if prompt else None,
                prompt_top_logprobs=self.prompt_top if prompt and params.prompt_logprobs else None,
            )
        )
        self.ids += tokens
        if reason is not None:
            self.ended = True

    def record_prompt(self, start: int, logits: Tensor) -> None:
        """Record the prompt logprobs, given the logits of the positions from `start` on."""
        del self.prompt_logprobs[start + 1 :], self.prompt_top[start + 1 :]
        following = self.ids[start + 1 : start + 1 + len(logits)]
        for first in range(0, len(following), _LOGPROB_ROWS):
            tokens = following[first : first + _LOGPROB_ROWS]
            logprobs = logits[first : first + len(tokens)].float().log_softmax(-1)
            index = torch.tensor(tokens, device=logprobs.device).clamp(min=0)
            values = logprobs.gather(1, index[:, None])[:, 0].tolist()
            tops = top_logprobs(logprobs, self.request.params.prompt_logprobs)
            for token, value, top in zip(tokens, values, tops, strict=True):
                self.prompt_logprobs.append(None if token == EMBEDDING_ID else value)
                self.prompt_top.append(None if token == EMBEDDING_ID else top)

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self.ended = True
            self._send(error)


def top_logprobs(logprobs: Tensor, count: int | None) -> list[dict[int, float]]:
    if not count:
        return [{} for _ in range(len(logprobs))]
    values, tokens = logprobs.topk(min(count, logprobs.shape[1]))
    rows = zip(tokens.tolist(), values.tolist(), strict=True)
    return [dict(zip(*row, strict=True)) for row in rows]


def sample(sequences: list[Sequence], logits: Tensor) -> None:
    """Give each sequence its next id. An error in one sequence does not affect the others."""
    logits = logits.to(sequences[0].network.device, torch.float32)
    best, likeliest = logits.max(-1)
    tokens = likeliest.masked_fill(~best.isfinite(), -1).tolist()
    wanted = [sequence.request.params.logprobs is not None for sequence in sequences]
    logprobs = logits.log_softmax(-1) if any(wanted) else logits
    for row, sequence in enumerate(sequences):
        try:
            token = sequence.choose(logits[row], tokens[row])
            sequence.append(token, logprobs[row] if wanted[row] else None)
        except Exception as error:
            sequence.fail(error)
