"""The limits of vLLM's sampler, in this process or as a server. Nothing here imports vLLM."""

from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import UnsupportedError

MIN_TEMPERATURE = 0.01
"""vLLM raises any positive temperature below this to this value, to avoid an overflow."""
MAX_TEMPERATURE = 2

# The GPU sampler has tables of these sizes, and a request that overflows one kills the engine.
_MAX_ALLOWED_IDS = 1024
_MAX_BIASED_IDS = 1024
_MAX_STOP_IDS = 128
_DEFAULT_BAD_WORD_TOKENS = 1024


def check_tables(
    request: EngineRequest, biased_ids: int, max_bad_word_tokens: int = _DEFAULT_BAD_WORD_TOKENS
) -> None:
    """Refuse a request that overflows a table. `biased_ids` includes any that we add."""
    check_limit("the number of ids in logit_bias", biased_ids, _MAX_BIASED_IDS)
    allowed = len(request.params.allowed_token_ids or ())
    check_limit("the number of ids in allowed_token_ids", allowed, _MAX_ALLOWED_IDS)
    check_limit("the number of stop ids", len(request.params.stop_token_ids), _MAX_STOP_IDS)
    tokens = sum(map(len, request.bad_words_ids))
    check_limit("the number of tokens in bad_words", tokens, max_bad_word_tokens)


def check_limit(what: str, value: float, limit: int) -> None:
    if value > limit:
        raise UnsupportedError(f"{what} is {value}, but vLLM takes at most {limit}")
