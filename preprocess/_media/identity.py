"""An item's key: a hash of the salt, the processor's options, and its uuid or its content."""

import json
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import IO, Any, cast

import numpy as np
from blake3 import blake3
from PIL import Image

from promptwire.inputs import InputError
from promptwire.inputs._system import is_image


class Scope:
    """What the items of one prompt share. Items of different scopes never share a key."""

    def __init__(self, salt: str | None, options: Mapping[str, Any], path: str) -> None:
        self.options = options
        try:
            self.options_text = json.dumps(options, sort_keys=True, default=_plain)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{path} must hold only numbers, strings, lists and dicts: {error}"
            ) from error
        self.name = _hasher([salt, self.options_text]).hexdigest()

    def uuid_key(self, modality: str, uuid: str) -> str:
        return _hasher([self.name, modality, "uuid", uuid]).hexdigest()

    def size_key(self, size: tuple[int, int]) -> str:
        return _hasher([self.name, "size", size]).hexdigest()

    def image_key(self, content: Iterable[bytes]) -> str:
        hasher = _hasher([self.name, "image"])
        for piece in content:
            hasher.update(piece)
        return hasher.hexdigest()

    def likeness_key(self, image: Image.Image) -> str:
        """The same for equal images and seldom for others, from a few pixels. No identity."""
        sample = image.resize((16, 16), Image.Resampling.NEAREST).tobytes()
        return _hasher([self.name, "likeness", image.size]).update(sample).hexdigest()

    def content_key(self, modality: str, media: Any) -> str:
        if is_image(media):
            return self.image_key(serialised(media))
        values, about = media
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        return _hasher([self.name, modality, values.shape, about]).update(content).hexdigest()


def serialised(image: Image.Image) -> list[bytes]:
    """An RGB image's size and pixels, in pieces, which is quicker than `tobytes`."""
    pieces: list[bytes] = []
    _stream(image, pieces.append)
    return pieces


def has_content(image: Image.Image, content: list[bytes]) -> bool:
    """Whether `serialised(image) == content`, without holding a second copy."""
    expected = iter(content)
    agreed: list[bool] = []
    _stream(image, lambda piece: agreed.append(piece == next(expected, None)))
    return all(agreed) and len(agreed) == len(content)


def _stream(image: Image.Image, write: Callable[[bytes], object]) -> None:
    image.save(cast(IO[bytes], SimpleNamespace(write=write)), "PPM")


def _hasher(header: object) -> blake3:
    # JSON ends by itself, so no header and content can be read as another pair.
    return blake3(json.dumps(header, sort_keys=True).encode())


def _plain(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()
