"""Turns the replies that a session holds as ids into messages."""

from collections.abc import Sequence
from typing import cast

from promptwire.preprocess._chat.render import ChatTemplate, Message, text_of
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.turns.entry import Entry, Reply
from promptwire.preprocess._chat.turns.state import ChatState
from promptwire.preprocess._chat.turns.tool_calls import with_ids_of


def reply_message(parser: ReplyParser, state: ChatState, entry: Entry) -> Message:
    """The parsed message of an entry's reply, with the call ids that the tool messages use."""
    parsed = parser.message(entry.reply or Reply(), state.all_options[entry.options])
    return with_ids_of(entry.message, cast(Message, parsed))


def for_template(template: ChatTemplate, message: Message) -> Message:
    """A parsed reply in the form that the template reads."""
    fields = {key: value for key, value in message.items() if key not in ("role", "content")}
    return template.adapter.message("assistant", text_of(message), **fields)


def reply_text(template: ChatTemplate, reply: Reply, eos_ids: Sequence[int]) -> str:
    """A reply's text without the tokens that end it."""
    ends = template.end_tokens
    closing = ends.stop_tokens.union(ends.answer.closing_tokens)
    ids = list(reply.ids)
    text = reply.prefill + template.tokenizer.decode(ids, skip_special_tokens=False)
    if ends.answer_ending and text.endswith(ends.answer_ending):
        return text.removesuffix(ends.answer_ending)
    while ids and (ids[-1] in eos_ids or template.controls.texts.get(ids[-1]) in closing):
        ids.pop()
    return reply.prefill + template.tokenizer.decode(ids, skip_special_tokens=False)
