"""The `image` and `audio` formats: items, and perhaps a question about them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from promptwire.inputs import InputError, Prompt
from promptwire.inputs._checks import split_items
from promptwire.inputs._values import check_keys, check_text


@dataclass(frozen=True)
class MediaFormat:
    """`data` is an item, a list of items, or `{modality: items, "prompt": text}`."""

    modality: str
    placeholder: Callable[[str], str]
    has_template: Callable[[], bool]

    def pre_process(self, data: Any, /) -> Prompt:
        given = data if isinstance(data, Mapping) else {self.modality: data}
        check_keys(given, (self.modality, "prompt"), "data")
        text = "" if given.get("prompt") is None else check_text(given["prompt"], "data.prompt")
        value = given.get(self.modality)
        items: list[Any] = [] if value is None else split_items(self.modality, value)
        if not items:
            raise InputError(f"data has no {self.modality}")

        placeholder = self.placeholder(self.modality)
        is_raw = not placeholder or placeholder in text
        if is_raw or not self.has_template():
            text = text if is_raw else placeholder * len(items) + text
            return {"prompt": text, "multi_modal_data": {self.modality: items}}
        parts = [{"type": self.modality, self.modality: item} for item in items]
        question = [{"type": "text", "text": text}] if text else []
        return {"messages": [{"role": "user", "content": parts + question}]}
