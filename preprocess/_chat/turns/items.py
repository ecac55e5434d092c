"""Takes media and embeddings out of a session's messages, and puts them back from its inputs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized

from promptwire.inputs import EMBEDDING_ID, DecoderOnlyInputs, ids_of
from promptwire.inputs._system import Tensor
from promptwire.preprocess._chat.render import MODALITIES, Message
from promptwire.preprocess._chat.turns.entry import Entry

_EMBEDDINGS = "prompt_embeds"


def without_items(message: Message) -> Message:
    """The message with each media part reduced to its modality, and embeddings to their number."""
    if not isinstance(content := message.get("content"), list):
        return message
    return {**message, "content": [_without_item(part) for part in content]}


def _without_item(part: dict[str, object]) -> dict[str, object]:
    if part["type"] == _EMBEDDINGS and isinstance(rows := part["data"], Sized):
        return {"type": _EMBEDDINGS, "rows": len(rows)}
    modality = MODALITIES.get(str(part["type"]))
    return part if modality is None else {"type": modality}


class SessionItems:
    """The media items and embedding rows of a session's inputs, handed out in their order.

    Args:
        inputs: The session's inputs.
        entries: Its whole conversation.
        placeholders: The modality of each placeholder id.
    """

    def __init__(
        self,
        inputs: DecoderOnlyInputs | None,
        entries: Sequence[Entry],
        placeholders: Mapping[int, str],
    ) -> None:
        self._kinds = {**placeholders, EMBEDDING_ID: _EMBEDDINGS}
        self._media: Mapping[str, Sequence[object]] = {}
        self._rows: Tensor | None = None
        if inputs is not None and inputs["type"] == "multimodal":
            self._media = inputs["mm_data"]
        elif inputs is not None and inputs["type"] == "embeds":
            self._rows = inputs["prompt_embeds"][[i == EMBEDDING_ID for i in ids_of(inputs)]]
        # What the conversation does not account for came before it.
        self._next = Counter({modality: len(items) for modality, items in self._media.items()})
        self._next[_EMBEDDINGS] = 0 if self._rows is None else len(self._rows)
        for entry in entries:
            self._next.subtract(self._kinds_in(entry))

    def in_reply(self, entry: Entry) -> list[str]:
        """The kind of each item that a chunk which is no chat added to this entry's reply."""
        if entry.reply is None or not (self._media or self._rows is not None):
            return []
        return [self._kinds[token] for token in entry.reply.ids if token in self._kinds]

    def fill(self, entry: Entry) -> Entry:
        """The entry with its items in `given`, or in `reply.continued`. Fill each one in order."""
        if entry.reply is None:
            return entry._replace(given=self._fill(entry.given or entry.message))
        continued = entry.reply.continued and self._fill(entry.reply.continued)
        self._next.update(self.in_reply(entry))
        return entry._replace(reply=entry.reply._replace(continued=continued))

    def _kinds_in(self, entry: Entry) -> Iterator[str]:
        yield from self.in_reply(entry)
        message = entry.reply.continued if entry.reply else entry.given or entry.message
        content = message.get("content") if message else None
        for part in content if isinstance(content, list) else ():
            yield from [self._kind_of(part)] * _size(part)

    def _kind_of(self, part: Mapping[str, object]) -> str:
        # Files of version 1 have "image" for a video that the model takes as images.
        is_video = part["type"] == "image" and "image" not in self._media
        return "video" if is_video else str(part["type"])

    def _fill(self, message: Message) -> Message:
        if not isinstance(content := message.get("content"), list):
            return message
        parts = []
        for part in content:
            kind = self._kind_of(part)
            start = self._next[kind]
            self._next[kind] += _size(part)
            if kind == _EMBEDDINGS and self._rows is not None:
                part = {"type": kind, "data": self._rows[start : self._next[kind]]}
            elif 0 <= start < len(self._media.get(kind, ())):
                part = {"type": kind, kind: self._media[kind][start]}
            parts.append(part)
        return {**message, "content": parts}


def _size(part: Mapping[str, object]) -> int:
    return rows if isinstance(rows := part.get("rows"), int) else 1
