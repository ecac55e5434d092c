"""Checks of the structure of a prompt's media, uuids and processor options. No item is opened."""

import numbers
from collections.abc import Mapping
from typing import Final

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import check_keys, join_path
from promptwire.inputs._limits import Limits, over_limit
from promptwire.inputs._system import is_array, is_image, is_tensor
from promptwire.inputs._values import (
    check_list,
    check_mapping,
    check_name,
    check_options,
    copy_tree,
)

MODALITIES: Final = ("image", "audio", "video")
MEDIA_KEYS = frozenset(
    {"multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs", "media_io_kwargs"}
)

_BATCH_AXES = {"image": 4, "video": 5}
_MAX_BATCH = 2**16


def check_media(
    given: Mapping[str, object], path: str, limits: Limits, *, copy: bool, complete: bool
) -> dict[str, object]:
    """Check the media keys of a prompt, and return those that are not empty in normal form.

    `complete` means that the prompt has no other source of items, such as the parts of a chat, so
    there must be as many uuids as items.
    """
    data_path = join_path(path, "multi_modal_data")
    uuid_path = join_path(path, "multi_modal_uuids")
    uuids = {
        modality: names
        for modality, value in _by_modality(given.get("multi_modal_uuids"), uuid_path).items()
        if (names := _uuids(value, f"{uuid_path}[{modality!r}]"))
    }
    data: dict[str, list[object]] = {}
    for modality, value in _by_modality(given.get("multi_modal_data"), data_path).items():
        if value is None:
            items: list[object] = [None] * len(uuids.get(modality, ()))
        else:
            items = split_items(modality, value)
        if items:
            data[modality] = items

    count = sum(map(len, data.values()))
    if count > limits.max_media_items:
        raise over_limit(f"{data_path} has {count} items", limits, "max_media_items")
    for modality in MODALITIES:
        items, names = data.get(modality, []), uuids.get(modality, [])
        if names and (complete or items) and len(names) != len(items):
            raise InputError(
                f"{uuid_path}[{modality!r}] has {len(names)} entries, "
                f"but multi_modal_data has {len(items)} {modality} items"
            )
        for i, item in enumerate(items):
            item_path = f"{data_path}[{modality!r}][{i}]"
            if item is None and not (names and names[i]):
                raise InputError(f"{item_path} is None, and has no uuid to find it by")
            if copy:
                items[i] = copy_tree(item, item_path, limits)

    options = given.get("mm_processor_kwargs")
    if options is not None:
        options = check_options(options, join_path(path, "mm_processor_kwargs"), limits)
    checked = {
        "multi_modal_data": data,
        "multi_modal_uuids": uuids,
        "mm_processor_kwargs": options,
        "media_io_kwargs": _io_options(given, join_path(path, "media_io_kwargs"), limits),
    }
    return {key: value for key, value in checked.items() if value}


def _io_options(given: Mapping[str, object], path: str, limits: Limits) -> dict[str, object]:
    return {
        modality: options
        for modality, value in _by_modality(given.get("media_io_kwargs"), path).items()
        if value is not None and (options := check_options(value, f"{path}[{modality!r}]", limits))
    }


def _by_modality(value: object, path: str) -> Mapping[str, object]:
    mapping = {} if value is None else check_mapping(value, path)
    check_keys(mapping, MODALITIES, path, noun="modality")
    return mapping


def _uuids(value: object, path: str) -> list[str | None]:
    if value is None:
        return []
    names = [value] if isinstance(value, str) else check_list(value, path, "strings")
    return [
        None if name is None else check_name(name, f"{path}[{i}]") for i, name in enumerate(names)
    ]


def split_items(modality: str, value: object) -> list[object]:
    """Return the media items in a value, which may be one item or several, as a new list."""
    if is_array(value) and value.dtype == object and value.ndim == 1:
        value = list(check_list(value, modality, "items"))
    if (is_array(value) or is_tensor(value)) and value.ndim == _BATCH_AXES.get(modality):
        # An empty array can have any length, and each row would become an object.
        if len(value) > _MAX_BATCH:
            raise InputError(f"an array of {len(value):,} {modality} items is far too many")
        return list(value)
    if not isinstance(value, list | tuple):
        return [value]
    if modality == "audio":
        # Samples, or samples and a rate in either order.
        is_one = any(isinstance(part, numbers.Number) for part in value[:2])
    elif modality == "video":
        # Frames, or frames with their rate or metadata.
        is_one = any(_is_frame(part) or _is_timing(part) for part in value[:2])
    else:
        is_one = False
    return [value] if is_one else list(value)


def _is_timing(value: object) -> bool:
    if isinstance(value, Mapping):
        # `datasets` holds a whole file as a dict with these keys.
        return "bytes" not in value and "path" not in value
    return isinstance(value, numbers.Number)


def _is_frame(value: object) -> bool:
    return is_image(value) or ((is_array(value) or is_tensor(value)) and value.ndim < 4)
