"""The text that a session appends for new messages.

The template renders the whole chat with an anchor in place of the last reply. What follows the
anchor is what it puts after that reply, whatever it does to the history before it.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence

from promptwire.inputs import InputError
from promptwire.inputs._values import join_path
from promptwire.preprocess._chat.dialect import Dialect
from promptwire.preprocess._chat.endings import Ending
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.seam import last_control, remainder
from promptwire.preprocess._chat.shapes import anchored
from promptwire.preprocess._chat.state import ChatState, Reply
from promptwire.preprocess._chat.template import (
    ANCHOR,
    Message,
    Options,
    after_anchor,
    with_arguments,
)

_STAND_IN = "..."
_SHOWN = ANCHOR[::-1]
_UNKNOWN_ID = ANCHOR[2:11]
_UNKNOWN_NAME = f"tool_{ANCHOR[2:11]}"


@dataclasses.dataclass(frozen=True)
class Chunk:
    """New messages, fitted to the template, and how to render them."""

    messages: list[Message]
    options: Options
    generation: bool
    unfinished: bool
    """The text stops inside the last message."""
    trusted: bool
    path: str


def write_chunk(
    dialect: Dialect, chunk: Chunk, history: Sequence[Message] = (), cut: Callable[[str], str] = str
) -> str:
    """The masked text of a chunk after `history`, or the part of it that `cut` picks."""
    messages, options, trusted = [*history, *chunk.messages], chunk.options, chunk.trusted
    if chunk.unfinished:
        return dialect.write_unfinished(messages, options, trusted=trusted, cut=cut)
    return dialect.write(messages, options, generation=chunk.generation, trusted=trusted, cut=cut)


def continue_chat(
    dialect: Dialect, parser: ReplyParser, state: ChatState, chunk: Chunk
) -> tuple[str, tuple[Message, ...]]:
    """The masked text to append, and the messages before the chunk's, with any new stand-in."""
    if state.reply is None:
        return _after_message(dialect, state, chunk), state.messages

    shapes, endings, reply = dialect.shapes, dialect.endings, state.reply
    role = chunk.messages[0]["role"]
    if role != "tool" and last_control(dialect, reply) not in endings.stops - endings.answer.stops:
        history = [*state.messages, shapes.message("assistant", ANCHOR)]
        after, ending = _after_anchor(dialect, state, history, chunk), endings.answer
        stand_in = shapes.message("assistant", _STAND_IN)
    else:
        calls = _calls(parser, state, reply, chunk.messages)
        after, ending, stand_in = _after_calls(dialect, state, calls, chunk)
    return remainder(dialect, reply, after, ending, role), (*state.messages, stand_in)


def held_back(dialect: Dialect, messages: Sequence[Message], options: Options) -> str:
    """The end of a chat's rendering that would be wrong once another message follows."""
    history, written = _anchor_last(dialect, messages, options)
    last = messages[-1]
    roles = ["user"] if last["role"] in ("assistant", "system", "developer") else [last["role"]]
    followers = [[last if role == "tool" else dialect.shapes.message(role, "a")] for role in roles]
    if last["role"] != "assistant":
        followers.append([])
    kept = written or ""
    for following in followers:
        after = after_anchor(dialect.probe([*history, *following], options, generation=True))
        if after is not None:
            kept = dialect.endings.shared(kept, after)
    return (written or "")[len(kept) :]


def _after_message(dialect: Dialect, state: ChatState, chunk: Chunk) -> str:
    """The text that follows a message which the template itself wrote."""
    history, written = _anchor_last(dialect, state.messages, state.options)
    if written is None:
        return _after_rendering(dialect, state, chunk)
    after = _after_anchor(dialect, state, history, chunk)
    written = written.removesuffix(state.held)
    if not after.startswith(written):
        raise InputError(
            f"the chat template ends a {history[-1]['role']} message with {written!r} when it is "
            f"the last, but not when a {chunk.messages[0]['role']} message follows; send both in "
            "one chunk"
        )
    return after[len(written) :]


def _after_rendering(dialect: Dialect, state: ChatState, chunk: Chunk) -> str:
    """The same, where that message is not written yet, as Gemma's system message is not."""
    written = dialect.render(state.messages, state.options, generation=False)

    def cut(text: str) -> str:
        if not text.startswith(written):
            raise InputError(
                f"the chat template changes the text before {join_path(chunk.path, 'messages')}; send "
                f"it in one chunk with the {state.messages[-1]['role']} message before it"
            )
        return text[len(written) :]

    return _write_after(dialect, list(state.messages), chunk, cut)


def _anchor_last(
    dialect: Dialect, messages: Sequence[Message], options: Options
) -> tuple[list[Message], str | None]:
    """The chat with an anchor as late as can be, and the text that follows the anchor."""
    last = messages[-1]
    candidates = [anchored(last)]
    if last.get("tool_calls"):
        candidates.insert(0, with_arguments(last, lambda _: {"value": ANCHOR}))
    for candidate in candidates:
        history = [*messages[:-1], candidate]
        written = after_anchor(dialect.probe(history, options, generation=False))
        if written is not None:
            break
    return history, written


def _after_calls(
    dialect: Dialect, state: ChatState, calls: list[tuple[str, str]], chunk: Chunk
) -> tuple[str, Ending, Message]:
    """The text after a reply that called tools, how such a turn ends, and its stand-in."""
    shapes, endings = dialect.shapes, dialect.endings
    history = [*state.messages, shapes.calling(calls, "", ANCHOR)]
    last = after_anchor(dialect.probe(history, chunk.options, generation=False))
    if last is None:
        # The template does not print calls, so to it this is an answer like any other.
        history[-1] = shapes.calling(calls, ANCHOR, _STAND_IN)
        after, ending = _after_anchor(dialect, state, history, chunk), endings.answer
        stand_in = shapes.calling(calls, _STAND_IN, _STAND_IN)
    else:
        after, ending = _after_anchor(dialect, state, history, chunk), endings.call
        after = after[endings.call_end(last, after) :]
        stand_in = shapes.calling(calls, "", _STAND_IN)
    for unknown, key in ((_UNKNOWN_NAME, "name"), (_UNKNOWN_ID, "tool_call_id")):
        if unknown in after:
            raise InputError(
                f"the chat template prints the {key} of each tool result, and the reply does not "
                f"tell it; give {key!r} in each tool message of {join_path(chunk.path, 'messages')}"
            )
    return after, ending, stand_in


def _calls(
    parser: ReplyParser, state: ChatState, reply: Reply, messages: list[Message]
) -> list[tuple[str, str]]:
    """The id and name of the call that each of the leading tool messages answers."""
    parsed = (parser.parse_turn(reply, state.tools) or {}).get("tool_calls", [])
    made = [(call["id"], call["function"]["name"]) for call in parsed]
    calls = []
    for i, message in enumerate(messages):
        if message["role"] != "tool":
            break
        made_id, made_name = made[i] if i < len(made) else (_UNKNOWN_ID, _UNKNOWN_NAME)
        call_id = str(message.get("tool_call_id") or made_id)
        if len({name for _, name in made}) > 1:
            # The order of the results is no proof of which tool gave each.
            made_name = dict(made).get(str(message.get("tool_call_id")), _UNKNOWN_NAME)
        calls.append((call_id, str(message.get("name") or made_name)))
    if len(calls) == 1 and not messages[0].get("tool_call_id"):
        # A template that pairs results with calls by id can pair these only if neither has one.
        return [("", calls[0][1])]
    # Calls that are not answered yet may be in a later chunk.
    answered = {call_id for call_id, _ in calls}
    if answered <= dict(made).keys():
        calls += [call for call in made if call[0] not in answered]
    return calls or [(_UNKNOWN_ID, _UNKNOWN_NAME)]


def _after_anchor(dialect: Dialect, state: ChatState, history: list[Message], chunk: Chunk) -> str:
    """The masked text of the chunk, from the anchor in the last message of `history`."""

    def cut(text: str) -> str:
        if (after := after_anchor(text)) is None:
            raise InputError(
                f"the chat template leaves out the last {history[-1]['role']} message once "
                f"{join_path(chunk.path, 'messages')} follows it, so a session cannot go on from there"
            )
        return after

    if dialect.template.is_local and len(history) > 2:
        history = [history[0], history[-1]]
    if not chunk.trusted and history[-1].get("tool_calls"):
        # A call's id and name may be a tool message's own, and are printed with its result.
        calls = dialect.controls.mask(history[-1]["tool_calls"])
        if dialect.controls.find(str(history[-1]["tool_calls"])):
            history = [*history[:-1], {**history[-1], "tool_calls": calls}]
    after = _write_after(dialect, history, chunk, cut)
    if chunk.options != state.options:
        _check_history_is_kept(dialect, state.options, [*history, *chunk.messages], chunk)
    return after


def _write_after(
    dialect: Dialect, history: list[Message], chunk: Chunk, cut: Callable[[str], str]
) -> str:
    after = write_chunk(dialect, chunk, history, cut)
    if any(message["role"] != "user" for message in chunk.messages):
        _check_all_are_shown(dialect, history, chunk, cut)
    return after


def _check_history_is_kept(
    dialect: Dialect, earlier: Options, messages: list[Message], chunk: Chunk
) -> None:
    before = [
        dialect.render(messages, options, generation=False).rpartition(ANCHOR)[0]
        for options in (earlier, chunk.options)
    ]
    if before[0] != before[1]:
        key = "tools" if earlier.tools != chunk.options.tools else "chat_template_kwargs"
        raise InputError(
            f"{join_path(chunk.path, key)} would change text that is already in the session, which "
            "only appends; give it with the first turn"
        )


def _check_all_are_shown(
    dialect: Dialect, history: list[Message], chunk: Chunk, cut: Callable[[str], str]
) -> None:
    marked = {
        i: anchored(message, f"{_SHOWN}{i}x")
        for i, message in enumerate(chunk.messages)
        if message.get("content")
    }
    messages = [*history, *(marked.get(i, message) for i, message in enumerate(chunk.messages))]
    after = cut(dialect.render(messages, chunk.options, generation=False))
    shown = set(re.findall(rf"{_SHOWN}(\d+)x", after))
    for i, message in marked.items():
        if str(i) not in shown:
            raise InputError(
                f"the chat template leaves out {join_path(chunk.path, 'messages')}[{i}], a "
                f"{message['role']} message, or moves it before text that is already in the session"
            )
