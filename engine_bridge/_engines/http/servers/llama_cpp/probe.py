"""Checks a llama.cpp server's model and reads its settings, also behind a router."""

from typing import NamedTuple
from urllib.parse import urlencode

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.local_model import SAMPLE_TEXT, LocalModel
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.servers.identity import (
    check_tokenizer,
    find_card,
    list_cards,
)
from promptwire.inputs import EngineError

# A checkpoint's vocabulary is often padded, and a converter may drop or add such rows.
_MAX_PADDING = 1024


class Settings(NamedTuple):
    context: int
    """The length limit of one slot."""
    slots: int
    vocab_size: int
    """The GGUF file's, which may differ from the model's by its padding."""


async def probe(client: Client, card: Json, model: LocalModel) -> Settings:
    named = {"model": card["id"]}
    if "status" in card:
        # A router (--models-dir) loads the model for this request, and knows its sizes only then.
        props = await client.call(f"/props?{urlencode(named)}", None)
        card = find_card(client, await list_cards(client), model, card["id"])
    else:
        props = await client.query("/props")
    meta = read.optional(card, "meta", dict)
    vocab_size = model.vocab_size if meta is None else _check_sizes(client, meta, model)

    sample = [token for token in model.sample_tokens if token < vocab_size]
    encoded = await client.query(
        "/tokenize", named | {"content": SAMPLE_TEXT, "add_special": False}
    )
    decoded = await client.query("/detokenize", named | {"tokens": sample})
    ids, text = read.required(encoded, "tokens", list), read.required(decoded, "content", str)
    check_tokenizer(client, model, ids, text, sample)
    context = read.count(read.required(props, "default_generation_settings", dict), "n_ctx", 1)
    return Settings(context, read.count(props, "total_slots", 1), vocab_size)


def _check_sizes(client: Client, meta: Json, model: LocalModel) -> int:
    """Compare the server's sizes with the model's, and return its vocabulary size."""
    for key, noun, ours, tolerance in (
        ("n_vocab", "vocabulary size", model.vocab_size, _MAX_PADDING),
        ("n_embd", "hidden size", model.hidden_size, 0),
    ):
        if abs((theirs := read.count(meta, key)) - ours) > tolerance:
            raise EngineError(
                f"the model at {client.url} has a {noun} of {theirs}, but {model.name!r} has {ours}"
            )
    return read.count(meta, "n_vocab")
