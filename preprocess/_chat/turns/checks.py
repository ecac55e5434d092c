"""The checks that make a session refuse a continuation which would not be the template's text."""

import re
from collections.abc import Callable, Sequence

from promptwire.inputs import EMBEDDING_ID, InputError
from promptwire.preprocess._chat.render import (
    SENTINEL,
    ChatTemplate,
    Chunk,
    Message,
    Options,
    TurnEnd,
    append_text,
)
from promptwire.preprocess._chat.turns.entry import Entry

_MESSAGE_TAG = SENTINEL[::-1]


def check_chat_can_begin(template: ChatTemplate, ids: Sequence[int]) -> None:
    """Refuse a first chat after ids that may be a chat already, whose messages are unknown."""
    # Embeddings that nothing follows are taken as a soft prompt.
    if EMBEDDING_ID in ids and ids[-1] != EMBEDDING_ID:
        held = "embeddings, which may be a chat"
    else:
        tokens = [token for token in ids if token != EMBEDDING_ID]
        text = template.tokenizer.decode(tokens, skip_special_tokens=False)
        if not any(header in text for header in template.end_tokens.role_headers()):
            return
        held = "a chat that was given as text or ids"
    raise InputError(
        f"the session holds {held}, so it cannot tell how to go on with messages; begin it with "
        "messages (an earlier session's `messages`, or one with a prompt_embeds part), or go on "
        "with text or ids"
    )


def check_messages_are_shown(
    history: Sequence[Message], chunk: Chunk, select: Callable[[str], str]
) -> None:
    """Refuse a chunk that has a message outside the text that `select` picks."""
    tagged = [
        append_text(message, f"{_MESSAGE_TAG}{i}x") if message.get("content") else message
        for i, message in enumerate(chunk.messages)
    ]
    rendered = select(chunk.template.render([*history, *tagged], chunk.options, chunk.generation))
    shown = set(re.findall(rf"{_MESSAGE_TAG}(\d+)x", rendered, re.IGNORECASE))
    for i, message in enumerate(chunk.messages):
        if message.get("content") and str(i) not in shown:
            raise InputError(
                f"the chat template leaves out {chunk.path}[{i}], a {message['role']} message, "
                "or moves it before text that is already in the session"
            )


def check_history_is_unchanged(earlier: Options, history: Sequence[Message], chunk: Chunk) -> None:
    """Refuse new tools or variables that would change the text before the history's sentinel."""
    messages = [*history, *chunk.messages]
    old, new = (chunk.template.render(messages, options) for options in (earlier, chunk.options))
    if old.rpartition(SENTINEL)[0] != new.rpartition(SENTINEL)[0]:
        key = "tools" if earlier.tools != chunk.options.tools else "chat_template_kwargs"
        raise InputError(
            f"{key} would change text that is already in the session, which only appends; give it "
            "with the first turn"
        )


def check_real_replies_agree(
    history: Sequence[Entry], chunk: Chunk, text: str, end: TurnEnd
) -> None:
    """Refuse a text that was found with dummy replies, unless the real ones give it too.

    Args:
        history: The entries before the chunk.
        chunk: The new messages.
        text: The masked text that would be appended.
        end: How the reply before the chunk ends, if there is one.
    """
    template = chunk.template

    def render(messages: list[Message]) -> str | None:
        return template.try_render([*messages, *chunk.messages], chunk.options, chunk.generation)

    real = render([entry.parsed or entry.message for entry in history])
    # A template may raise on sampled text. Then there is no rendering to disagree with.
    if real is None:
        return
    text = template.controls.unmask(text)
    # A finished reply's last token is compared too, so that nothing can come in between.
    closer = "".join(end.closing_tokens[-1:])
    if real.endswith(closer + text):
        return
    # The text is not always a rendering's end: it may be masked, or stop inside a message.
    dummy = render([entry.message for entry in history]) or ""
    size = len(text) + len(closer) * dummy.endswith(closer + text)
    if real[len(real) - size :] != dummy[len(dummy) - size :]:
        raise InputError(
            f"the chat template's text for {chunk.path} depends on what the model replied, in a "
            "way that a session cannot follow; send `session.messages` and the new messages as "
            "a request of its own"
        )
