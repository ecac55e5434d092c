"""Copies of what a caller hands over, so that neither side sees the other's changes."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

from promptwire.inputs._errors import InputError
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits
from promptwire.inputs._system import Image, Tensor, is_array, is_image, is_tensor

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def copy_tree(value: Any, path: str, limits: Limits = DEFAULT_LIMITS) -> Any:
    """Copy nested dicts, lists and tuples, with the arrays, tensors and images inside them.

    Any other object is kept as it is. Nesting past the limit, a cycle included, is refused.
    """
    # A part that is referred to twice is copied once, or 64 levels could hold 2**64 copies.
    # Each entry holds its original too, so that no other object can take over the id.
    copies: dict[int, tuple[object, Any]] = {}

    def copy(node: Any, depth: int) -> Any:
        if type(node) in _IMMUTABLE:
            return node
        if id(node) not in copies:
            copies[id(node)] = node, copy_new(node, depth)
        return copies[id(node)][1]

    def copy_new(node: Any, depth: int) -> Any:
        if not isinstance(node, Mapping | list | tuple):
            return _copy_leaf(node, path, limits)
        if depth >= limits.max_nesting:
            raise InputError(
                f"{path} is nested deeper than limits.max_nesting ({limits.max_nesting})"
            )
        if isinstance(node, Mapping):
            return {key: copy(item, depth + 1) for key, item in node.items()}
        items = [copy(item, depth + 1) for item in node]
        if isinstance(node, list):
            return items
        return node._make(items) if hasattr(node, "_make") else tuple(items)

    return copy(value, 0)


def shareable(tensor: Tensor) -> Tensor:
    """A copy whose own copies are free: they share its memory until one of them is written."""
    own = tensor.detach().clone()
    return own._lazy_clone() if hasattr(own, "_lazy_clone") else own


def check_image_size(size: tuple[int, int], path: str, limits: Limits) -> None:
    width, height = size
    if width * height > limits.max_image_pixels:
        raise InputError(
            f"{path} has an image of {width}x{height} pixels, "
            f"but limits.max_image_pixels is {limits.max_image_pixels:,}"
        )
    if not width * height:
        raise InputError(f"{path} has an image of {width}x{height} pixels, which is empty")


def _copy_leaf(value: Any, path: str, limits: Limits) -> Any:
    if is_tensor(value):
        return _copy_tensor(value.detach())
    if is_array(value):
        return value.copy()
    if is_image(value):
        return _copy_image(value, path, limits)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return value


def _copy_tensor(tensor: Tensor) -> Tensor:
    import torch

    # Any other tensor may have a NumPy view, whose writes torch would not see.
    is_shared = getattr(torch._C, "_is_cow_tensor", None)
    if is_shared and tensor.layout == torch.strided and is_shared(tensor):
        return torch._lazy_clone(tensor)
    return tensor.clone()


def _copy_image(image: Image, path: str, limits: Limits) -> Image:
    # Copying may decode an image that is only opened so far, so its size is checked first.
    check_image_size(image.size, path, limits)
    try:
        return _reopened(image, limits) or image.copy()
    except Exception as error:
        # Pillow's decoders raise a dozen kinds of error on a damaged file.
        reason = str(error) or "its file is closed"
        raise InputError(f"{path} has an image that cannot be decoded: {reason}") from error


def _reopened(image: Any, limits: Limits) -> Image | None:
    """An image that is not decoded yet, opened again on a copy of its file's bytes.

    The bridge copies on the event loop, and this leaves the decoding to its worker thread.
    """
    from PIL.Image import open as open_image

    stream = getattr(image, "fp", None)
    if stream is None or not image.tile or image.tell():
        return None
    with suppress(Exception):
        position = stream.tell()
        try:
            if stream.seek(0, io.SEEK_END) > limits.max_media_bytes:
                return None
            stream.seek(0)
            copy: Any = open_image(io.BytesIO(stream.read()), formats=_same_format(image))
        finally:
            stream.seek(position)
        # `draft` and edited metadata are not in the file.
        state = ("size", "mode", "tile", "info")
        if all(getattr(copy, name) == getattr(image, name) for name in state):
            return cast(Image, copy)
    return None


def _same_format(image: Image) -> list[str]:
    # Pillow opens a camera's MPO file with its JPEG reader.
    return ["JPEG" if image.format == "MPO" else str(image.format)]
