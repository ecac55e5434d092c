"""Copies of what a caller hands over, so that neither side sees the other's changes."""

from collections.abc import Mapping
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._lazy import Image, is_array, is_image, is_tensor
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def copy_tree(value: Any, place: str, limits: Limits = DEFAULT_LIMITS) -> Any:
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
            return _copy_leaf(node, place, limits)
        if depth >= limits.max_nesting:
            raise InputError(
                f"{place} is nested deeper than limits.max_nesting ({limits.max_nesting})"
            )
        if isinstance(node, Mapping):
            return {key: copy(item, depth + 1) for key, item in node.items()}
        items = [copy(item, depth + 1) for item in node]
        if isinstance(node, list):
            return items
        return node._make(items) if hasattr(node, "_make") else tuple(items)

    return copy(value, 0)


def _copy_leaf(value: Any, place: str, limits: Limits) -> Any:
    if is_tensor(value):
        return value.detach().clone()
    if is_array(value):
        return value.copy()
    if is_image(value):
        return _copy_image(value, place, limits)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return value


def _copy_image(image: Image, place: str, limits: Limits) -> Image:
    # Copying decodes an image that is only opened so far, so its size is checked first.
    if image.width * image.height > limits.max_image_pixels:
        raise InputError(
            f"{place} has an image of {image.width}x{image.height} pixels, "
            f"but limits.max_image_pixels is {limits.max_image_pixels:,}"
        )
    try:
        return image.copy()
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{place} has an image that cannot be decoded: {error}") from error
