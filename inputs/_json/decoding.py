"""JSON trees to values. No file is opened, and no class is looked up by name."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._json.binary import from_base64, image_size, load_image, load_safetensors
from promptwire.inputs._json.tags import MEMBERS, NON_FINITE, TAG
from promptwire.inputs._json.text import member, value_depth
from promptwire.inputs._keys import check_keys, describe, join_path
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits
from promptwire.inputs._processed import PlaceholderRange
from promptwire.inputs._sampling import SamplingParams
from promptwire.inputs._system import Image
from promptwire.inputs._values import check_int, check_list, check_mapping

_CONTAINERS = frozenset({list, dict})
_TOKEN_ID = re.compile("[0-9]{1,19}")


def decode(tree: Any, path: str = "", limits: Limits = DEFAULT_LIMITS) -> Any:
    """The value that `encode` made this tree from. A bad tag is an `InputError`."""
    return _Decoder(limits).decode(tree, path, 0)


def params_from_fields(
    fields: object, path: str, base: SamplingParams | None = None
) -> SamplingParams:
    """`base`, or the defaults, with these decoded fields changed."""
    # JSON has one kind of number, and pandas writes an integer from a column with gaps as 2.0.
    changes: dict[str, Any] = {
        name: int(value) if _is_whole(value) else value
        for name, value in check_mapping(fields, path).items()
    }
    check_keys(changes, SamplingParams.__dataclass_fields__, path, noun="sampling parameter")
    if isinstance(biases := changes.get("logit_bias"), Mapping):
        changes["logit_bias"] = _by_token_id(biases, join_path(path, "logit_bias"))
    try:
        return SamplingParams(**changes) if base is None else base.replace(**changes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _by_token_id(biases: Mapping[Any, Any], path: str) -> dict[Any, Any]:
    """The keys of a JSON object are strings."""
    table = {}
    for key, bias in biases.items():
        token = int(key) if isinstance(key, str) and _TOKEN_ID.fullmatch(key) else key
        if token in table:
            raise InputError(f"{path} has the id {token} twice")
        table[token] = bias
    return table


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= 2**53


class _Decoder:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pixels = 0
        self._unwritten = 0

    def decode(self, tree: Any, path: str, depth: int) -> Any:
        if type(tree) not in _CONTAINERS:
            return tree
        if isinstance(tree, list):
            return self._decode_items(tree, path, depth)
        if TAG in tree:
            return self._decode_tagged(tree, path or "the value", depth)
        self._check_depth(path, depth)
        return {key: self.decode(item, member(path, key), depth + 1) for key, item in tree.items()}

    def _check_depth(self, path: str, depth: int) -> None:
        if depth >= value_depth(self._limits):
            raise InputError(
                f"{path} is nested deeper than limits.max_nesting ({self._limits.max_nesting})"
            )

    def _decode_items(self, tree: object, path: str, depth: int) -> list[Any]:
        self._check_depth(path, depth)
        items = check_list(tree, f"{path}.items", "values")
        if _CONTAINERS.isdisjoint(map(type, items)):
            return list(items)
        return [self.decode(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(items)]

    def _decode_tagged(self, tree: dict[str, Any], path: str, depth: int) -> Any:
        tag = _checked_tag(tree, path)
        match tag:
            case "tuple":
                return tuple(self._decode_items(tree["items"], path, depth))
            case "dict":
                return self._decode_pairs(tree["items"], path, depth)
            case "range":
                ends = [tree[name] for name in ("start", "stop", "step")]
                if any(type(end) is not int for end in ends) or not tree["step"]:
                    raise InputError(f"{path} must have an integer start, stop and non-zero step")
                start, stop, step = ends
                self._count_unwritten(-((start - stop) // step), path)
                return range(start, stop, step)
            case "float":
                if tree["value"] not in NON_FINITE:
                    raise InputError(f"{path}.value must be one of {', '.join(NON_FINITE)}")
                return float(tree["value"])
            case "bytes":
                return from_base64(tree["base64"], f"{path}.base64")
            case "path":
                if not isinstance(tree["path"], str):
                    raise InputError(f"{path}.path must be a string, not {describe(tree['path'])}")
                return Path(tree["path"])
            case "image":
                return self._decode_image(tree, path, depth)
            case "placeholder":
                return PlaceholderRange(
                    *(check_int(tree[name], join_path(path, name)) for name in ("offset", "length"))
                )
            case "sampling_params":
                self._check_depth(path, depth)
                return params_from_fields(self.decode(tree["fields"], path, depth + 1), path)
        array = load_safetensors(tree["safetensors"], path, as_tensor=tag == "tensor")
        if 0 in array.shape:
            self._count_unwritten(math.prod(filter(None, array.shape)), path)
        if tag == "scalar" and array.ndim:
            raise InputError(f"{path} must hold one number, not shape {array.shape}")
        return array[()] if tag == "scalar" else array

    def _count_unwritten(self, count: int, path: str) -> None:
        """A range or an empty tensor takes a few bytes, however many items it has to walk."""
        self._unwritten += max(0, count)
        if self._unwritten > self._limits.max_token_ids:
            raise InputError(
                f"{path} stands for more items than limits.max_token_ids "
                f"({self._limits.max_token_ids:,})"
            )

    def _decode_pairs(self, pairs: object, path: str, depth: int) -> dict[Any, Any]:
        self._check_depth(path, depth)
        mapping = {}
        for i, pair in enumerate(check_list(pairs, f"{path}.items", "pairs")):
            where = f"{path}.items[{i}]"
            if not isinstance(pair, list) or len(pair) != 2:
                raise InputError(f"{where} must be [key, value]")
            key = self.decode(pair[0], where, depth + 1)
            try:
                repeated = key in mapping
            except (TypeError, ValueError, OverflowError):
                raise InputError(f"{where} has {describe(key)} as its key") from None
            if repeated:
                raise InputError(f"{where} repeats an earlier key")
            mapping[key] = self.decode(pair[1], where, depth + 1)
        return mapping

    def _decode_image(self, tree: dict[str, Any], path: str, depth: int) -> Image:
        self._check_depth(path, depth)
        width, height = image_size(tree, path)
        # An image with no columns still has its rows allocated.
        pixels = max(width, 1) * max(height, 1)
        if pixels > self._limits.max_image_pixels:
            raise InputError(
                f"{path} has an image of {width}x{height} pixels, "
                f"but limits.max_image_pixels is {self._limits.max_image_pixels:,}"
            )
        # Blank pixels shrink a thousandfold, so a small text can ask for a great deal of memory.
        self._pixels += pixels
        budget = max(self._limits.max_video_pixels, DEFAULT_LIMITS.max_video_pixels)
        if self._pixels > budget:
            raise InputError(
                f"the images up to {path} have more than {budget:,} pixels in all; "
                "raise limits.max_video_pixels to read them"
            )
        image = load_image(tree, path)
        info = self.decode(tree.get("info", {}), join_path(path, "info"), depth + 1)
        image.info.update(check_mapping(info, join_path(path, "info")))
        return image


def _checked_tag(tree: dict[str, Any], path: str) -> str:
    tag = tree[TAG]
    if not isinstance(tag, str):
        raise InputError(f"{path}.{TAG} must be a string, not {describe(tag)}")
    check_keys([tag], MEMBERS, path, noun="tag")
    required, optional = MEMBERS[tag]
    check_keys(tree, (TAG, *required, *optional), path)
    for name in required:
        if name not in tree:
            raise InputError(f"{path} is tagged {tag!r}, but has no {name!r}")
    return tag
