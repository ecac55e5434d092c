"""A request's logits processors: those of transformers, except where vLLM's meaning differs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import torch
import transformers as hf
from torch import Tensor

from promptwire.engine_bridge._engines.shared import banned_next
from promptwire.engine_bridge._engines.transformers.capabilities import ExtraArgs
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import EMBEDDING_ID, InputError, decoder_side, ids_of, prompt_side


@dataclasses.dataclass
class History:
    """The ids before the next one, for each row of scores."""

    prompt: Tensor
    """`(1, length)`, without embedding rows."""
    replies: list[list[int]]

    @functools.cached_property
    def ids(self) -> Tensor:
        tail = self.prompt.new_tensor(self.replies)
        return torch.cat([self.prompt.expand(len(tail), -1), tail], dim=1)


Processor: TypeAlias = Callable[[History, Tensor], Tensor]
"""Takes `(rows, vocabulary)` scores and returns new ones. It may change them in place."""

_IdsProcessor: TypeAlias = Callable[..., Tensor]
"""A processor of transformers, which takes `History.ids`."""


class Processors:
    """The processors that a request asks for, apart from those in `filters.py`."""

    def __init__(self, request: EngineRequest, extra: ExtraArgs, device: torch.device) -> None:
        prompt = [t for t in ids_of(decoder_side(request.inputs)) if t != EMBEDDING_ID]
        self._prompt = torch.tensor([prompt], dtype=torch.long, device=device)
        stops = len(request.params.stop_token_ids)
        self.keep = max(2, stops + 1) if extra.get("num_beams", 1) > 1 else 1
        """How many ids a filter must keep. Each beam needs a candidate that is not a stop id."""
        self.before_filters = [
            *_bans_and_penalties(request, extra, device),
            *map(_on_ids, _generation_fields(request, extra, device, len(prompt))),
        ]
        self.after_filters = list(map(_on_ids, _last_fields(request, extra, device, self.keep)))

    def apply(
        self, processors: list[Processor], replies: list[list[int]], scores: Tensor
    ) -> Tensor:
        """Apply one of the two lists to `scores`, which has a row for each reply."""
        history = History(self._prompt, replies)
        try:
            for processor in processors:
                scores = processor(history, scores)
        except (ArithmeticError, LookupError, ValueError) as error:
            raise InputError(f"the request's extra_args cannot be applied: {error}") from error
        return scores


def _on_ids(processor: _IdsProcessor) -> Processor:
    return lambda history, scores: processor(history.ids, scores)


def _bans_and_penalties(
    request: EngineRequest, extra: ExtraArgs, device: torch.device
) -> Iterator[Processor]:
    params = request.params
    if params.logit_bias:
        tokens = torch.tensor(list(params.logit_bias), device=device)
        biases = torch.tensor(list(params.logit_bias.values()), dtype=torch.float32, device=device)
        yield lambda _, scores: scores.index_add_(1, tokens, biases.expand(len(scores), -1))
    if request.bad_words_ids:
        yield partial(_ban_words, request.bad_words_ids)
    prompt_length = len(ids_of(decoder_side(request.inputs)))
    min_tokens = max(params.min_tokens, extra.get("min_length", 0) - prompt_length)
    if min_tokens > 0 and params.stop_token_ids:
        stops = torch.tensor(params.stop_token_ids, device=device)
        yield partial(_ban_stop_ids, stops, min_tokens)
    if (reward := extra.get("encoder_repetition_penalty", 1)) != 1:
        source = _source_ids(request, device, rows=extra.get("num_beams", 1))
        yield _on_ids(hf.EncoderRepetitionPenaltyLogitsProcessor(reward, source))
    window = extra.get("repeat_last_n")
    if params.repetition_penalty != 1 and window != 0:
        penalise: _IdsProcessor = hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
        yield lambda past, scores: penalise(past.ids[:, -min(window or 2**31, 2**31) :], scores)
    if params.presence_penalty or params.frequency_penalty:
        yield partial(_penalise_reply, params.presence_penalty, params.frequency_penalty)


def _generation_fields(
    request: EngineRequest, extra: ExtraArgs, device: torch.device, start: int
) -> Iterator[_IdsProcessor]:
    """The processors for `extra_args`, in the order that `generate` applies them."""
    stops = list(request.params.stop_token_ids)
    if size := extra.get("no_repeat_ngram_size"):
        yield hf.NoRepeatNGramLogitsProcessor(size)
    source_length = len(ids_of(prompt_side(request.inputs)))
    if 0 < (size := extra.get("encoder_no_repeat_ngram_size", 0)) <= source_length:
        yield hf.EncoderNoRepeatNGramLogitsProcessor(size, _source_ids(request, device))
    # `generate` lets the end token through even if it is listed.
    if words := [w for w in extra.get("bad_words_ids", ()) if len(w) > 1 or w[0] not in stops]:
        yield hf.NoBadWordsLogitsProcessor(words)
    if "forced_bos_token_id" in extra:
        yield hf.ForcedBOSTokenLogitsProcessor(extra["forced_bos_token_id"])
    if last := extra.get("forced_eos_token_id"):
        yield hf.ForcedEOSTokenLogitsProcessor(start + request.max_tokens, last, str(device))
    if extra.get("remove_invalid_values"):
        yield hf.InfNanRemoveLogitsProcessor()
    if (decay := extra.get("exponential_decay_length_penalty")) and stops:
        yield hf.ExponentialDecayLengthPenalty(decay, stops, start)
    if tokens := extra.get("suppress_tokens"):
        yield hf.SuppressTokensLogitsProcessor(tokens, str(device))
    if tokens := extra.get("begin_suppress_tokens"):
        begin = start + (start <= 1 and "forced_bos_token_id" in extra)
        yield hf.SuppressTokensAtBeginLogitsProcessor(tokens, begin, str(device))


def _last_fields(
    request: EngineRequest, extra: ExtraArgs, device: torch.device, keep: int
) -> Iterator[_IdsProcessor]:
    """The processors for `extra_args` that `generate` applies after `top_p`."""
    if request.params.temperature:
        if extra.get("typical_p", 1) < 1:
            yield hf.TypicalLogitsWarper(extra["typical_p"], min_tokens_to_keep=keep)
        if extra.get("epsilon_cutoff"):
            yield hf.EpsilonLogitsWarper(extra["epsilon_cutoff"], min_tokens_to_keep=keep)
        if cutoff := extra.get("eta_cutoff"):
            yield hf.EtaLogitsWarper(cutoff, min_tokens_to_keep=keep, device=str(device))
    if (watermark := extra.get("watermark")) is not None:
        yield partial(_watermark, tuple(watermark.items()))
    if extra.get("renormalize_logits"):
        yield hf.LogitNormalization()


def _source_ids(request: EngineRequest, device: torch.device, rows: int = 1) -> torch.LongTensor:
    """The prompt's ids, which are the encoder's in an encoder-decoder model."""
    ids = torch.tensor(ids_of(prompt_side(request.inputs)), device=device)
    return cast(torch.LongTensor, ids.expand(rows, -1))


def _ban_words(words: Sequence[tuple[int, ...]], history: History, scores: Tensor) -> Tensor:
    """Ban bad words. Unlike the processor of transformers, this ignores the prompt."""
    for row, reply in enumerate(history.replies):
        scores[row, banned_next(words, reply)] = -math.inf
    return scores


def _ban_stop_ids(stops: Tensor, length: int, history: History, scores: Tensor) -> Tensor:
    """Ban stop ids below `length`. The processor of transformers searches the whole vocabulary."""
    return scores.index_fill_(1, stops, -math.inf) if len(history.replies[0]) < length else scores


def _penalise_reply(presence: float, frequency: float, history: History, scores: Tensor) -> Tensor:
    reply = history.prompt.new_tensor(history.replies)
    counts = torch.zeros_like(scores).scatter_add_(1, reply, scores.new_ones(reply.shape))
    return scores - frequency * counts - presence * (counts > 0)


def _watermark(fields: tuple[tuple[str, object], ...], ids: Tensor, scores: Tensor) -> Tensor:
    if not ids.shape[1]:
        return scores
    return _watermarker(fields, scores.shape[1], scores.device)(ids, scores)


@functools.lru_cache(maxsize=4)
def _watermarker(
    fields: tuple[tuple[str, Any], ...], vocab_size: int, device: torch.device
) -> _IdsProcessor:
    """A cached watermark processor. It holds a table of 8 MB, and no state between calls."""
    return hf.WatermarkLogitsProcessor(vocab_size, device, **dict(fields))
