"""One chat turn of a session: the ids to append, and the state after them."""

import dataclasses

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render import Chunk, ModelTemplates, text_of
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.turns.continuation import continue_chat, text_to_withhold
from promptwire.preprocess._chat.turns.state import ChatState, Reply

_PROMPT_TAIL_CHARS = 160


def extend_chat(
    templates: ModelTemplates,
    parser: ReplyParser,
    state: ChatState | None,
    chunk: Chunk,
    first: bool,
) -> tuple[list[int], ChatState]:
    """The ids that a session appends for a chunk, and the new state. See `ChatRenderer.extend`."""
    template, encoder = chunk.template, chunk.template.encoder
    if state is None:
        state = ChatState(template=template.jinja.digest, options=chunk.options, first=first)
        text, history = chunk.render(), state.messages
    elif state.template == template.jinja.digest:
        text, history = continue_chat(parser, state, chunk)
    else:
        raise InputError(
            "this session was begun with another chat template; open the model with that "
            "one, and give any tools with the first turn"
        )

    messages, withheld = (*history, *chunk.messages), ""
    reply = _open_reply(chunk, text)
    if chunk.continue_final:
        messages = messages[:-1]
    elif not chunk.generation and not chunk.generate:
        ending = text_to_withhold(template, messages, chunk.options)
        text, withheld = (
            (text.removesuffix(ending), ending) if text.endswith(ending) else (text, "")
        )

    if state.messages:
        ids = encoder.encode_after(state.last_id, text, trusted=chunk.trusted)
    elif first:
        ids = templates.with_bos(encoder.encode(text, trusted=chunk.trusted))
    else:
        ids = encoder.encode_after(
            None, text.removeprefix(template.leading_bos), trusted=chunk.trusted
        )
    closed = () if state.reply is None else ((len(state.messages), state.reply),)
    return ids, dataclasses.replace(
        state,
        options=chunk.options,
        messages=messages,
        replies=state.replies + closed,
        reply=reply,
        withheld=withheld,
        last_id=ids[-1] if ids else state.last_id,
    )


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
