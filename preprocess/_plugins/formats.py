"""The built-in `image` and `audio` formats: media items, with an optional question."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from promptwire.inputs import InputError, Prompt
from promptwire.inputs._checks import split_items
from promptwire.inputs._values import check_keys, check_text


class MediaModel(Protocol):
    """What the media formats need to know about a model."""

    def placeholder(self, modality: str) -> str: ...

    def has_chat_template(self) -> bool: ...


@dataclass(frozen=True)
class MediaFormat:
    """A plugin whose `data` is an item, a list of items, or `{modality: items, "prompt": text}`."""

    modality: str
    model: MediaModel

    def pre_process(self, data: object, /) -> Prompt:
        given = data if isinstance(data, Mapping) else {self.modality: data}
        check_keys(given, (self.modality, "prompt"), "data")
        text = "" if given.get("prompt") is None else check_text(given["prompt"], "data.prompt")
        value = given.get(self.modality)
        items: list[Any] = [] if value is None else split_items(self.modality, value)
        if not items:
            raise InputError(f"data has no {self.modality}")

        placeholder = self.model.placeholder(self.modality)
        is_whole_prompt = not placeholder or placeholder in text
        if is_whole_prompt or not self.model.has_chat_template():
            text = text if is_whole_prompt else placeholder * len(items) + text
            return {"prompt": text, "multi_modal_data": {self.modality: items}}
        parts = [{"type": self.modality, self.modality: item} for item in items]
        question = [{"type": "text", "text": text}] if text else []
        return {"messages": [{"role": "user", "content": parts + question}]}
