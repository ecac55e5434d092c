"""Whether a server runs our model. Ids mean nothing to a model with another vocabulary."""

import re
from collections.abc import Sequence

from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.replies import Json, optional, required
from promptwire.inputs import EngineError

_SNAPSHOT = re.compile(r"models--[^/]*?--([^/]+)/snapshots/[^/]+$")
_FORMAT_TAGS = re.compile(r"([-.:](gguf|ud|b?fp?(16|32)|mxfp4|[it]?q\d\w*|\d{5}-of-\d{5}))+$")


def find_card(client: Client, cards: Sequence[Json], model: LocalModel, name: str | None) -> Json:
    """The entry of /v1/models that is served as `name`, or else the one that is our model."""
    names = [required(card, "id", str) for card in cards]
    served = client.quote(", ".join(map(repr, names))) or "nothing"
    if name is not None:
        if name in names:
            return cards[names.index(name)]
        raise EngineError(f"served_model_name is {name!r}, but {client.url} serves {served}")
    for card in cards:
        # vLLM's `root` is what it loaded, whatever name it serves that under.
        known_as = (card["id"], optional(card, "root", str) or "")
        if card.get("parent") is None and short_name(model.name) in map(short_name, known_as):
            return card
    raise EngineError(
        f"{client.url} serves {served}, not {model.name!r}; if that is the same model, "
        "give its name as served_model_name in engine_options"
    )


def short_name(name: str) -> str:
    """What a hub name, a folder and a GGUF file of one model have in common."""
    path = name.replace("\\", "/").rstrip("/")
    snapshot = _SNAPSHOT.search(path[-1000:])
    last = snapshot[1] if snapshot else path.rpartition("/")[2]
    return _FORMAT_TAGS.sub("", last[-255:].lower())


def check_tokenizer(client: Client, model: LocalModel, ids: list[object], text: str) -> None:
    """`ids` is the server's encoding of the sample text, and `text` its decoding of the pieces."""
    if ids != model.sample_text_ids:
        difference = "it gives a plain sentence other ids"
    elif "".join(text.split()) != "".join("".join(model.pieces.values()).split()):
        difference = "it reads some ids as other text"
    else:
        return
    raise EngineError(
        f"the tokenizer at {client.url} is not that of {model.name!r}: {difference}; "
        "open the bridge with the model, revision and tokenizer that the server has"
    )
