"""Turns the replies that a session holds as ids into messages."""

from collections.abc import Sequence
from typing import cast

from promptwire.preprocess._chat.render import ChatTemplate, Message
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.turns.entry import Entry, Reply
from promptwire.preprocess._chat.turns.state import ChatState


def reply_message(
    template: ChatTemplate,
    parser: ReplyParser,
    state: ChatState,
    entry: Entry,
    eos_ids: Sequence[int],
) -> Message:
    """The parsed message of an entry's reply, with the call ids that the tool messages use."""
    reply = entry.reply or Reply()
    parsed = parser.try_parse(reply.prefix, reply.ids, state.all_options[entry.options].tools)
    if parsed is None:
        return {"role": "assistant", "content": reply_text(template, reply, eos_ids)}
    calls, answered = parsed.get("tool_calls", []), entry.message.get("tool_calls") or []
    if len(calls) == len(answered):
        own_ids = {call["id"] for call in calls}
        for call, dummy in zip(calls, answered, strict=True):
            if dummy.get("id") and dummy["id"] not in own_ids:
                call["id"] = str(dummy["id"])
    return cast(Message, parsed)


def reply_text(template: ChatTemplate, reply: Reply, eos_ids: Sequence[int]) -> str:
    """A reply's text without the tokens that end it."""
    ends = template.end_tokens
    closing = ends.stop_tokens.union(ends.answer.closing_tokens)
    ids = list(reply.ids)
    while ids and (ids[-1] in eos_ids or template.controls.texts.get(ids[-1]) in closing):
        ids.pop()
    return reply.prefill + template.tokenizer.decode(ids, skip_special_tokens=False)
