"""Deep copies of values, so that later changes by the caller and by promptwire stay apart."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits, over_limit, too_deep
from promptwire.inputs._system import Image, is_array, is_image, is_tensor
from promptwire.inputs._values.checks import check_list, check_mapping, check_name

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_MAX_REPEATS = 50_000


class RepeatCounter:
    """Limits how often a walk over a value comes to a list or dict that it has seen before.

    A list that holds one list twice, 40 deep, takes no memory, but 2**40 steps to print or compare.
    """

    def __init__(self) -> None:
        # Each entry holds its container, so that no other object can take over the id.
        self._seen: dict[int, object] = {}
        self._steps_left = _MAX_REPEATS

    def visit(self, container: object, length: int, path: str) -> None:
        """Count one step of the walk, to a container of `length` items.

        Raises:
            InputError: The walk has repeated itself far more than the value's own size explains.
        """
        # A long list may well hold one small dict many times, so new items allow more steps.
        self._steps_left += -1 if id(container) in self._seen else 4 * length
        self._seen[id(container)] = container
        if self._steps_left < 0:
            raise InputError(
                f"{path[:80]} refers to the same lists or dicts more than {_MAX_REPEATS:,} times"
            )

    def walk(self, value: object, path: str) -> None:
        """Visit each container in a value, whose depth must have been checked."""
        if isinstance(value, dict | list | tuple) and value:
            self.visit(value, len(value), path)
            items = value.values() if isinstance(value, dict) else value
            if not _IMMUTABLE.issuperset(map(type, items)):
                for item in items:
                    self.walk(item, path)


def copy_tree(value: object, path: str, limits: Limits = DEFAULT_LIMITS) -> Any:
    """Copy nested dicts, lists and tuples, with the arrays, tensors and images inside them.

    Other objects are kept as they are. Nesting past the limit, a cycle included, is refused.
    """
    # A part that is referred to twice is copied once, or 64 levels could hold 2**64 copies.
    # Each entry holds its original too, so that no other object can take over the id.
    copies: dict[int, tuple[object, object]] = {}

    def copy(node: object, depth: int) -> object:
        if type(node) in _IMMUTABLE:
            return node
        if id(node) not in copies:
            copies[id(node)] = node, copy_new(node, depth)
        return copies[id(node)][1]

    def copy_new(node: object, depth: int) -> object:
        if is_array(node) and node.dtype == object and node.ndim:
            # This is how pandas holds a list.
            node = check_list(node, path, "values", limits)
        if not isinstance(node, Mapping | list | tuple):
            return _copy_leaf(node, path, limits)
        if depth >= limits.max_nesting:
            raise too_deep(path, limits)
        if isinstance(node, Mapping):
            return {key: copy(item, depth + 1) for key, item in node.items()}
        items = [copy(item, depth + 1) for item in node]
        if isinstance(node, list):
            return items
        return node._make(items) if hasattr(node, "_make") else tuple(items)

    return copy(value, 0)


def check_options(value: object, path: str, limits: Limits = DEFAULT_LIMITS) -> dict[str, object]:
    """A copy of keyword arguments that are passed on to a processor, a template or an engine."""
    for key in check_mapping(value, path):
        check_name(key, f"a key of {path}")
    options = dict(copy_tree(value, path, limits))
    RepeatCounter().walk(options, path)
    return options


def check_image_size(size: tuple[int, int], path: str, limits: Limits) -> None:
    """Raise `InputError` for an image that is empty or has too many pixels."""
    width, height = size
    finding = f"{path} has an image of {width}x{height} pixels"
    if width * height > limits.max_image_pixels:
        raise over_limit(finding, limits, "max_image_pixels")
    if not width * height:
        raise InputError(f"{finding}, which is empty")


def _copy_leaf(value: object, path: str, limits: Limits) -> object:
    if is_tensor(value):
        return value.detach().clone()
    if is_array(value):
        return value.copy()
    if is_image(value):
        return _copy_image(value, path, limits)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return value


def _copy_image(image: Image, path: str, limits: Limits) -> Image:
    # Copying may decode an image that is only opened so far, so its size is checked first.
    check_image_size(image.size, path, limits)
    try:
        return _reopened(image, limits) or image.copy()
    except Exception as error:
        # Pillow's decoders raise a dozen kinds of error on a damaged file.
        reason = str(error) or "its file is closed"
        raise InputError(f"{path} has an image that cannot be decoded: {reason}") from error


def _reopened(image: Image, limits: Limits) -> Image | None:
    """Copy an image that is not decoded yet, by opening a copy of its file's bytes.

    The bridge copies on the event loop, and this leaves the decoding to its worker thread. The
    result is `None` if the image cannot be copied in this way.
    """
    import PIL.ImageFile

    if not isinstance(image, PIL.ImageFile.ImageFile) or image.fp is None:
        return None
    if not image.tile or image.tell():
        return None
    # Pillow opens a camera's MPO file with its JPEG reader.
    formats = ["JPEG" if image.format == "MPO" else str(image.format)]
    with suppress(Exception):
        position = image.fp.tell()
        try:
            if image.fp.seek(0, io.SEEK_END) > limits.max_media_bytes:
                return None
            image.fp.seek(0)
            copy = PIL.Image.open(io.BytesIO(image.fp.read()), formats=formats)
        finally:
            image.fp.seek(position)
        # The effect of `draft()` and edited metadata are not in the file.
        state = ("size", "mode", "tile", "info")
        if all(getattr(copy, name) == getattr(image, name) for name in state):
            return copy
    return None
