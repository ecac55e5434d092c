"""Chooses the next id of every row of a batch, with one read from the device."""

import math
from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.transformers.model import is_out_of_memory
from promptwire.engine_bridge._engines.transformers.sampling.draws import choose
from promptwire.engine_bridge._engines.transformers.sampling.filters import apply_filters
from promptwire.engine_bridge._engines.transformers.sampling.sequence import Sequence
from promptwire.engine_bridge._engines.transformers.sampling.tokens import Token
from promptwire.inputs import InputError

_NOT_NUMBERS, _NO_TOKEN = -1, -2  # in place of an id


def sample(sequences: list[Sequence], logits: Tensor) -> None:
    """Give each sequence its next id. An error in one sequence does not affect the others."""
    logits = logits.to(sequences[0].network.device, torch.float32)
    scores = _process(sequences, logits)
    processed = sequences[0].logprobs_mode == "processed"
    wanted = [sequence.request.params.logprobs for sequence in sequences]
    logprobs, tops = None, []
    if any(count is not None for count in wanted):
        logprobs = (scores if processed else logits).log_softmax(-1)
        tops = [logprobs[row].topk(min(k, logits.shape[1])) for row, k in enumerate(wanted) if k]
    # Drawn last, so that a step that runs out of memory leaves the random state as it was.
    tokens = choose(sequences, scores)
    chosen = tokens if logprobs is None else logprobs.gather(1, tokens[:, None])[:, 0]
    tokens = _mark_failures(sequences, tokens, logits, scores)

    # A float32 holds any id exactly, so ids and logprobs can be read together.
    parts = [tokens, chosen, *(part for top in tops for part in (top.indices, top.values))]
    numbers = iter(torch.cat([part.float() for part in parts]).tolist())
    ids, values = list(islice(numbers, len(wanted))), list(islice(numbers, len(wanted)))
    for sequence, token, value, count in zip(sequences, ids, values, wanted, strict=True):
        size = min(count or 0, logits.shape[1])
        top = dict(zip(list(map(int, islice(numbers, size))), islice(numbers, size), strict=True))
        _append(sequence, Token(int(token), value, top, sequence.version))


def _process(sequences: list[Sequence], logits: Tensor) -> Tensor:
    """The scores that the ids are chosen by. The logits are not changed."""
    if not any(sequence.changes_scores for sequence in sequences):
        return logits
    scores = logits.clone()
    _for_each_row(sequences, scores, Sequence.before_filters)
    apply_filters(scores, [s.request.params if s.draws else None for s in sequences])
    _for_each_row(sequences, scores, Sequence.after_filters)
    # An extreme penalty overflows to infinity, which softmax would turn into a NaN.
    return scores.nan_to_num_(nan=-math.inf, neginf=-math.inf)


def _for_each_row(
    sequences: list[Sequence], scores: Tensor, process: Callable[[Sequence, Tensor], Tensor]
) -> None:
    for sequence, row in zip(sequences, scores.split(1), strict=True):
        try:
            if not sequence.ended and (processed := process(sequence, row)) is not row:
                row.copy_(processed)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            sequence.fail(error)


def _mark_failures(
    sequences: list[Sequence], tokens: Tensor, logits: Tensor, scores: Tensor
) -> Tensor:
    is_valid = logits.amax(-1).isfinite()
    if repaired := [i for i, s in enumerate(sequences) if s.extra.get("remove_invalid_values")]:
        is_valid[repaired] = True
    if scores is not logits:
        tokens = tokens.masked_fill(scores.amax(-1) == -math.inf, _NO_TOKEN)
    return tokens.masked_fill(~is_valid, _NOT_NUMBERS)


def _append(sequence: Sequence, token: Token) -> None:
    if token.id == _NOT_NUMBERS:
        sequence.fail(sequence.invalid_logits())
    elif token.id == _NO_TOKEN:
        sequence.fail(InputError("the request's bans and constraints leave no token to sample"))
    elif not sequence.ended:
        try:
            sequence.append(token)
        except Exception as error:
            sequence.fail(error)
