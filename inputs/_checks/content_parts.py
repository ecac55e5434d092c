"""The parts of a message's content, from each spelling of OpenAI, vLLM and transformers."""

from collections.abc import Mapping

from promptwire.inputs._checks.chat_values import ChatValues, check_fields, without_nulls
from promptwire.inputs._checks.embeds import check_embeds
from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import check_keys
from promptwire.inputs._values import check_name, check_text, copy_tree

# Each type of text part, with the key that holds its text.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "thinking": "thinking",
    "refusal": "refusal",
}
# vLLM lets these parts go without a type.
_SELF_NAMING = ("image_url", "image_pil", "audio_url", "input_audio", "video_url")
_TYPES = frozenset(
    {*_TEXT_KEYS, *_SELF_NAMING, "image", "audio", "video", "input_image"}
    | {"prompt_embeds", "tool_reference"}
)
_REFUSED = {
    **dict.fromkeys(("file", "input_file"), "give the file's text, or its pages as images"),
    **dict.fromkeys(("image_embeds", "audio_embeds", "video_embeds"), "give the media itself"),
}
# These tell a provider what to cache, which cannot change a reply.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


def check_part(value: object, path: str, values: ChatValues, *, copy: bool) -> dict[str, object]:
    """A part in normal form. With `copy=False` it shares its media or tensor with `value`."""
    given = {"type": "text", "text": value} if isinstance(value, str) else check_fields(value, path)
    kind = _part_type(given, path)
    part = without_nulls(given) | {"type": kind}
    if kind in _TEXT_KEYS:
        key = _TEXT_KEYS[kind]
        text = check_text(part.pop(key, None), f"{path}.{key}", values.limits)
        if kind == "thinking":
            part.pop("closed", None)
        return values.copy_dict(part | {"type": "text", "text": text}, path)
    if kind == "tool_reference":
        check_name(part.get("name"), f"{path}.name")
        return values.copy_dict(part, path)

    values.count_item(path)
    for hint in _CACHE_HINTS:
        part.pop(hint, None)
    if kind == "prompt_embeds":
        check_keys(part, ("type", "data"), path)
        rows = check_embeds(part.get("data"), f"{path}.data", values.limits, copy=copy)
        return {"type": kind, "data": rows}
    part = _media_part(part)
    return dict(copy_tree(part, path, values.limits)) if copy else part


def _part_type(part: Mapping[str, object], path: str) -> str:
    given = part.get("type")
    if given is None:
        named = [key for key in (*_SELF_NAMING, *_REFUSED) if key in part]
        given = next((key for key in named if part[key] is not None), next(iter(named), None))
    kind = check_name(given, f"{path}.type")
    if kind in _REFUSED:
        raise InputError(f"{path} has the part type {kind!r}, which is not taken; {_REFUSED[kind]}")
    check_keys([kind], _TYPES, path, noun="part type")
    return kind


def _media_part(part: dict[str, object]) -> dict[str, object]:
    if part["type"] == "image_pil":
        renamed = {"image" if key == "image_pil" else key: item for key, item in part.items()}
        return renamed | {"type": "image"}
    if part["type"] in ("input_image", "image_url"):
        part["type"] = "image_url"
        # OpenAI's Responses API has `detail` beside the URL.
        detail = part.pop("detail", "auto")
        if not isinstance(detail, str) or detail != "auto":
            url = part.get("image_url")
            source = url if isinstance(url, Mapping) else {"url": url}
            part["image_url"] = {**source, "detail": detail}
    return part
