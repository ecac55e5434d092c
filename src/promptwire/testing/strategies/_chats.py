"""Strategies for chats, including content that spells special tokens."""

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs import ChatPrompt
from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._media import items
from promptwire.testing.strategies._target import Target, target_of
from promptwire.testing.strategies._text import salts, texts


def chat_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_turns: int = 4
) -> st.SearchStrategy[ChatPrompt]:
    """Draw chats, some with a system message, content parts and images.

    User content may spell special tokens and media placeholders, even across two parts.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.
        max_turns: The most user turns in a chat.

    Returns:
        A strategy for `ChatPrompt`.

    Raises:
        InvalidArgument: An argument is invalid, or the model has no working chat template.
    """
    target = target_of(preprocessor, max_turns=max_turns)
    if not target.takes_chats:
        raise InvalidArgument(f"{preprocessor!r} has no chat template that renders a chat")
    return target.accepted(chats(target, max_turns))


@st.composite
def chats(
    draw: st.DrawFn, target: Target, max_turns: int, *, first_turn: bool = True
) -> ChatPrompt:
    """Draw a chat. Only the first turn of a session may have a system message or a salt."""
    plain = texts((), 40)
    messages: list[dict[str, object]] = []
    if first_turn and draw(st.booleans()):
        messages.append({"role": "system", "content": draw(plain)})
    for turn, content in enumerate(
        draw(st.lists(_user_contents(target), min_size=1, max_size=max_turns))
    ):
        if turn:
            messages.append({"role": "assistant", "content": draw(plain)})
        messages.append({"role": "user", "content": content})
    chat: ChatPrompt = {"messages": messages}
    if first_turn and (salt := draw(salts())):
        chat["cache_salt"] = salt
    return chat


@st.composite
def _user_contents(draw: st.DrawFn, target: Target) -> object:
    placeholders = dict(target.placeholders)
    text = draw(texts((*target.markers, *filter(None, placeholders.values())), 60))
    if not draw(st.booleans()):
        return text
    cut = draw(st.integers(0, len(text)))
    parts = [{"type": "text", "text": piece} for piece in (text[:cut], text[cut:]) if piece]
    if "image" in placeholders and draw(st.booleans()):
        parts.insert(0, {"type": "image", "image": draw(items("image"))})
    return parts
