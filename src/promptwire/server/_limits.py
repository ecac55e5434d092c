"""The limits that a server puts on requests."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager

from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs import (
    ContextLengthError,
    InputError,
    ProcessorInputs,
    decoder_side,
    ids_of,
    prompt_side,
)
from promptwire.inputs._values import check_int


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestLimits:
    """Limits on requests, for every route. Most have the names and defaults of TGI's launcher.

    Args:
        max_concurrent_requests: Requests beyond this many get status 429.
        payload_limit: The most bytes in a request's body.
        max_best_of: The largest `best_of`.
        max_stop_sequences: The most stop sequences.
        max_top_n_tokens: The largest `top_n_tokens`, and the most top logprobs on OpenAI's routes.
        max_input_tokens: The most tokens in a prompt. The default leaves room for one new token.
        max_total_tokens: The most tokens in prompt and reply together. The default is the
            model's context length.
        max_choices: The most choices in one of OpenAI's responses, which has `n` for each prompt.

    Raises:
        InputError: A limit is not an integer, or is too small.
    """

    max_concurrent_requests: int = 128
    payload_limit: int = 2_000_000
    max_best_of: int = 2
    max_stop_sequences: int = 4
    max_top_n_tokens: int = 5
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_choices: int = 128

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name not in ("max_input_tokens", "max_total_tokens"):
                may_be_zero = name in ("max_stop_sequences", "max_top_n_tokens")
                check_int(value, name, 0 if may_be_zero else 1)


class TokenLimits:
    """The token limits in force on a started bridge: those configured, or else the model's."""

    def __init__(self, bridge: AsyncBridge, limits: RequestLimits) -> None:
        model = bridge.preprocessor.model
        self._decoder_limit = total = longest = bridge.max_model_len
        if model.is_encoder_decoder:
            longest = model.max_model_len
            total += longest - len(model.decoder_start_ids)
        self.max_total_tokens = _within(limits.max_total_tokens, total, "max_total_tokens")
        longest = min(longest, self.max_total_tokens - 1)
        self.max_input_tokens = _within(limits.max_input_tokens, longest, "max_input_tokens")

    def max_new_tokens(self, inputs: ProcessorInputs) -> int:
        """The length of the longest reply that fits after these inputs."""
        in_total = self.max_total_tokens - len(ids_of(prompt_side(inputs)))
        return min(in_total, self._decoder_limit - len(ids_of(decoder_side(inputs))))


@contextmanager
def without_truncation_advice() -> Iterator[None]:
    """For a route that has no `truncate`, which the preprocessor's errors advise to pass."""
    try:
        yield
    except ContextLengthError as error:
        error.args = (re.sub(r";[^;]*truncate=.*", "; shorten it", str(error)),)
        raise


def _within(limit: int | None, most: int, name: str) -> int:
    if limit is not None and limit > most:
        raise InputError(f"{name} is {limit}, but there is room for only {most}")
    return most if limit is None else limit
