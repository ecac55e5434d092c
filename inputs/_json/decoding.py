"""Turns parsed JSON into values. No file is opened, and no class is looked up by name."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._json.binary import from_base64, image_size, load_image, load_safetensors
from promptwire.inputs._json.tags import MEMBERS, NON_FINITE, TAG
from promptwire.inputs._keys import check_keys, describe, join_path, printable_path
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits, over_limit, too_deep
from promptwire.inputs._processed import PlaceholderRange
from promptwire.inputs._sampling import DEFAULT_PARAMS, SamplingParams
from promptwire.inputs._system import Image
from promptwire.inputs._values import check_int, check_list, check_mapping, max_value_depth

_CONTAINERS = frozenset({list, dict})


def decode(tree: object, path: str = "", limits: Limits = DEFAULT_LIMITS) -> Any:
    """The value that `encode` made this tree from. A bad tag is an `InputError`."""
    return _Decoder(limits).decode(tree, path, 0)


def params_from_fields(
    fields: object, path: str, base: SamplingParams | None = None
) -> SamplingParams:
    """Sampling parameters from decoded JSON. Fields that are not given come from `base`."""
    changes = {name: _int_if_whole(value) for name, value in check_mapping(fields, path).items()}
    check_keys(changes, SamplingParams.__dataclass_fields__, path, noun="sampling parameter")
    if isinstance(biases := changes.get("logit_bias"), Mapping):
        changes["logit_bias"] = _by_token_id(biases, join_path(path, "logit_bias"))
    try:
        return (base or DEFAULT_PARAMS).replace(**changes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _by_token_id(biases: Mapping[object, object], path: str) -> dict[object, object]:
    """Turn the keys into token ids, since the keys of a JSON object are always strings."""
    table = {}
    for key, bias in biases.items():
        token = int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,19}", key) else key
        if token in table:
            raise InputError(f"{path} has the id {token} twice")
        table[token] = bias
    return table


def _int_if_whole(value: object) -> object:
    # JSON has one kind of number, and pandas writes an integer from a column with gaps as 2.0.
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


class _Decoder:
    """Decodes one tree, and counts its pixels and items against the limits."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pixels = 0
        self._implied_items = 0

    def decode(self, tree: object, path: str, depth: int) -> object:
        if type(tree) is list:
            return self._decode_items(tree, path, depth)
        if type(tree) is not dict:
            return tree
        if TAG in tree:
            return self._decode_tagged(tree, path or "the value", depth)
        self._check_depth(path, depth)
        return {
            key: self.decode(item, printable_path(path, key), depth + 1)
            for key, item in tree.items()
        }

    def _check_depth(self, path: str, depth: int) -> None:
        if depth >= max_value_depth(self._limits):
            raise too_deep(path, self._limits)

    def _decode_items(self, tree: object, path: str, depth: int) -> list[object]:
        self._check_depth(path, depth)
        items = check_list(tree, f"{path}.items", "values")
        if _CONTAINERS.isdisjoint(map(type, items)):
            return list(items)
        return [self.decode(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(items)]

    def _decode_tagged(self, tree: dict[str, object], path: str, depth: int) -> object:
        tag = _checked_tag(tree, path)
        match tag:
            case "tuple":
                return tuple(self._decode_items(tree["items"], path, depth))
            case "dict":
                return self._decode_pairs(tree["items"], path, depth)
            case "range":
                start, stop, step = tree["start"], tree["stop"], tree["step"]
                if not (type(start) is int and type(stop) is int and type(step) is int and step):
                    raise InputError(f"{path} must have an integer start, stop and non-zero step")
                self._count_implied_items(-((start - stop) // step), path)
                return range(start, stop, step)
            case "float":
                if tree["value"] not in NON_FINITE:
                    raise InputError(f"{path}.value must be one of {', '.join(NON_FINITE)}")
                return float(str(tree["value"]))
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
            self._count_implied_items(math.prod(filter(None, array.shape)), path)
        if tag == "scalar" and array.ndim:
            raise InputError(f"{path} must hold one number, not shape {array.shape}")
        return array[()] if tag == "scalar" else array

    def _count_implied_items(self, count: int, path: str) -> None:
        """Count the items of a range or an empty tensor, which take no room in the JSON."""
        self._implied_items += max(0, count)
        if self._implied_items > self._limits.max_token_ids:
            raise InputError(
                f"{path} stands for more items than limits.max_token_ids "
                f"({self._limits.max_token_ids:,})"
            )

    def _decode_pairs(self, pairs: object, path: str, depth: int) -> dict[object, object]:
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

    def _decode_image(self, tree: dict[str, object], path: str, depth: int) -> Image:
        self._check_depth(path, depth)
        width, height = image_size(tree, path)
        # An image with no columns still has its rows allocated.
        pixels = max(width, 1) * max(height, 1)
        if pixels > self._limits.max_image_pixels:
            finding = f"{path} has an image of {width}x{height} pixels"
            raise over_limit(finding, self._limits, "max_image_pixels")
        # Blank pixels compress a thousandfold, so a short text can need a great deal of memory.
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


def _checked_tag(tree: dict[str, object], path: str) -> str:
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
