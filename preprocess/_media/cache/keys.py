"""Cache keys: a hash of the salt, the processor's options, and an item's uuid or content."""

import json
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import IO, cast

import numpy as np
from blake3 import blake3

from promptwire.inputs import InputError
from promptwire.inputs._system import Array, Image
from promptwire.preprocess._media.io_options import NO_IO_OPTIONS, IOOptions


class Scope:
    """A prompt's cache salt and processor options, from which its items' keys are made.

    Items of different scopes never share a key. The options for decoding, `io`, are hashed only
    with a uuid, since the hash of decoded content already reflects them.
    """

    def __init__(
        self, salt: str | None, options: Mapping[str, object], path: str, io: IOOptions
    ) -> None:
        self.salt, self.options, self.io = salt, options, io
        try:
            self.options_text = json.dumps(options, sort_keys=True, default=_to_list)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{path} must hold only numbers, strings, lists and dicts: {error}"
            ) from error
        self.name = _hasher([salt, self.options_text]).hexdigest()

    def uuid_key(self, modality: str, uuid: str) -> str:
        io = [] if self.io == NO_IO_OPTIONS else [self.io]
        return _hasher([self.name, modality, "uuid", uuid, *io]).hexdigest()

    def image_key(self, content: Iterable[bytes]) -> str:
        hasher = _hasher([self.name, "image"])
        for piece in content:
            hasher.update(piece)
        return hasher.hexdigest()

    def thumbnail_key(self, image: Image) -> str:
        """A quick hash of a few pixels. Different images may share it, so it is only a hint."""
        from PIL.Image import Resampling

        sample = image.resize((16, 16), Resampling.NEAREST).tobytes()
        return _hasher([self.name, "thumbnail", image.size]).update(sample).hexdigest()

    def content_key(self, modality: str, media: Image | tuple[Array, object]) -> str:
        if not isinstance(media, tuple):
            return self.image_key(serialise(media))
        values, details = media
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        return _hasher([self.name, modality, values.shape, details]).update(content).hexdigest()


def serialise(image: Image) -> list[bytes]:
    """An RGB image's size and pixels as the chunks of a PPM file. It is faster than `tobytes`."""
    chunks: list[bytes] = []
    image.save(cast(IO[bytes], SimpleNamespace(write=chunks.append)), "PPM")
    return chunks


def has_content(image: Image, content: list[bytes]) -> bool:
    """Whether `serialise(image) == content`, without holding a second copy in memory."""
    file = _ComparingFile(content)
    image.save(cast(IO[bytes], file), "PPM")
    return file.is_equal and next(file.expected, None) is None


class _ComparingFile:
    """A writable file that compares each chunk with the expected one and stores nothing."""

    def __init__(self, expected: Iterable[bytes]) -> None:
        self.expected, self.is_equal = iter(expected), True

    def write(self, chunk: bytes) -> None:
        self.is_equal &= chunk == next(self.expected, None)


def _hasher(header: object) -> blake3:
    # A JSON list has a definite end, so no two pairs of header and content give the same bytes.
    return blake3(json.dumps(header, sort_keys=True).encode())


def _to_list(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()
