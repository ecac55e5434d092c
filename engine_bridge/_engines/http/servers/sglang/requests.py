"""The bodies for /generate. Every sampling field is sent, so a server's defaults have no effect."""

import hashlib
from collections.abc import Sequence

from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import SamplingParams, decoder_side, ids_of

GENERATE = "/generate"

# Any top_p below this keeps one id, and a far smaller one would be 0 in the server's float32.
_MIN_TOP_P = 1e-9
_UNUSED = ("stop", "stop_regex", "json_schema", "regex", "ebnf", "structural_tag", "beam_width")


def sampling_fields(params: SamplingParams, max_tokens: int, ignore_eos: bool) -> Json:
    return dict.fromkeys(_UNUSED) | {
        "n": 1,
        "max_new_tokens": max_tokens,
        # With no stop id there is nothing to hold back, but the server would ban its end tokens.
        "min_new_tokens": min(params.min_tokens, max_tokens) if params.stop_token_ids else 0,
        "temperature": params.temperature,
        "top_p": max(params.top_p, _MIN_TOP_P),
        "top_k": min(params.top_k, 2**30) or -1,
        "min_p": params.min_p,
        "sampling_seed": params.seed,
        "repetition_penalty": 1.0,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "logit_bias": dict(params.logit_bias) or None,
        "stop_token_ids": params.stop_token_ids,
        "ignore_eos": ignore_eos,
        # An id that the server held back over an update would get the wrong version.
        "stream_interval": 1,
    }


def stream_body(
    request: EngineRequest, reply: Sequence[int], sampling: Json, top: int | None
) -> Json:
    """Continue after `reply`, with the `top` likeliest ids of each step unless that is `None`."""
    body = _context(request, reply) | {"sampling_params": sampling, "stream": True}
    return body if top is None else body | logprob_fields(top, start=-1)


def score_body(request: EngineRequest, reply: Sequence[int], start: int, top: int) -> Json:
    """Score the ids after position `start` of the prompt and `reply`, and sample nothing."""
    sampling = sampling_fields(SamplingParams(temperature=0), 0, ignore_eos=True)
    return _context(request, reply) | {"sampling_params": sampling} | logprob_fields(top, start)


def logprob_fields(top: int, start: int) -> Json:
    return {"return_logprob": True, "top_logprobs_num": top, "logprob_start_len": start}


def _context(request: EngineRequest, reply: Sequence[int]) -> Json:
    inputs = decoder_side(request.inputs)
    body: Json = {"input_ids": [*ids_of(inputs), *reply]}
    if "cache_salt" in inputs:
        # A salt may be a secret, and the server may log its requests.
        body["cache_salt"] = hashlib.sha256(inputs["cache_salt"].encode()).hexdigest()
    return body
