"""Chats, whose content tries to spell control tokens."""

from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs import ChatPrompt
from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._media import items
from promptwire.testing.strategies._target import Target, check_size, target_of
from promptwire.testing.strategies._text import salts, texts


def chat_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_turns: int = 4
) -> st.SearchStrategy[ChatPrompt]:
    """Chats of up to `max_turns` user turns, at times with a system message, parts and images.

    User content spells special tokens and placeholders, also across two parts.
    """
    check_size(max_turns, "max_turns")
    target = target_of(preprocessor)
    if not target.takes_chats:
        raise InvalidArgument(f"{preprocessor!r} has no chat template that renders a chat")
    return target.accepted(chats(target, max_turns))


@st.composite
def chats(draw: st.DrawFn, target: Target, max_turns: int, *, opening: bool = True) -> ChatPrompt:
    """Without `opening`, only messages that may come in the middle of a session."""
    plain = texts((), 40)
    messages: list[dict[str, Any]] = []
    if opening and draw(st.booleans()):
        messages.append({"role": "system", "content": draw(plain)})
    for turn, content in enumerate(
        draw(st.lists(_user_contents(target), min_size=1, max_size=max_turns))
    ):
        if turn:
            messages.append({"role": "assistant", "content": draw(plain)})
        messages.append({"role": "user", "content": content})
    chat: ChatPrompt = {"messages": messages}
    if opening and (salt := draw(salts())):
        chat["cache_salt"] = salt
    return chat


@st.composite
def _user_contents(draw: st.DrawFn, target: Target) -> Any:
    placeholders = dict(target.placeholders)
    text = draw(texts((*target.markers, *filter(None, placeholders.values())), 60))
    if not draw(st.booleans()):
        return text
    cut = draw(st.integers(0, len(text)))
    parts = [{"type": "text", "text": piece} for piece in (text[:cut], text[cut:]) if piece]
    if "image" in placeholders and draw(st.booleans()):
        parts.insert(0, {"type": "image", "image": draw(items("image"))})
    return parts
