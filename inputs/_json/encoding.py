"""Turns values into trees of plain JSON values."""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._json.binary import save_array, save_image, save_tensor, to_base64
from promptwire.inputs._json.tags import TAG
from promptwire.inputs._keys import describe, join_path, printable_path
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits, too_deep
from promptwire.inputs._processed import PlaceholderRange
from promptwire.inputs._sampling import SamplingParams, changed_fields
from promptwire.inputs._system import Image, is_array, is_image, is_tensor
from promptwire.inputs._values import RepeatCounter, copy_tree, max_value_depth

_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_MAX_INT_BITS = 14_000  # Python reads no integer of more than 4,300 digits.
_MAX_VALUES = 2**27


def encode(value: object, path: str = "", limits: Limits = DEFAULT_LIMITS) -> Any:
    """A tree of plain JSON values, from which `decode` makes an equal value."""
    tree = _Encoder(limits).encode(value, path, 0)
    RepeatCounter().walk(tree, path or "the value")
    return tree


def encode_params(params: SamplingParams, path: str = "") -> object:
    """The fields that differ from their defaults, as one would write them by hand."""
    fields = {name: _tuple_to_list(value) for name, value in changed_fields(params).items()}
    if params.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    if params.structured_outputs is not None:
        given = vars(params.structured_outputs).items()
        fields["structured_outputs"] = {name: _tuple_to_list(item) for name, item in given if item}
    return encode(fields, path)


def _tuple_to_list(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


class _Encoder:
    """Encodes one value, and counts its parts against a limit."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._count = 0
        # JSON spells out a part each time that it is referred to, so 64 levels could hold 2**64
        # values. Each part is encoded once, and counted each time. An entry keeps its original
        # alive, so that no other object can take over the id.
        self._done: dict[tuple[int, int], tuple[object, object, int]] = {}

    def encode(self, value: object, path: str, depth: int) -> object:
        if value is None or isinstance(value, bool):
            return value
        if type(value) is str or type(value) is int or type(value) is float:
            return _encode_plain(value, path)
        if (key := (id(value), depth)) in self._done:
            self._count += self._done[key][2]
        else:
            before = self._count
            tree = self._encode_new(value, path, depth)
            self._done[key] = value, tree, self._count - before
        if self._count > _MAX_VALUES:
            raise InputError(f"{path or 'the value'} has more than {_MAX_VALUES:,} parts")
        return self._done[key][1]

    def _encode_new(self, value: object, path: str, depth: int) -> object:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.number | numpy.bool_):
            return {TAG: "scalar", "safetensors": save_array(value, path)}
        if isinstance(value, str | int | float):
            return _encode_plain(value, path)
        if isinstance(value, bytes | bytearray | memoryview):
            return {TAG: "bytes", "base64": to_base64(bytes(value))}
        if isinstance(value, os.PathLike):
            return {TAG: "path", "path": _encode_plain(os.fsdecode(value), path)}
        if is_tensor(value):
            return {TAG: "tensor", "safetensors": save_tensor(value, path)}
        if is_array(value):
            return {TAG: "array", "safetensors": save_array(value, path)}
        if isinstance(value, range):
            ends = {name: getattr(value, name) for name in ("start", "stop", "step")}
            return {TAG: "range"} | {name: _encode_plain(end, path) for name, end in ends.items()}
        if isinstance(value, PlaceholderRange):
            return {TAG: "placeholder", "offset": int(value.offset), "length": int(value.length)}
        if isinstance(value, SamplingParams):
            return {TAG: "sampling_params", "fields": encode_params(value, path)}
        if depth >= max_value_depth(self._limits):
            raise too_deep(path, self._limits)
        if is_image(value):
            return self._encode_image(value, path, depth + 1)
        if isinstance(value, Mapping):
            return self._encode_mapping(value, path, depth + 1)
        if isinstance(value, Sequence):
            items = self._encode_items(value, path, depth + 1)
            return {TAG: "tuple", "items": items} if isinstance(value, tuple) else items
        raise InputError(f"{path or 'the value'} is {describe(value)}, which has no JSON form")

    def _encode_items(self, items: Sequence[object], path: str, depth: int) -> list[object]:
        self._count += len(items)
        if all(type(item) is int and item.bit_length() < 64 for item in items):
            return list(items)
        return [self.encode(item, f"{path}[{i}]", depth) for i, item in enumerate(items)]

    def _encode_mapping(self, mapping: Mapping[object, object], path: str, depth: int) -> object:
        self._count += len(mapping)
        pairs = [
            [
                self.encode(key, f"a key of {path or 'the value'}", depth),
                self.encode(item, printable_path(path, key) if type(key) is str else path, depth),
            ]
            for key, item in mapping.items()
        ]
        if all(isinstance(key, str) and key != TAG for key, _ in pairs):
            return {pair[0]: pair[1] for pair in pairs}
        return {TAG: "dict", "items": pairs}

    def _encode_image(self, original: Image, path: str, depth: int) -> object:
        # The copy is checked against the limits, and decoded if it was only opened so far.
        image = copy_tree(original, path, self._limits)
        members = {TAG: "image", **save_image(image)}
        # Transparency and EXIF orientation are in here, and they change what a model sees.
        info = {key: item for key, item in image.info.items() if _is_plain(item)}
        if info:
            members["info"] = self.encode(info, join_path(path, "info"), depth)
        return members


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, str | bytes | int | float) for item in items)


def _encode_plain(value: str | float, path: str) -> object:
    """A subclass, such as an enum, is written as the plain value that it equals."""
    if isinstance(value, str):
        if not value.isascii() and (found := _SURROGATE_PAIR.search(value)):
            raise InputError(
                f"{path} has two surrogates at offset {found.start()}, "
                "which JSON would join into one character"
            )
        return str.__str__(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {TAG: "float", "value": repr(float(value))}
    if value.bit_length() > _MAX_INT_BITS:
        raise InputError(f"{path} is an integer too large for JSON")
    return int(value)
