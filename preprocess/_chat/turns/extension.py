"""One chat turn of a session: the ids to append, and the state after them."""

import dataclasses

from promptwire.inputs import InputError
from promptwire.inputs._checks import CheckedChat
from promptwire.preprocess._chat.render import Chunk, ModelTemplates, text_of
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.turns.continuation import (
    pair_further_results,
    text_after_message,
    text_after_reply,
    text_to_withhold,
)
from promptwire.preprocess._chat.turns.conversation import reply_message
from promptwire.preprocess._chat.turns.entry import Entry, Reply
from promptwire.preprocess._chat.turns.items import without_items
from promptwire.preprocess._chat.turns.state import ChatState
from promptwire.preprocess._chat.turns.window import Window, advance

_PROMPT_TAIL_CHARS = 160


def extend_chat(
    templates: ModelTemplates,
    parser: ReplyParser,
    state: ChatState | None,
    chunk: Chunk,
    chat: CheckedChat,
    first: bool,
) -> tuple[list[int], ChatState]:
    """The ids that a session appends for a chunk, and the new state. See `ChatRenderer.extend`."""
    template, encoder = chunk.template, chunk.template.encoder
    if state is None:
        state = ChatState(template=template.jinja.digest, all_options=(chunk.options,), first=first)
    elif state.template != template.jinja.digest:
        raise InputError(
            "this session was begun with another chat template; open the model with that "
            "one, and give any tools with the first turn"
        )
    history, text = _render(parser, state, chunk)
    all_options, window = state.all_options, state.window
    if chunk.options != state.options:
        all_options, window = (*all_options, chunk.options), Window()
    entries = _entries(chunk, chat, len(all_options) - 1)
    reply, withheld = _open_reply(chunk, text), ""
    if reply is not None and chunk.continue_final:
        final = entries.pop()
        reply = reply._replace(continued=final.given or final.message)
    elif reply is not None and chunk.tool_choice != "auto":
        forced = parser.forced_opening(chunk, text)
        text += forced
        reply = Reply(reply.prompt, template.controls.unmask(forced), tool_choice=chunk.tool_choice)
    history += tuple(entries)
    window = advance(window, template, history, chunk.options)
    if reply is None and not chunk.generate:
        messages = [entry.message for entry in window.of(history)]
        ending = text_to_withhold(template, messages, chunk.options)
        if text.endswith(ending):
            text, withheld = text.removesuffix(ending), ending

    if state.has_begun:
        ids = encoder.encode_after(state.last_id, text, trusted=chunk.trusted)
    elif first:
        ids = templates.with_bos(encoder.encode(text, trusted=chunk.trusted))
    else:
        ids = encoder.encode_after(
            None, text.removeprefix(template.leading_bos), trusted=chunk.trusted
        )
    return ids, dataclasses.replace(
        state,
        all_options=all_options,
        history=history,
        reply=reply,
        withheld=withheld,
        window=window,
        last_id=ids[-1] if ids else state.last_id,
    )


def _render(parser: ReplyParser, state: ChatState, chunk: Chunk) -> tuple[tuple[Entry, ...], str]:
    """The history before the chunk, with any reply that it ends, and the chunk's masked text."""
    if not state.has_begun:
        return state.preamble, chunk.render([entry.message for entry in state.preamble])
    if state.reply is None:
        history = pair_further_results(state.history, chunk)
        return history, text_after_message(dataclasses.replace(state, history=history), chunk)
    open_entry = Entry({"role": "assistant"}, reply=state.reply, options=-1)
    parsed = reply_message(parser, state, open_entry)
    text, entry = text_after_reply(state, state.reply, parsed, chunk)
    return (*state.history, entry), text


def _entries(chunk: Chunk, chat: CheckedChat, options: int) -> list[Entry]:
    given = map(without_items, chat["messages"])
    return [
        Entry(adapted, None if original == adapted else original, None, chunk.trusted, options)
        for adapted, original in zip(chunk.messages, given, strict=True)
    ]


def _open_reply(chunk: Chunk, text: str) -> Reply | None:
    """The assistant's turn that the chunk's masked text ends in, if it ends in one."""
    unmask = chunk.template.controls.unmask
    if not chunk.continue_final:
        return Reply(unmask(text[-4096:])[-_PROMPT_TAIL_CHARS:]) if chunk.generation else None
    if chunk.messages[-1]["role"] != "assistant":
        raise InputError(
            f"in a session, {chunk.path} must end with an assistant message for "
            "continue_final_message"
        )
    text = unmask(text)
    prompt = text.rstrip().removesuffix(text_of(chunk.messages[-1]).rstrip())
    return Reply(prompt[-_PROMPT_TAIL_CHARS:], text[len(prompt) :])
