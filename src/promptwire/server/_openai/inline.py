"""Checks that a chat from a request holds all its content, and names no file, URL or cache key."""

from collections.abc import Mapping

from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._checks import CheckedChat
from promptwire.server._schemas import check_references

# The values of these keys are decoded as base64, and never opened.
_INLINE_KEYS = ("type", "base64", "input_audio")


def check_chat_is_inline(chat: CheckedChat) -> None:
    """Raise unless every media item is in the body. It holds for a bridge with a fetcher too."""
    for i, message in enumerate(chat["messages"]):
        content = message.get("content")
        for j, part in enumerate(content if isinstance(content, list) else ()):
            if part["type"] not in ("text", "tool_reference"):
                _check_part(part, f"messages[{i}].content[{j}]")
    if chat.get("tool_choice", "auto") not in ("auto", "none"):
        # A forced call is compiled into a grammar.
        check_references(chat.get("tools"), "tools")


def _check_part(part: Mapping[str, object], path: str) -> None:
    if part["type"] == "prompt_embeds":
        raise UnsupportedError(f"{path} holds embeddings, which a request cannot send")
    if "uuid" in part:
        raise UnsupportedError(
            f"{path}.uuid would name an item in a cache that all clients share; take it out"
        )
    for key, source in part.items():
        if isinstance(source, Mapping) and source.keys() <= {"url", "detail"}:
            source = source.get("url")
        if key not in _INLINE_KEYS and not (isinstance(source, str) and source.startswith("data:")):
            raise InputError(
                f"{path}.{key[:100]} must be a data: URL, since no file or URL that a request "
                "names is read"
            )
