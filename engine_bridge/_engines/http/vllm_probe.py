"""What one vLLM server can do. Its flags cannot be read, so each is found by a small request."""

import dataclasses
import re

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.capabilities import VLLM_SERVER
from promptwire.engine_bridge._engines.http.client import Client, MissingRouteError
from promptwire.engine_bridge._engines.http.faults import MalformedReplyError
from promptwire.engine_bridge._engines.http.identity import check_tokenizer
from promptwire.engine_bridge._engines.http.local_model import SAMPLE_TEXT, LocalModel
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.vllm_replies import cached_tokens, output_of
from promptwire.engine_bridge._engines.http.vllm_requests import COMPLETIONS, GENERATE
from promptwire.engine_bridge._protocol import Capabilities, Feature
from promptwire.inputs import InputError


async def probe(client: Client, card: Json, model: LocalModel) -> Capabilities:
    """Check the tokenizer, and narrow the declaration to what is switched on."""
    named = {"model": card["id"]}
    encoded = await client.ask(
        "/tokenize", named | {"prompt": SAMPLE_TEXT, "add_special_tokens": False}
    )
    decoded = await client.ask("/detokenize", named | {"tokens": list(model.pieces)})
    ids, text = read.required(encoded, "tokens", list), read.required(decoded, "prompt", str)
    check_tokenizer(client, model, ids, text)

    trial = named | {"prompt": model.sample_text_ids[:2], "max_tokens": 1}
    raw_logprobs, reports_cache = await _trial_token(client, trial, model)
    too_many = await _refusal(client, COMPLETIONS, trial | {"logprobs": model.vocab_size + 1})
    limit = re.search(r"max allowed: (\d{1,9})", too_many)
    not_a_tensor = await _refusal(client, COMPLETIONS, named | {"prompt_embeds": "AAAA"})
    takes_embeds = "enable-prompt-embeds" not in not_a_tensor
    switched_on: dict[Feature, bool] = {
        "cached_tokens": reports_cache,
        "embeds": takes_embeds,
        "mixed_embeds": takes_embeds,
        "image": model.takes_images and await _has_route(client, GENERATE),
    }
    return dataclasses.replace(
        VLLM_SERVER,
        features=frozenset(name for name in VLLM_SERVER.features if switched_on.get(name, True)),
        parameters=VLLM_SERVER.parameters - (set() if raw_logprobs else {"logprobs"}),
        max_model_len=read.count(card, "max_model_len", 1),
        max_logprobs=int(limit[1]) if limit else None,
    )


async def _trial_token(client: Client, trial: Json, model: LocalModel) -> tuple[bool, bool]:
    """Whether logprobs are raw, and whether the use of the cache is reported."""
    # A forced token keeps its low logprob, unless --logprobs-mode is a processed one.
    forced = {"logit_bias": {model.sample_text_ids[0]: 100}, "temperature": 0}
    asked = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = await client.call(COMPLETIONS, trial | forced | asked)
    if not (choices := read.required(reply, "choices", list)):
        raise MalformedReplyError("it has no choices")
    logprobs = output_of(choices[0], 0, model.vocab_size).logprobs
    return bool(logprobs and logprobs[0] < -1e-3), cached_tokens(reply) is not None


async def _refusal(client: Client, route: str, body: Json) -> str:
    """Why the server refuses a request that is meant to be refused."""
    try:
        await client.call(route, body)
    except InputError as error:
        return str(error)
    return ""


async def _has_route(client: Client, route: str) -> bool:
    try:
        await _refusal(client, route, {})
    except MissingRouteError:
        return False
    return True
