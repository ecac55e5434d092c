"""Refuses a request that would allocate too much in one model call, before it runs."""

from promptwire.engine_bridge._engines.transformers.model import Options
from promptwire.engine_bridge._engines.transformers.sampling import Sequence
from promptwire.engine_bridge._engines.transformers.scheduling import can_batch
from promptwire.inputs import InputError, Limits

_FREE_TOP_LOGPROBS = 20  # as in `Limits.max_top_logprobs`


def check_size(sequence: Sequence, options: Options, limits: Limits, vocab_size: int) -> None:
    request, beams = sequence.request, sequence.num_beams
    if beams > 1:
        sequence.check_beam_tokens(1)
        count = request.params.logprobs or 0
        entries = beams * request.max_tokens * min(count, vocab_size)
        if count > _FREE_TOP_LOGPROBS and entries > limits.max_top_logprobs:
            raise InputError(
                f"logprobs={count} for {beams} beams may give {entries:,} entries, "
                f"but limits.max_top_logprobs is {limits.max_top_logprobs:,}"
            )
    size = 4 * vocab_size * beams * _positions_with_logits(sequence)
    if size > options.max_logits_bytes:
        raise InputError(
            f"this request needs {size:,} bytes of logits at once, but "
            f"engine_options.max_logits_bytes is {options.max_logits_bytes:,}; "
            "ask for the logprobs of fewer tokens, or raise that limit"
        )


def _positions_with_logits(sequence: Sequence) -> int:
    """A batch reads a prompt in pieces. Media and unbatched requests need it in a single call."""
    if sequence.needs_prompt_logits and (sequence.media.end or not can_batch(sequence)):
        return sequence.prompt_length
    if sequence.continuations and not can_batch(sequence):
        return sequence.request.max_tokens
    return 0
