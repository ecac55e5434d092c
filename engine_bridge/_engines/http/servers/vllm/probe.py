"""Finds what a vLLM server can do. Its flags cannot be read, so each takes a trial request."""

import dataclasses
import re

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MissingRouteError
from promptwire.engine_bridge._engines.http.local_model import SAMPLE_TEXT, LocalModel
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.servers.identity import check_tokenizer
from promptwire.engine_bridge._engines.http.servers.vllm.replies import (
    cached_tokens,
    first_choice,
    output_of,
)
from promptwire.engine_bridge._engines.http.servers.vllm.requests import COMPLETIONS, GENERATE
from promptwire.engine_bridge._protocol import Capabilities, Feature
from promptwire.inputs import InputError

VLLM_SERVER = Capabilities(
    name="vLLM server",
    features=frozenset({"embeds", "mixed_embeds", "embed", "image", "cache_salt", "cached_tokens"}),
    processes_media=True,
    refusals={
        "embeds": "start it with --enable-prompt-embeds",
        "image": "start it with --enable-scale-out",
        "logprobs": "they would not be raw; start it with --logprobs-mode raw_logprobs",
    },
)
"""The most that a vLLM server can do."""


async def probe(client: Client, card: Json, model: LocalModel) -> Capabilities:
    """Check the tokenizer, and return the capabilities that the server's flags enable."""
    named = {"model": card["id"]}
    encoded = await client.query(
        "/tokenize", named | {"prompt": SAMPLE_TEXT, "add_special_tokens": False}
    )
    decoded = await client.query("/detokenize", named | {"tokens": list(model.sample_tokens)})
    ids, text = read.required(encoded, "tokens", list), read.required(decoded, "prompt", str)
    check_tokenizer(client, model, ids, text)

    trial = named | {"prompt": model.sample_text_ids[:2], "max_tokens": 1}
    raw_logprobs, reports_cache = await _trial_token(client, trial, model)
    too_many = await _error_for(client, COMPLETIONS, trial | {"logprobs": model.vocab_size + 1})
    limit = re.search(r"max allowed: (\d{1,9})", too_many)
    not_a_tensor = await _error_for(client, COMPLETIONS, named | {"prompt_embeds": "AAAA"})
    takes_embeds = "enable-prompt-embeds" not in not_a_tensor
    enabled: dict[Feature, bool] = {
        "cached_tokens": reports_cache,
        "embeds": takes_embeds,
        "mixed_embeds": takes_embeds,
        "image": model.takes_images and await _has_route(client, GENERATE),
    }
    return dataclasses.replace(
        VLLM_SERVER,
        features=frozenset(name for name in VLLM_SERVER.features if enabled.get(name, True)),
        parameters=VLLM_SERVER.parameters - (set() if raw_logprobs else {"logprobs"}),
        max_model_len=read.count(card, "max_model_len", 1),
        max_logprobs=int(limit[1]) if limit else None,
    )


async def _trial_token(client: Client, trial: Json, model: LocalModel) -> tuple[bool, bool]:
    """Generate one token. Returns whether logprobs are raw, and whether cache hits are shown."""
    # A forced token keeps its low logprob, unless --logprobs-mode is a processed one.
    forced = {"logit_bias": {model.sample_text_ids[0]: 100}, "temperature": 0}
    asked = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = await client.call(COMPLETIONS, trial | forced | asked)
    logprobs = output_of(first_choice(reply), 0, model.vocab_size).logprobs
    return bool(logprobs and logprobs[0] < -1e-3), cached_tokens(reply) is not None


async def _error_for(client: Client, route: str, body: Json) -> str:
    """Send an invalid request, and return the server's error message, or "" if it passed."""
    try:
        await client.call(route, body)
    except InputError as error:
        return str(error)
    return ""


async def _has_route(client: Client, route: str) -> bool:
    try:
        await _error_for(client, route, {})
    except MissingRouteError:
        return False
    return True
