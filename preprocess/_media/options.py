"""`mm_processor_kwargs`: a processor only logs an option that it does not know, so we refuse it."""

import inspect
from collections.abc import Mapping
from typing import Any

from promptwire.inputs import InputError
from promptwire.inputs._values import check_keys, check_mapping, join_path

GROUPS = {"image": "images_kwargs", "audio": "audio_kwargs", "video": "videos_kwargs"}
SAMPLING_OPTIONS = ("num_frames", "fps")

# These would describe the items wrongly, cut them short, or change the form of the result.
_RESERVED = frozenset(
    {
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
)
_NOT_OPTIONS = frozenset({"self", "args", "kwargs", "text", "images", "videos", "audio"})


def known_options(processor: Any, parts: Mapping[str, Any]) -> dict[str, frozenset[str]]:
    """The names that each group of options takes. The flat ones are under the empty name."""
    declared = getattr(processor.valid_processor_kwargs, "__annotations__", {})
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
    options: Mapping[str, Any], known: Mapping[str, frozenset[str]], path: str, group: str = ""
) -> None:
    for key, value in options.items():
        if key in _RESERVED:
            raise InputError(f"{join_path(path, key)} cannot be set: promptwire chooses it")
        check_keys([key], known[group] - _RESERVED, path, noun="option")
        if key in known:
            check_options(
                check_mapping(value, join_path(path, key)), known, join_path(path, key), key
            )


def options_for(modality: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The flat options and the modality's own group, as one dict."""
    flat = {key: value for key, value in options.items() if key not in GROUPS.values()}
    return flat | dict(options.get(GROUPS[modality], {}))


def _parameters(callable_object: Any) -> frozenset[str]:
    if callable_object is None:
        return frozenset()
    return frozenset(inspect.signature(callable_object.__call__).parameters) - _NOT_OPTIONS
