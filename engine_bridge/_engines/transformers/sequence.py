"""One request as the worker holds it: its ids so far, and how the next is chosen."""

import math
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.transformers.grammar import Grammar
from promptwire.engine_bridge._engines.transformers.media import Media
from promptwire.engine_bridge._engines.transformers.network import Network
from promptwire.engine_bridge._engines.transformers.prefix_cache import ids_key, prompt_key
from promptwire.engine_bridge._engines.transformers.processors import Processor, build_processors
from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest, FinishReason
from promptwire.inputs import EMBEDDING_ID, EngineError, InputError, decoder_side, ids_of

_LOGPROB_ROWS = 256  # how many positions' distributions are in memory at once


class Sequence:
    """Made on the event loop, which from then on only sets `ended`."""

    def __init__(
        self,
        request: EngineRequest,
        network: Network,
        media: Media,
        extra: Mapping[str, Any],
        grammar: Grammar | None,
        send: Callable[[EngineOutput | Exception], None],
    ) -> None:
        self.request = request
        self.network = network
        self.extra = extra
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
        self.suspect = False
        """It was in a batch that failed, so it runs alone."""
        self.awaited = False
        """Another sequence waits to reuse its prompt's states."""
        self.prompt_logprobs: list[float | None] = [None]
        self.prompt_top: list[dict[int, float] | None] = [None]

    @property
    def started(self) -> bool:
        return len(self.ids) > self.prompt_length

    @property
    def needs_prompt_logits(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self.started

    @property
    def key(self) -> bytes:
        return self._prompt_key + ids_key(self.ids[self.prompt_length :])

    @cached_property
    def _prompt_key(self) -> bytes:
        return prompt_key(self.inputs, self.network.identity)

    @cached_property
    def own_positions(self) -> Tensor | None:
        return self.network.own_positions(self.ids[: self.prompt_length], self.media.tensors)

    @cached_property
    def history(self) -> Tensor:
        """The prompt's ids as the processors see them."""
        prompt = self.ids[: self.prompt_length]
        return self.network.tensor([[token for token in prompt if token != EMBEDDING_ID]])

    @property
    def seed(self) -> int | None:
        """The `n` replies of a beam search come from one search, which has the first one's seed."""
        seed = self.request.params.seed
        index = self.request.index if self.extra.get("num_beams", 1) > 1 else 0
        return None if seed is None else (seed - index) % 2**63

    @cached_property
    def generator(self) -> torch.Generator:
        generator = torch.Generator(self.network.device)
        return generator.manual_seed(generator.seed() if self.seed is None else self.seed)

    @cached_property
    def _processors(self) -> list[Processor]:
        return build_processors(self.request, self.extra, self.network.device)

    def processed(self, replies: list[list[int]], scores: Tensor) -> Tensor:
        """`scores`, a row for each reply, after this request's processors."""
        if self._processors:
            tail = self.network.tensor(replies)
            ids = torch.cat([self.history.expand(len(tail), -1), tail], dim=1)
            scores = scores.clone()
            for processor in self._processors:
                scores = processor(ids, scores)
        return scores

    def choose(self, logits: Tensor, likeliest: int) -> int:
        """The next id, from one row of raw logits. `likeliest` is -1 if they hold a NaN."""
        if likeliest < 0 and not self.extra.get("remove_invalid_values"):
            raise EngineError("the model's logits are not numbers; try dtype='float32'")
        params = self.request.params
        if not (params.temperature or self._processors or self._grammar):
            return likeliest
        if self._grammar is not None:
            logits = self._grammar.masked(logits)
            if self._grammar.complete:  # Only a stop id can follow, whatever min_tokens says.
                return int(logits.argmax())
        scores = self.processed([self.ids[self.prompt_length :]], logits[None])
        # An extreme penalty overflows to infinity, of which softmax would make a NaN.
        scores = scores.nan_to_num(nan=-math.inf, neginf=-math.inf)
        if scores.max() == -math.inf:
            raise InputError("the request's bans and constraints leave no token to sample")
        if params.temperature:
            # What torch.multinomial draws, without its assertion that would poison a GPU.
            probabilities = scores.softmax(-1)
            noise = torch.empty_like(probabilities).exponential_(generator=self.generator)
            scores = probabilities / noise.clamp_(min=torch.finfo(noise.dtype).tiny)
        return int(scores.argmax())

    def append(self, token: int, logprobs: Tensor | None) -> None:
        """Add a sampled id and send it. `logprobs` is the raw distribution, if it was asked for."""
        reason: FinishReason | None = None
        if token in self.request.params.stop_token_ids or (
            self._grammar is not None and self._grammar.ends_with(token)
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
        """Take the logits of the prompt's positions from `start` on."""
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
    """Give each sequence its next id. One that cannot be sampled fails alone."""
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
