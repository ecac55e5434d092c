"""Moves media out of messages and into the prompt, leaving an empty part for the template."""

import base64
from collections.abc import Collection, Mapping, Sequence

from promptwire.inputs import InputError, Limits
from promptwire.inputs._checks import CheckedChat
from promptwire.inputs._values import check_keys, check_mapping, check_name, check_text, join_path
from promptwire.preprocess._chat.render.messages import Message, parts_by_index

MODALITIES = {
    "image": "image",
    "image_url": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "video": "video",
    "video_url": "video",
}


def extract_media(
    chat: CheckedChat, supported: Collection[str], path: str, limits: Limits
) -> tuple[Sequence[Message], dict[str, object]]:
    """The messages without their media, and the prompt's keys that hold the media.

    `supported` are the modalities that the model has a placeholder for.
    """
    messages = list(chat["messages"])
    data, uuids = dict(chat.get("multi_modal_data", {})), dict(chat.get("multi_modal_uuids", {}))
    found: dict[str, list[tuple[object, str | None]]] = {}
    for i, content in parts_by_index(messages).items():
        parts = list(content)
        for j, part in enumerate(parts):
            if modality := MODALITIES.get(str(part["type"])):
                where = f"{join_path(path, 'messages')}[{i}].content[{j}]"
                # A model with no video placeholder takes a video's frames as images.
                shown = "image" if modality == "video" and modality not in supported else modality
                if shown not in supported:
                    raise InputError(f"{where} is {modality}, which this model does not take")
                item, uuid = _read_part(part, where, limits)
                given = modality in data
                if given and item is not None:
                    raise InputError(
                        f"{where} has its own {modality}, but so has multi_modal_data; give every "
                        f"{modality} in one of the two places"
                    )
                if not given and item is None and uuid is None:
                    raise InputError(
                        f"{where} has no {modality}; give it as {modality!r}, 'url' or 'path', or "
                        "in multi_modal_data"
                    )
                found.setdefault(modality, []).append((item, uuid))
                parts[j] = {"type": shown, shown: ""}
        messages[i] = {**messages[i], "content": parts}

    uuids_path = join_path(path, "multi_modal_uuids")
    for modality, items in found.items():
        data.setdefault(modality, [item for item, _ in items])
        if any(uuid is not None for _, uuid in items):
            if modality in uuids:
                raise InputError(f"{uuids_path}.{modality} cannot go with a uuid in a part")
            uuids[modality] = [uuid for _, uuid in items]
    for modality, names in uuids.items():
        if len(names) != len(data.get(modality, ())):
            raise InputError(
                f"{uuids_path}.{modality} has {len(names)} entries, but the "
                f"chat has {len(data.get(modality, ()))} {modality} items"
            )
    keys = {"multi_modal_data": data, "multi_modal_uuids": uuids}
    return messages, {key: value for key, value in keys.items() if value}


def _read_part(part: Mapping[str, object], path: str, limits: Limits) -> tuple[object, str | None]:
    """A part's item and uuid, from OpenAI's spelling or from transformers'."""
    part = {key: value for key, value in part.items() if value is not None}
    kind = str(part["type"])
    uuid = check_name(part["uuid"], f"{path}.uuid") if "uuid" in part else None
    sources = (kind, "url", "path", "base64") if kind == MODALITIES[kind] else (kind,)
    check_keys(part, {"type", "uuid", *sources}, path)
    given = [key for key in sources if key in part]
    if len(given) > 1:
        raise InputError(f"{path} has both {given[0]!r} and {given[1]!r}; give one of them")
    if not given:
        return None, uuid

    value, where = part[given[0]], f"{path}.{given[0]}"
    if given[0] == "base64":
        return _decode_base64(value, where, limits), uuid
    if kind == "input_audio":
        # `format` is not needed: it is detected from the bytes.
        check_keys(audio := check_mapping(value, where), ("data", "format"), where)
        return _decode_base64(audio.get("data"), f"{where}.data", limits), uuid
    if kind.endswith("_url") and isinstance(value, Mapping):
        check_keys(value, ("url", "detail"), where)
        if value.get("detail") not in (None, "auto"):
            raise InputError(
                f"{where}.detail can only be 'auto'; set the resolution in mm_processor_kwargs"
            )
        # A data: URL may exceed the limit on text, so only the limit on media applies to it.
        url = value.get("url")
        return url if isinstance(url, str) and url else check_name(url, f"{where}.url"), uuid
    return value, uuid


def _decode_base64(value: object, path: str, limits: Limits) -> bytes | str:
    text = value if isinstance(value, str) else check_text(value, path)
    if text.startswith("data:"):
        return text
    if len(text) * 3 // 4 > limits.max_media_bytes + 2:
        raise InputError(
            f"{path} is larger than limits.max_media_bytes ({limits.max_media_bytes:,})"
        )
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise InputError(f"{path} is not valid base64: {error}") from None
