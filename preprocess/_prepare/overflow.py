"""Makes a shorter context of a session's latest turns, once the whole one no longer fits."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from promptwire.inputs import ids_of
from promptwire.inputs._checks import CheckedRequest
from promptwire.preprocess._prepare.context import (
    Context,
    append_reply,
    join_inputs,
    slice_context,
)
from promptwire.preprocess._prepare.history import append_entries, items_of
from promptwire.preprocess._prepare.pipeline import Pipeline
from promptwire.preprocess._prepare.salt import with_salt

if TYPE_CHECKING:
    from promptwire.preprocess._chat import ChatState, Entry

_SYSTEM_ROLES = ("system", "developer")
_UNGUARDED = (*_SYSTEM_ROLES, "assistant")


def drop_oldest_turns(
    pipeline: Pipeline,
    context: Context,
    turn_starts: Sequence[int],
    room: int,
    with_tensors: bool,
    following: CheckedRequest | None = None,
) -> Context | None:
    """A shorter context with the latest whole turns that fit in `room`, or `None` if none can go.

    What cannot be dropped stays even if it exceeds `room`.

    Args:
        pipeline: The model's pipeline.
        context: The context to shorten.
        turn_starts: Where each of the session's turns starts. A chat is cut at messages instead.
        room: The number of positions to fit in.
        with_tensors: Whether the result needs the tensors of its media.
        following: The chunk that comes next. A chat keeps its last turn for anything but a user's
            message. Without it, the chat keeps a last turn that waits for an answer or a result.
    """
    shorter: Context | None
    if context.chat is None:
        shorter = _latest_text(pipeline, context, turn_starts, room, with_tensors)
    else:
        shorter = _latest_chat(pipeline, context, context.chat, room, following)
        if shorter is not None and with_tensors:
            inputs = slice_context(pipeline, shorter, 0, shorter.length, with_tensors)
            shorter = Context(inputs, shorter.cache_salt, shorter.chat)
    return shorter if shorter is not None and shorter.length < context.length else None


def _latest_text(
    pipeline: Pipeline, context: Context, starts: Sequence[int], room: int, with_tensors: bool
) -> Context:
    leading, end = pipeline.tokenizer.leading, context.length
    has_bos = context.inputs is not None and ids_of(context.inputs)[: len(leading)] == leading
    kept = len(leading) if has_bos else 0
    start = next((start for start in starts if start > kept and kept + end - start <= room), end)
    shorter = Context(slice_context(pipeline, context, 0, kept, False), context.cache_salt)
    if (rest := slice_context(pipeline, context, start, end, with_tensors)) is None:
        return shorter
    joined = join_inputs(pipeline, shorter.inputs, rest, with_tensors)
    return Context(with_salt(joined, context.cache_salt), context.cache_salt)


def _latest_chat(
    pipeline: Pipeline,
    context: Context,
    chat: "ChatState",
    room: int,
    following: CheckedRequest | None,
) -> Context | None:
    items = items_of(pipeline, context)
    entries = [items.fill(entry) for entry in chat.entries]
    roles = [entry.message["role"] for entry in entries]
    system = next((i for i, role in enumerate(roles) if role not in _SYSTEM_ROLES), len(roles))
    # Each choice is the messages that are kept from before a cut, and the cut.
    choices = [(entries[:system], i) for i, role in enumerate(roles) if role == "user"]
    question = choices[-1][1] if choices else len(roles)
    choices += [
        ([*entries[:system], entries[question]], i)
        for i in range(question + 1, len(roles))
        if roles[i - 1 : i + 1] == ["tool", "assistant"]
    ]
    if entries and not _needs_last_turn(pipeline, chat, entries[-1], following):
        choices.append((entries[:system], len(roles)))
    # Rendering cannot put media or embeddings back inside a reply.
    earliest = max((i + 1 for i, entry in enumerate(entries) if items.in_reply(entry)), default=0)
    choices = [(kept, cut) for kept, cut in choices if cut >= earliest]

    def build(index: int) -> Context:
        kept, cut = choices[index]
        return _replay(pipeline, context, chat, [*kept, *entries[cut:]])

    return _longest_that_fits(build, len(choices), context.length, room) if choices else None


def _needs_last_turn(
    pipeline: Pipeline, chat: "ChatState", last: "Entry", following: CheckedRequest | None
) -> bool:
    if last.message["role"] in ("user", "tool"):
        return True
    if following is not None:
        roles = [m["role"] for m in following["messages"]] if "messages" in following else []
        return next((role for role in roles if role not in _SYSTEM_ROLES), None) != "user"
    message = last.message if last.reply is None else pipeline.chat.reply_message(chat, last)
    return bool(message.get("tool_calls"))


def _longest_that_fits(
    build: Callable[[int], Context], count: int, length: int, room: int
) -> Context:
    """Of `count` ever shorter contexts, the first that fits and is shorter than `length`.

    If none does, the last. Building one is costly, so the search guesses from the lengths that it
    has seen, and bisects at every third step.
    """
    room = min(room, length - 1)
    low, high, best = -1, count - 1, build(count - 1)
    for step in itertools.count(1):
        if high - low == 1 or best.length > room:
            break
        share = (length - room) / (length - best.length) if step % 3 else 0.5
        index = min(max(low + round(share * (high - low)), low + 1), high - 1)
        if (candidate := build(index)).length <= room:
            high, best = index, candidate
        else:
            low, length = index, candidate.length
    return best


def _replay(pipeline: Pipeline, old: Context, chat: "ChatState", entries: list["Entry"]) -> Context:
    """A new context with these entries. Messages are rendered again, and replies keep their ids."""
    options = chat.all_options[entries[0].options] if entries else chat.options
    state = type(chat)(template=chat.template, all_options=(options,))
    if all(_is_system_text(entry) for entry in entries):
        preamble = tuple(chat.entries[i]._replace(options=0) for i in range(len(entries)))
        state = dataclasses.replace(state, all_options=(chat.options,), preamble=preamble)
        return Context(None, old.cache_salt, state)

    context, waiting = Context(None, old.cache_salt, state), []
    media_options = old.head.get("mm_processor_kwargs") if old.head else None
    for entry, after in zip(entries, [*entries[1:], None], strict=True):
        reply = entry.reply
        if message := entry.given if reply is None else reply.continued:
            waiting.append(entry._replace(given=message))
        if reply is None and after is not None and _share_a_chunk(waiting, after):
            continue
        tools, variables, _ = chat.all_options[entry.options]
        is_continued = reply is not None and reply.continued is not None
        if waiting:
            context = append_entries(
                pipeline,
                context,
                [entry.given or entry.message for entry in waiting],
                tools=tools,
                chat_template_kwargs={**variables, "continue_final_message": is_continued},
                add_generation_prompt=bool(reply and reply.prompt and not is_continued),
                trust_content=any(_is_trusted(entry) for entry in waiting),
                mm_processor_kwargs=media_options,
                **({"tool_choice": reply.tool_choice} if reply and reply.tool_choice else {}),
            )
        context, waiting = append_reply(pipeline, context, reply.ids if reply else ()), []
    return context


def _is_system_text(entry: "Entry") -> bool:
    content = (entry.given or entry.message).get("content")
    is_text = not isinstance(content, list) or all(part["type"] == "text" for part in content)
    return is_text and entry.message["role"] in _SYSTEM_ROLES


def _is_trusted(entry: "Entry") -> bool:
    """Whether an entry needs `trust_content`, which only matters for the roles that are guarded."""
    return entry.trusted and entry.message["role"] not in _UNGUARDED


def _share_a_chunk(waiting: Sequence["Entry"], entry: "Entry") -> bool:
    """Whether an entry can join these messages, since `trust_content` holds for a whole chunk."""
    guarded = (other for other in reversed(waiting) if other.message["role"] not in _UNGUARDED)
    is_free = entry.message["role"] in _UNGUARDED
    return is_free or next(guarded, entry).trusted == entry.trusted
