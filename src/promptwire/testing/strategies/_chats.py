"""Strategies for chats, including content that spells special tokens."""

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs import ChatPrompt
from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._media import items
from promptwire.testing.strategies._target import Target, target_of
from promptwire.testing.strategies._text import salts, texts
from promptwire.testing.strategies._tools import Tool, tool_lists

_PLAIN = texts((), 40)


def chat_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_turns: int = 4
) -> st.SearchStrategy[ChatPrompt]:
    """Draw chats, some with a system message, content parts, images, tool calls and reasoning.

    User content and tool results may spell special tokens and media placeholders, even across two
    parts. Each call fits its tool's schema, and has its result. With a preprocessor, calls and
    reasoning are drawn only if the model's template prints them.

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
    """Draw a chat. Only the first turn of a session may have a system message, tools or a salt."""
    messages: list[dict[str, object]] = []
    if first_turn and draw(st.booleans()):
        messages.append({"role": "system", "content": draw(_PLAIN)})
    tools = draw(tool_lists()) if first_turn and target.max_calls and draw(st.booleans()) else []
    for turn, content in enumerate(
        draw(st.lists(_user_contents(target), min_size=1, max_size=max_turns))
    ):
        if turn:
            messages.append(draw(_replies(target, _PLAIN)))
        messages.append({"role": "user", "content": content})
        for _ in range(draw(st.integers(0, 2)) if tools else 0):
            messages += draw(_calls_and_results(target, tools, first_number=len(messages)))
    chat: ChatPrompt = {"messages": messages}
    if tools:
        chat["tools"] = [tool.schema() for tool in tools]
    if first_turn and (salt := draw(salts())):
        chat["cache_salt"] = salt
    return chat


@st.composite
def _replies(
    draw: st.DrawFn, target: Target, contents: st.SearchStrategy[str]
) -> dict[str, object]:
    reply: dict[str, object] = {"role": "assistant", "content": draw(contents)}
    if target.takes_reasoning and draw(st.booleans()):
        reply["reasoning_content"] = draw(_PLAIN)
    return reply


@st.composite
def _calls_and_results(
    draw: st.DrawFn, target: Target, tools: list[Tool], first_number: int
) -> list[dict[str, object]]:
    called = draw(st.lists(st.sampled_from(tools), min_size=1, max_size=target.max_calls))
    calls = [tool.call(i, draw(tool.arguments())) for i, tool in enumerate(called, first_number)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": draw(_untrusted_texts(target))}
        for call in calls
    ]
    return [draw(_replies(target, st.just("") | _PLAIN)) | {"tool_calls": calls}, *results]


def _untrusted_texts(target: Target) -> st.SearchStrategy[str]:
    return texts((*target.markers, *(text for _, text in target.placeholders if text)), 60)


@st.composite
def _user_contents(draw: st.DrawFn, target: Target) -> object:
    text = draw(_untrusted_texts(target))
    if not draw(st.booleans()):
        return text
    cut = draw(st.integers(0, len(text)))
    parts = [{"type": "text", "text": piece} for piece in (text[:cut], text[cut:]) if piece]
    if "image" in dict(target.placeholders) and draw(st.booleans()):
        parts.insert(0, {"type": "image", "image": draw(items("image"))})
    return parts
