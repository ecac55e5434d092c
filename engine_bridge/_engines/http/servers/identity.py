"""Checks that a server runs our model. Under another vocabulary, our ids would be other text."""

import re
from collections.abc import Collection

from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.replies import Json, optional, required
from promptwire.inputs import EngineError

_SNAPSHOT = re.compile(r"models--[^/]*?--([^/]+)/snapshots/[^/]+$")
_FORMAT_TAGS = re.compile(r"([-.:](gguf|ud|b?fp?(16|32)|mxfp4|[it]?q\d\w*|\d{5}-of-\d{5}))+$")


async def list_cards(client: Client) -> list[Json]:
    """The entries of /v1/models, each of which has an `id`."""
    cards: list[Json] = required(await client.query("/v1/models"), "data", list)
    for card in cards:
        required(card, "id", str)
    return cards


def find_card(client: Client, cards: list[Json], model: LocalModel, name: str | None) -> Json:
    """The entry of /v1/models with this `name`, or with our model's name if `name` is `None`."""
    names = [card["id"] for card in cards]
    served = client.sanitize(", ".join(map(repr, names))) or "nothing"
    if name is not None:
        if name in names:
            return cards[names.index(name)]
        raise EngineError(f"served_model_name is {name!r}, but {client.url} serves {served}")
    for card in cards:
        # vLLM's `root` is the checkpoint behind an alias. An entry with a `parent` is an adapter.
        known_as = (card["id"], optional(card, "root", str) or "")
        if card.get("parent") is None and short_name(model.name) in map(short_name, known_as):
            return card
    raise EngineError(
        f"{client.url} serves {served}, not {model.name!r}; if that is the same model, "
        "give its name as served_model_name in engine_options"
    )


def short_name(name: str) -> str:
    """A model's name without its owner, folder, case and GGUF suffixes."""
    path = name.replace("\\", "/").rstrip("/")
    snapshot = _SNAPSHOT.search(path[-1000:])
    last = snapshot[1] if snapshot else path.rpartition("/")[2]
    return _FORMAT_TAGS.sub("", last[-255:].lower())


def check_tokenizer(
    client: Client,
    model: LocalModel,
    ids: list[object],
    text: str,
    sample: Collection[int] | None = None,
) -> None:
    """Compare the server's `ids` for `SAMPLE_TEXT`, and its `text` for the sample tokens.

    `sample` is given if the server was asked for only some of them.
    """
    ours = "".join(model.sample_tokens[token] for token in sample or model.sample_tokens)
    if ids != model.sample_text_ids:
        difference = "it gives a plain sentence other ids"
    elif "".join(text.split()) != "".join(ours.split()):
        difference = "it reads some ids as other text"
    else:
        return
    raise EngineError(
        f"the tokenizer at {client.url} is not that of {model.name!r}: {difference}; "
        "open the bridge with the model, revision and tokenizer that the server has"
    )
