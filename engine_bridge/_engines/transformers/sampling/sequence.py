"""The state of one request on the worker thread."""

import dataclasses
import itertools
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
from promptwire.engine_bridge._engines.transformers.sampling.processors import Processors
from promptwire.engine_bridge._engines.transformers.sampling.tokens import (
    Beams,
    Token,
    top_logprobs,
)
from promptwire.engine_bridge._protocol import (
    EngineOutput,
    EngineRequest,
    FinishReason,
    Likelihood,
    LogprobsMode,
)
from promptwire.inputs import (
    EMBEDDING_ID,
    EngineError,
    InputError,
    decoder_side,
    ids_of,
    prompt_side,
)

_LOGPROB_ROWS = 256  # how many positions' distributions are in memory at once
_ARRIVALS = itertools.count()


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Sequence:
    """One reply in progress: its request, its ids so far, and how the next id is chosen.

    It holds no KV states, so it can continue from new ones. It is created on the event loop. After
    that it belongs to the worker thread, and the event loop only sets `ended`, to abort it.
    """

    request: EngineRequest
    network: Network
    media: PromptMedia
    send: Callable[[EngineOutput | list[Likelihood] | Exception], None]
    extra: ExtraArgs
    grammar: Grammar | None
    logprobs_mode: LogprobsMode
    max_beam_tokens: int
    continuations: list[list[int]]
    """If there are any, they are scored, and nothing is sampled."""

    def __post_init__(self) -> None:
        self.num_beams = self.extra.get("num_beams", 1)
        self.inputs = decoder_side(self.request.inputs)
        self.ids = list(ids_of(self.inputs))
        """The prompt and the reply so far."""
        self.ids[0] = self.extra.get("decoder_start_token_id", self.ids[0])
        self.prompt_length = len(self.ids)
        source = prompt_side(self.request.inputs)
        self._encoder_length = 0 if source is self.inputs else len(ids_of(source))
        self.arrival = next(_ARRIVALS)
        self.deadline = time.monotonic() + self.extra.get("max_time", math.inf)
        self.version: str | None = None
        """The version of the weights that it is running on."""
        self.beams = Beams()
        self.cached_tokens = 0
        self.ended = False
        self.isolated = False
        """Whether it must run alone, because it was in a batch that failed."""
        self.prompt_awaited = False
        """Whether another sequence is waiting to reuse the KV states of this prompt."""
        self.prompt_logprobs: list[float | None] = [None]
        self.prompt_top: list[dict[int, float] | None] = [None]
        self._unsent: list[Token] = []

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
        return self._prompt_key + ids_key(self.reply)

    @cached_property
    def _prompt_key(self) -> bytes:
        return prompt_key(self.inputs, self.network.identity)

    @cached_property
    def custom_positions(self) -> Tensor | None:
        return self.network.custom_positions(self.ids[: self.prompt_length], self.media.tensors)

    @property
    def reply(self) -> list[int]:
        return self.ids[self.prompt_length :]

    def kv_tokens(self, more: int) -> int:
        """The positions that all its beams hold, after up to `more` further ids."""
        reply = len(self.ids) - self.prompt_length + self.beams.length
        reply = min(reply + more, self.request.max_tokens)
        return self.num_beams * (self._encoder_length + self.prompt_length + reply)

    def check_beam_tokens(self, more: int) -> None:
        if (tokens := self.kv_tokens(more)) > self.max_beam_tokens:
            raise InputError(
                f"{self.num_beams} beams would hold {tokens:,} tokens, but "
                f"engine_options.max_beam_tokens is {self.max_beam_tokens:,}; "
                "use fewer beams or tokens, or raise that limit"
            )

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
    def processors(self) -> Processors:
        return Processors(self.request, self.extra, self.network.device)

    @cached_property
    def _allowed_ids(self) -> Tensor:
        return self.network.tensor(self.request.params.allowed_token_ids)

    @property
    def changes_scores(self) -> bool:
        """Whether the next id may be another than the likeliest."""
        params, processors = self.request.params, self.processors
        has_processors = processors.before_filters or processors.after_filters
        return bool(
            params.temperature or params.allowed_token_ids or self.grammar or has_processors
        )

    @property
    def draws(self) -> bool:
        """Whether the next id is drawn at random."""
        return bool(self.request.params.temperature) and not self._must_stop

    @property
    def _must_stop(self) -> bool:
        """Whether only a stop id can follow, whatever `min_tokens` and the other parameters say."""
        return self.grammar is not None and self.grammar.complete

    def before_filters(self, scores: Tensor, replies: list[list[int]] | None = None) -> Tensor:
        """Apply the grammar, bans and penalties to a row for each reply. This may change them."""
        if self.grammar is not None:
            scores = self.grammar.masked(scores[0])[None]
        if self.request.params.allowed_token_ids:
            allowed = scores[:, self._allowed_ids]
            scores.fill_(-math.inf)[:, self._allowed_ids] = allowed
        if self._must_stop or not (processors := self.processors.before_filters):
            return scores
        return self.processors.apply(processors, replies or [self.reply], scores)

    def after_filters(self, scores: Tensor, replies: list[list[int]] | None = None) -> Tensor:
        if self._must_stop or not (processors := self.processors.after_filters):
            return scores
        return self.processors.apply(processors, replies or [self.reply], scores)

    def append(self, token: Token) -> None:
        """Add a sampled id, which may end the reply."""
        reason: FinishReason | None = None
        if token.id in self.request.params.stop_token_ids or (
            self.grammar is not None and self.grammar.consume(token.id)
        ):
            reason = "stop"
        elif (
            len(self.ids) + 1 - self.prompt_length >= self.request.max_tokens
            or time.monotonic() > self.deadline
        ):
            reason = "length"
        self.extend([token], reason)

    def extend(self, tokens: list[Token], reason: FinishReason | None) -> None:
        """Add ids to the reply. They are sent at once only if somebody reads the stream."""
        self.ids += [token.id for token in tokens]
        self._unsent += tokens
        if reason is not None:
            self.finish(self._output(reason))
        elif self.request.streaming:
            self.send(self._output(None))

    def _output(self, reason: FinishReason | None) -> EngineOutput:
        params, tokens, self._unsent = self.request.params, self._unsent, []
        is_first = len(self.ids) - len(tokens) == self.prompt_length
        prompt = is_first and params.prompt_logprobs is not None
        return EngineOutput(
            token_ids=[token.id for token in tokens],
            logprobs=None if params.logprobs is None else [token.logprob for token in tokens],
            top_logprobs=[token.top for token in tokens] if params.logprobs else None,
            finish_reason=reason,
            cached_tokens=self.cached_tokens if is_first else None,
            prompt_logprobs=self.prompt_logprobs if prompt else None,
            prompt_top_logprobs=self.prompt_top if prompt and params.prompt_logprobs else None,
            policy_versions=[token.version for token in tokens],
        )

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

    def invalid_logits(self) -> Exception:
        """The error for logits that are not numbers."""
        if self.inputs["type"] == "embeds" or self.request.params.lora_adapter:
            cause = "prompt_embeds" if self.inputs["type"] == "embeds" else "lora_adapter"
            return InputError(f"the model's logits are not numbers; check the values of {cause}")
        return EngineError("the model's logits are not numbers; try dtype='float32'")

    def finish(self, result: EngineOutput | list[Likelihood] | Exception) -> None:
        """Send the last result, unless the sequence has ended."""
        if not self.ended:
            self.ended = True
            self.send(result)

    def fail(self, error: Exception) -> None:
        self.finish(error)
