"""A session's past: its conversation, and its context as it was after an earlier turn."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypedDict, cast

from promptwire.inputs import InputError, ids_of, unexpanded_ids_of
from promptwire.inputs._checks import CheckedChat, CheckedMessage, checked_request
from promptwire.inputs._values import check_int, check_keys, check_mapping, check_text, copy_tree
from promptwire.preprocess._prepare.context import Context, extend, slice_context
from promptwire.preprocess._prepare.pipeline import Pipeline

if TYPE_CHECKING:
    from promptwire.preprocess._chat import Entry, SessionItems


class Mark(TypedDict):
    """How far a context's chat had come. With the context's length, it is enough to rewind."""

    options: int
    """How many versions the tools and variables had. It is 0 if there was no chat."""
    messages: int
    reply_ids: int | None
    """The length of the open reply, if there was one."""
    withheld: str


def mark(context: Context) -> Mark:
    if (chat := context.chat) is None:
        return Mark(options=0, messages=0, reply_ids=None, withheld="")
    return Mark(
        options=len(chat.all_options),
        messages=len(chat.history),
        reply_ids=None if chat.reply is None else len(chat.reply.ids),
        withheld=chat.withheld,
    )


def check_mark(value: object, path: str) -> Mark:
    """A mark from a file. `rewind` checks that it fits the context."""
    check_keys(saved := check_mapping(value, path), Mark.__annotations__, path)
    count = saved.get("reply_ids")
    return Mark(
        options=check_int(saved.get("options"), f"{path}.options"),
        messages=check_int(saved.get("messages"), f"{path}.messages"),
        reply_ids=None if count is None else check_int(count, f"{path}.reply_ids"),
        withheld=check_text(saved.get("withheld"), f"{path}.withheld"),
    )


def rewind(pipeline: Pipeline, context: Context, length: int, mark: Mark) -> Context:
    """The context as it was when it had `length` positions and this mark."""
    inputs = slice_context(pipeline, context, 0, length, context.has_tensors)
    if not mark["options"]:
        return Context(inputs, context.cache_salt)
    chat, count = context.chat, mark["messages"]
    if chat is None or count > len(chat.history) or mark["options"] > len(chat.all_options):
        raise _damaged_error()
    reply = None
    if mark["reply_ids"] is not None:
        reply = chat.history[count].reply if count < len(chat.history) else chat.reply
        if reply is None or mark["reply_ids"] > len(reply.ids):
            raise _damaged_error()
        reply = reply._replace(ids=reply.ids[: mark["reply_ids"]])
    earlier = dataclasses.replace(
        chat.first_entries(count),
        all_options=chat.all_options[: mark["options"]],
        reply=reply,
        withheld=mark["withheld"],
        last_id=None if inputs is None else unexpanded_ids_of(inputs)[-1],
    )
    return Context(inputs, context.cache_salt, earlier)


def _damaged_error() -> InputError:
    return InputError("the saved session is damaged: its turns do not fit its chat")


def messages_of(pipeline: Pipeline, context: Context) -> list[dict[str, object]]:
    """A copy of the conversation so far, with its replies parsed and its media in their parts."""
    if (chat := context.chat) is None:
        return []
    entries, items = chat.entries, items_of(pipeline, context)
    if entries and entries[-1].reply is not None and entries[-1].reply.is_empty:
        entries.pop()
    messages = [
        items.fill(entry).given
        if entry.reply is None
        else pipeline.chat.reply_message(chat, items.fill(entry))
        for entry in entries
    ]
    return [copy_tree(message, "session.messages", pipeline.limits) for message in messages]


def items_of(pipeline: Pipeline, context: Context) -> "SessionItems":
    from promptwire.preprocess._chat import SessionItems

    head = context.head
    has_media = head is not None and head["type"] == "multimodal"
    placeholders = pipeline.media.placeholders if has_media else {}
    modalities = {token: modality for modality, (_, token) in placeholders.items()}
    return SessionItems(head, context.chat.entries if context.chat else [], modalities)


def append_entries(
    pipeline: Pipeline, context: Context, given: Sequence[CheckedMessage], **keys: object
) -> Context:
    """Append a session's own messages again, with no tensors. `keys` go into the prompt."""
    prompt = cast(CheckedChat, checked_request({"messages": given, **keys}, "", pipeline.limits))
    return extend(pipeline, context, prompt, limit=2**62, generate=False, with_tensors=False)[0]


def infer_marks(
    pipeline: Pipeline, context: Context, turns: Sequence[tuple[int, int, int]]
) -> list[Mark | None]:
    """The mark after each turn of a session that was saved without marks.

    A turn is its start, its reply's start and its end. A mark is `None` if no rendering of the
    saved messages gives the turn's ids.
    """
    if (chat := context.chat) is None or context.inputs is None:
        return [mark(context) for _ in turns]
    ids, items = ids_of(context.inputs), items_of(pipeline, context)
    entries = [items.fill(entry) for entry in chat.entries]
    in_replies = _marks_in_replies(ids, entries, turns)
    marks: list[Mark | None] = []
    known, known_end = mark(Context()), 0
    for i, (_, _, end) in enumerate(turns[:-1]):
        found = in_replies.get(i)
        if found is None:
            before = rewind(pipeline, context, known_end, known)
            found = _mark_after_prefill(pipeline, before, context, entries, ids[:end])
        if found is None and not chat.first and not known["options"]:
            found = known
        if found is not None:
            known, known_end = found, end
        marks.append(found)
    return [*marks, mark(context)] if turns else []


def _marks_in_replies(
    ids: list[int], entries: Sequence["Entry"], turns: Sequence[tuple[int, int, int]]
) -> dict[int, Mark]:
    """The marks of the turns that end inside a reply, by turn. Replies are found from the end."""
    marks: dict[int, Mark] = {}
    last = len(turns) - 1
    for index, reply in reversed(list(enumerate(entry.reply for entry in entries))):
        if reply is None or not reply.ids:
            continue
        # Every sampled id is in a reply, so this one ends no earlier than the latest of them.
        sampled = next((i for i in range(last, -1, -1) if turns[i][1] < turns[i][2]), 0)
        for i in range(sampled, last + 1):
            start = turns[i][2] - len(reply.ids)
            if start >= 0 and tuple(ids[start : turns[i][2]]) == reply.ids:
                break
        else:
            continue
        # A reply with no prompt was opened by its first id.
        while i >= 0 and (count := turns[i][2] - start) >= (0 if reply.prompt else 1):
            marks[i] = Mark(options=1, messages=index, reply_ids=count, withheld="")
            i -= 1
        last = i
    return marks


def _mark_after_prefill(
    pipeline: Pipeline, before: Context, whole: Context, entries: Sequence["Entry"], ids: list[int]
) -> Mark | None:
    """The mark after the chunk of messages that extends `before` to `ids`, if there is one."""
    assert whole.chat is not None
    if before.chat is None:
        before = Context(before.inputs, before.cache_salt, whole.chat.first_entries(0))
    assert before.chat is not None
    given: list[CheckedMessage] = []
    for entry in entries[len(before.chat.entries) :]:
        if entry.given is not None:
            given.append(entry.given)
        with suppress(InputError):
            opens_reply = entry.reply is not None
            after = append_entries(pipeline, before, given, add_generation_prompt=opens_reply)
            if after.inputs is not None and ids_of(after.inputs) == ids:
                return mark(after)
            if after.length > len(ids):
                break
        if entry.reply is not None:
            break
    return None
