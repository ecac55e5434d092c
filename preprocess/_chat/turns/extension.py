"""One chat turn of a session: the ids to append, and the state after them."""

import dataclasses

from promptwire.inputs import InputError
from promptwire.inputs._checks import CheckedChat
from promptwire.preprocess._chat.render import Chunk, ModelTemplates, text_of
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.turns.continuation import continue_chat, text_to_withhold
from promptwire.preprocess._chat.turns.entry import Entry, Reply
from promptwire.preprocess._chat.turns.items import without_items
from promptwire.preprocess._chat.turns.state import ChatState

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
    history = state.history if state.has_begun else state.preamble
    if state.has_begun:
        text, dummy = continue_chat(parser, state, chunk)
        if dummy is not None:
            history += (Entry(dummy, reply=state.reply, options=len(state.all_options) - 1),)
    else:
        text = chunk.render([entry.message for entry in history])

    all_options = state.all_options + (() if chunk.options == state.options else (chunk.options,))
    entries = _entries(chunk, chat, len(all_options) - 1)
    reply, withheld = _open_reply(chunk, text), ""
    if reply is not None and chunk.continue_final:
        final = entries.pop()
        reply = reply._replace(continued=final.given or final.message)
    history += tuple(entries)
    if reply is None and not chunk.generate:
        ending = text_to_withhold(template, [entry.message for entry in history], chunk.options)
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
        last_id=ids[-1] if ids else state.last_id,
    )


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
