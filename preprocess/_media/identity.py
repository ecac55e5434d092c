"""An item's key: a hash of the salt, the processor's options, and its uuid or its content."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from blake3 import blake3

from promptwire.inputs._errors import InputError
from promptwire.inputs._lazy import is_image


class Scope:
    """What the items of one prompt share. Items of different scopes never share a key."""

    def __init__(self, salt: str | None, options: Mapping[str, Any], place: str) -> None:
        self.options = options
        try:
            self.options_text = json.dumps(options, sort_keys=True, default=_plain)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{place} must hold only numbers, strings, lists and dicts: {error}"
            ) from error
        self.name = _digest([salt, self.options_text])

    def uuid_key(self, modality: str, uuid: str) -> str:
        return _digest([self.name, modality, "uuid", uuid])

    def size_key(self, size: tuple[int, int]) -> str:
        return _digest([self.name, "size", size])

    def content_key(self, modality: str, media: Any) -> str:
        if is_image(media):
            return _digest([self.name, modality, media.size], media.tobytes())
        values, about = media
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        return _digest([self.name, modality, values.shape, about], content)


def _digest(header: object, content: bytes | memoryview = b"") -> str:
    # JSON ends by itself, so no header and content can be read as another pair.
    hasher = blake3(json.dumps(header, sort_keys=True).encode())
    return hasher.update(content).hexdigest()


def _plain(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()
