"""Checks `mm_processor_kwargs`. A processor only logs an unknown option, so we refuse it."""

import inspect
import math
from collections.abc import Mapping
from typing import cast

from promptwire.inputs import InputError, Limits
from promptwire.inputs._values import check_keys, check_mapping, join_path

Options = Mapping[str, object]

GROUPS = {"image": "images_kwargs", "audio": "audio_kwargs", "video": "videos_kwargs"}
SAMPLING_OPTIONS = ("num_frames", "fps")

# These would describe the items wrongly, cut them short, or change the form of the result.
_RESERVED = {
    "data_format",
    "device",
    "input_data_format",
    "max_length",
    "padding",
    "raw_speech",
    "return_metadata",
    "return_tensors",
    "truncation",
    "video_metadata",
}
_SIZE_OPTIONS = ("size", "crop_size", "pad_size", "max_image_size")
# No processor's own size is an edge this long, so one with such a size counts pixels in it.
_LONGEST_EDGE = 2**14
_NOT_OPTIONS = frozenset({"self", "args", "kwargs", "text", "images", "videos", "audio"})


def known_options(processor: object, parts: Mapping[str, object]) -> dict[str, frozenset[str]]:
    """The option names of each group, such as `images_kwargs`. Top-level ones are under `""`."""
    declared = getattr(getattr(processor, "valid_processor_kwargs", None), "__annotations__", {})
    known: dict[str, frozenset[str]] = {}
    for modality, part in parts.items():
        sources = (declared.get(GROUPS[modality]), getattr(part, "valid_kwargs", None))
        names = {name for source in sources for name in getattr(source, "__annotations__", ())}
        known[GROUPS[modality]] = frozenset(names | _parameters(part))
    if "image" in parts:
        known.setdefault(GROUPS["video"], frozenset(SAMPLING_OPTIONS))
    known[""] = frozenset(known).union(*known.values(), _parameters(processor))
    return known


def check_options(
    options: Options, known: Mapping[str, frozenset[str]], path: str, group: str = ""
) -> None:
    for key, value in options.items():
        where = join_path(path, key)
        if key in _RESERVED:
            raise InputError(f"{where} cannot be set: promptwire chooses it")
        check_keys([key], known[group] - _RESERVED, path, noun="option")
        if key in known:
            check_options(check_mapping(value, where), known, where, key)


def check_sizes(options: Options, parts: Mapping[str, object], path: str, limits: Limits) -> None:
    """Refuse options that would have the processor enlarge an image past the limit on pixels."""
    for modality in parts.keys() - {"audio"}:
        given = options_for(modality, options)
        pixels = {"min_pixels": max(_numbers(given.get("min_pixels")), default=0)}
        own = _numbers(getattr(getattr(parts[modality], "size", None), "longest_edge", None))
        for name in given.keys() & _SIZE_OPTIONS:
            size, edges = given[name], _numbers(given[name])
            if name == "size" and max(own, default=0) > _LONGEST_EDGE and isinstance(size, Mapping):
                # Here the edges are bounds on the area, and only the lower one enlarges.
                pixels[name] = max(_numbers(size.get("shortest_edge")), default=0)
            elif edges:
                pixels[name] = math.prod(sorted(edges)[-2:]) if edges[1:] else edges[0] * edges[0]
        for name, count in pixels.items():
            if count > limits.max_image_pixels:
                raise InputError(
                    f"{join_path(path, name)} would enlarge an image past "
                    f"limits.max_image_pixels ({limits.max_image_pixels:,})"
                )


def _numbers(value: object) -> list[float]:
    values = list(value.values()) if isinstance(value, Mapping) else value
    values = values if isinstance(values, list | tuple) else [values]
    return [number for number in values if isinstance(number, int | float)]


def options_for(modality: str, options: Options) -> dict[str, object]:
    """The top-level options and the modality's own group, as one dict."""
    flat = {key: value for key, value in options.items() if key not in GROUPS.values()}
    return flat | dict(cast(Options, options.get(GROUPS[modality], {})))


def _parameters(part: object) -> frozenset[str]:
    names = inspect.signature(part.__call__).parameters if callable(part) else ()
    return frozenset(names) - _NOT_OPTIONS
