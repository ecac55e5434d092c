"""The fields of a /completion request. All are sent, so the server's defaults have no effect."""

import hashlib
import json
from collections.abc import Iterable, Sequence

from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.shared import banned_next
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import InputError, SamplingParams
from promptwire.inputs._values import check_int

_INT32_MAX = 2**31 - 1

FIXED_FIELDS: Json = {
    # Naming the samplers switches the others off, and puts these in vLLM's order.
    "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dynatemp_range": 0,
    "mirostat": 0,
    "min_keep": 0,
    "grammar": "",
    "ignore_eos": False,
    "backend_sampling": False,
    "post_sampling_probs": False,
    "cache_prompt": True,
    "n_cache_reuse": 0,
    "return_tokens": True,
    "timings_per_token": True,
    # The default parser of the reply's text fails the request on invalid UTF-8, which a model can
    # sample. This parser reads nothing.
    "chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}),
    "response_fields": [
        "tokens",
        "stop",
        "tokens_predicted",
        "tokens_evaluated",
        "completion_probabilities",
        "timings",
    ],
}


def sampling_fields(
    params: SamplingParams, banned: Iterable[int], max_model_len: int | None
) -> Json:
    window = params.extra_args.get("repeat_last_n")
    window = -1 if window is None else check_int(window, "extra_args['repeat_last_n']", -1)
    context = max_model_len or _INT32_MAX
    return FIXED_FIELDS | {
        "temperature": params.temperature,
        "top_k": min(params.top_k, _INT32_MAX),
        "top_p": params.top_p,
        "min_p": params.min_p,
        "repeat_penalty": params.repetition_penalty,
        "repeat_last_n": context if window == -1 else min(window, context),
        "logit_bias": [*params.logit_bias.items(), *((token, False) for token in banned)],
        "n_probs": 0 if params.logprobs is None else max(1, params.logprobs),
    }


def banned_ids(request: EngineRequest, reply: Sequence[int]) -> set[int]:
    """The ids that `bad_words` and `min_tokens` forbid as the next token of `reply`."""
    early_stops = request.params.stop_token_ids if len(reply) < request.params.min_tokens else ()
    return {*banned_next(request.bad_words_ids, reply), *early_stops}


def excluded_ids(request: EngineRequest, our_size: int, their_size: int) -> list[int]:
    """The ids that no token of the reply may be. The server has no list of allowed ids."""
    if request.params.allowed_token_ids is None:
        return list(range(our_size, their_size))
    allowed = {token for token in request.params.allowed_token_ids if token < their_size}
    if allowed <= {word[-1] for word in request.bad_words_ids} | banned_ids(request, []):
        raise InputError(
            f"no id of allowed_token_ids is left: the server's ids run from 0 to {their_size - 1}"
        )
    return [token for token in range(their_size) if token not in allowed]


def seed_at(seed: int, position: int) -> int:
    """The seed of the subrequest that starts here. It has 32 bits, and 2**32 - 1 means random."""
    digest = hashlib.sha256(f"{seed} {position}".encode()).digest()
    return int.from_bytes(digest) % (2**32 - 1)
