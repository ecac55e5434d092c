"""Finds what a vLLM server can do. Its flags cannot be read, so each takes a trial request."""

import dataclasses
import re

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MissingRouteError, RetryableError
from promptwire.engine_bridge._engines.http.local_model import SAMPLE_TEXT, LocalModel
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.servers.identity import check_tokenizer
from promptwire.engine_bridge._engines.http.servers.vllm.dev_routes import keeps_old_tied_head
from promptwire.engine_bridge._engines.http.servers.vllm.logprobs_mode import ServerMode, find_mode
from promptwire.engine_bridge._engines.http.servers.vllm.replies import cached_tokens
from promptwire.engine_bridge._engines.http.servers.vllm.requests import COMPLETIONS, GENERATE
from promptwire.engine_bridge._protocol import DEFAULT_PARAMETERS, Capabilities, Feature
from promptwire.inputs import EngineError, InputError

_DEV_FEATURES: tuple[Feature, ...] = ("update_weights", "sleep", "reset_cache")

VLLM_SERVER = Capabilities(
    name="vLLM server",
    features=frozenset(
        {"embeds", "mixed_embeds", "embed", "image", "cache_salt", "cached_tokens", *_DEV_FEATURES}
    ),
    parameters=DEFAULT_PARAMETERS | {"allowed_token_ids"},
    processes_media=True,
    refusals={
        "embeds": "start it with --enable-prompt-embeds",
        "image": "start it with --enable-scale-out",
        "logprobs_mode": "start it with --logprobs-mode processed_logprobs",
        **dict.fromkeys(_DEV_FEATURES, "start it with VLLM_SERVER_DEV_MODE=1"),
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

    has_dev_routes = await _check_not_paused(client)
    trial = named | {"prompt": model.sample_text_ids[:2], "max_tokens": 1, "logprobs": 0}
    too_many = await _error_for(client, COMPLETIONS, trial | {"logprobs": model.vocab_size + 1})
    limit = re.search(r"max allowed: (\d{1,9})", too_many)
    max_logprobs = int(limit[1]) if limit else None
    takes_embeds = await _takes_embeds(client, named, model)
    enabled: dict[Feature, bool] = {
        "cached_tokens": cached_tokens(await client.call(COMPLETIONS, trial)) is not None,
        "embeds": takes_embeds,
        "mixed_embeds": takes_embeds,
        "embed": not model.has_per_layer_embeddings,
        "image": model.takes_images and await _has_route(client, GENERATE),
        **dict.fromkeys(_DEV_FEATURES, has_dev_routes),
    }
    capabilities = _in_mode(await find_mode(client, trial, model, max_logprobs))
    refusals = dict(capabilities.refusals)
    if has_dev_routes and model.has_tied_head and await keeps_old_tied_head(client):
        enabled["update_weights"] = False
        refusals["update_weights"] = "on a CPU it would keep the old tied lm_head; use vLLM 0.35"
    return dataclasses.replace(
        capabilities,
        refusals=refusals,
        features=frozenset(name for name in VLLM_SERVER.features if enabled.get(name, True)),
        max_model_len=read.count(card, "max_model_len", 1),
        max_logprobs=max_logprobs,
    )


def _in_mode(mode: ServerMode) -> Capabilities:
    if mode == "raw_logprobs":
        return VLLM_SERVER
    if mode == "processed_logprobs":
        return dataclasses.replace(VLLM_SERVER, logprobs_mode="processed")
    refused = {"logprobs", "prompt_logprobs"}
    reason = (
        f"it gives logits (--logprobs-mode {mode}); "
        "start it with raw_logprobs or processed_logprobs"
    )
    return dataclasses.replace(
        VLLM_SERVER,
        parameters=VLLM_SERVER.parameters - refused,
        refusals={**VLLM_SERVER.refusals, **dict.fromkeys([*refused, "logprobs_mode"], reason)},
    )


async def _check_not_paused(client: Client) -> bool:
    """Refuse a server that would hold the trial requests. Returns whether it is in dev mode."""
    try:
        reply = await client.ask("/is_paused")
    except MissingRouteError:
        return False
    except RetryableError:
        raise
    except (EngineError, InputError):  # A proxy may well forbid these routes.
        return False
    if reply.get("is_paused"):
        raise RetryableError(
            f"{client.url} is asleep, or paused for new weights; if its bridge is gone, "
            "POST /wake_up after a sleep, and restart the server after a failed update"
        )
    return "is_paused" in reply


async def _takes_embeds(client: Client, named: Json, model: LocalModel) -> bool:
    not_a_tensor = await _error_for(client, COMPLETIONS, named | {"prompt_embeds": "AAAA"})
    if "enable-prompt-embeds" in not_a_tensor:
        return False
    if model.has_per_layer_embeddings:
        raise EngineError(
            f"{model.name!r} looks each id up in every layer, which {client.url} skips because "
            "it has --enable-prompt-embeds; start it without that flag"
        )
    return True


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
