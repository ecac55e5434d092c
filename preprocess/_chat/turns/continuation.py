"""The text that a session appends for new messages.

The template renders the whole chat with a sentinel in place of the last reply. The text after the
sentinel is what the template puts after that reply, however it rewrites the history before it.
"""

import re
from collections.abc import Callable, Sequence

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render import (
    SENTINEL,
    ChatTemplate,
    Chunk,
    Message,
    Options,
    TurnEnd,
    after_sentinel,
    append_text,
    with_arguments,
)
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.turns.entry import Reply
from promptwire.preprocess._chat.turns.overlap import last_control_token, remove_overlap
from promptwire.preprocess._chat.turns.state import ChatState

_DUMMY_TEXT = "..."
_MESSAGE_TAG = SENTINEL[::-1]
_UNKNOWN_ID = SENTINEL[2:11]
_UNKNOWN_NAME = f"tool_{_UNKNOWN_ID}"


def continue_chat(
    parser: ReplyParser, state: ChatState, chunk: Chunk
) -> tuple[str, Message | None]:
    """The masked text to append, and a dummy message for the reply that it ends, if any."""
    if (reply := state.reply) is None:
        return _text_after_message(state, chunk), None

    template, role = chunk.template, chunk.messages[0]["role"]
    ends = template.end_tokens
    call_stops = ends.stop_tokens - ends.answer.stop_tokens
    if role == "tool" or last_control_token(template, reply) in call_stops:
        calls = _calls_answered(parser, state, reply, chunk.messages)
        text, end, dummy = _text_after_calls(state, calls, chunk)
    else:
        history = [*state.messages, template.adapter.message("assistant", SENTINEL)]
        text, end = _text_after_sentinel(state, history, chunk), ends.answer
        dummy = template.adapter.message("assistant", _DUMMY_TEXT)
    return remove_overlap(template, reply, text, end, role), dummy


def text_to_withhold(template: ChatTemplate, messages: Sequence[Message], options: Options) -> str:
    """The end of a chat's rendering that would be wrong once another message follows."""
    history, ending = _insert_sentinel(template, messages, options)
    role = messages[-1]["role"]
    next_role = "user" if role in ("assistant", "system", "developer") else role
    following = [messages[-1] if role == "tool" else template.adapter.message(next_role)]
    ending = kept = ending or ""
    for extra in [following] if role == "assistant" else [following, []]:
        after = after_sentinel(template.try_render([*history, *extra], options, generation=True))
        if after is not None:
            kept = template.controls.common_prefix(kept, after)
    return ending[len(kept) :]


def _text_after_message(state: ChatState, chunk: Chunk) -> str:
    """The chunk's text where the session ends with a rendered message, and not a sampled reply."""
    history, ending = _insert_sentinel(chunk.template, state.messages, state.options)
    if ending is None:
        return _text_after_rendering(state, chunk)
    text = _text_after_sentinel(state, history, chunk)
    ending = ending.removesuffix(state.withheld)
    if not text.startswith(ending):
        role = chunk.messages[0]["role"] if chunk.messages else "assistant"
        raise InputError(
            f"the chat template ends a {history[-1]['role']} message with {ending!r} when it is "
            f"the last, but not when a {role} message follows; send both in one chunk"
        )
    return text[len(ending) :]


def _text_after_rendering(state: ChatState, chunk: Chunk) -> str:
    """The chunk's text where the last message is not printed yet, like Gemma's system message."""
    rendered = chunk.template.render(state.messages, state.options)

    def select(text: str) -> str:
        if not text.startswith(rendered):
            raise InputError(
                f"the chat template changes the text before {chunk.path}; send it in one chunk "
                f"with the {state.messages[-1]['role']} message before it"
            )
        return text[len(rendered) :]

    return _render_checked(state.messages, chunk, select)


def _insert_sentinel(
    template: ChatTemplate, messages: Sequence[Message], options: Options
) -> tuple[list[Message], str | None]:
    """The chat with a sentinel at the end of its last message, and the text rendered after that."""
    last = messages[-1]
    candidates = [append_text(last, SENTINEL)]
    if last.get("tool_calls"):
        candidates.insert(0, with_arguments(last, lambda _: {"value": SENTINEL}))
    for candidate in candidates:
        history = [*messages[:-1], candidate]
        if (ending := after_sentinel(template.try_render(history, options))) is not None:
            break
    return history, ending


def _text_after_calls(
    state: ChatState, calls: list[tuple[str, str]], chunk: Chunk
) -> tuple[str, TurnEnd, Message]:
    """The chunk's text after a reply with tool calls, how that turn ends, and its dummy message."""
    call_message, ends = chunk.template.adapter.call_message, chunk.template.end_tokens
    history = [*state.messages, call_message(calls, "", SENTINEL)]
    last = after_sentinel(chunk.template.try_render(history, chunk.options))
    if last is None:
        # The template does not print calls, so it treats the reply as an ordinary answer.
        history[-1] = call_message(calls, SENTINEL, _DUMMY_TEXT)
        text, end, content = _text_after_sentinel(state, history, chunk), ends.answer, _DUMMY_TEXT
    else:
        text, end, content = _text_after_sentinel(state, history, chunk), ends.call, ""
        text = text[ends.call_end(last, text) :]
    for unknown, key in ((_UNKNOWN_NAME, "name"), (_UNKNOWN_ID, "tool_call_id")):
        if unknown in text:
            raise InputError(
                f"the chat template prints the {key} of each tool result, and the reply does not "
                f"tell it; give {key!r} in each tool message of {chunk.path}"
            )
    return text, end, call_message(calls, content, _DUMMY_TEXT)


def _calls_answered(
    parser: ReplyParser, state: ChatState, reply: Reply, messages: list[Message]
) -> list[tuple[str, str]]:
    """The id and name of the call that each of the leading tool messages answers."""
    parsed = parser.try_parse(reply.prefix, reply.ids, state.tools)
    parsed_calls = parsed.get("tool_calls", []) if parsed else []
    made = [(call["id"], str(call["function"]["name"])) for call in parsed_calls]
    calls = []
    for i, message in enumerate(messages):
        if message["role"] != "tool":
            break
        made_id, made_name = made[i] if i < len(made) else (_UNKNOWN_ID, _UNKNOWN_NAME)
        call_id = str(message.get("tool_call_id") or made_id)
        if len({name for _, name in made}) > 1:
            # Results may come in any order, so only an id tells which tool gave one.
            made_name = dict(made).get(str(message.get("tool_call_id")), _UNKNOWN_NAME)
        calls.append((call_id, str(message.get("name") or made_name)))
    if len(calls) == 1 and not messages[0].get("tool_call_id"):
        # A template that pairs results with calls by id can pair these only if neither has one.
        return [("", calls[0][1])]
    # The results of the other calls may come in a later chunk.
    answered = {call_id for call_id, _ in calls}
    if answered <= dict(made).keys():
        calls += [call for call in made if call[0] not in answered]
    return calls or [(_UNKNOWN_ID, _UNKNOWN_NAME)]


def _text_after_sentinel(state: ChatState, history: list[Message], chunk: Chunk) -> str:
    """The masked text from the sentinel in the last message of `history` to the chunk's end."""
    controls, last = chunk.template.controls, history[-1]

    def select(text: str) -> str:
        if (after := after_sentinel(text)) is None:
            raise InputError(
                f"the chat template leaves out the last {last['role']} message once "
                f"{chunk.path} follows it, so a session cannot go on from there"
            )
        return after

    if chunk.template.jinja.has_independent_messages and len(history) > 2:
        history = [history[0], last]
    # A call's id and name may come from a tool message, and are printed again with its result.
    if not chunk.trusted and (calls := last.get("tool_calls")) and controls.find(str(calls)):
        history = [*history[:-1], {**last, "tool_calls": controls.mask(calls)}]
    text = _render_checked(history, chunk, select)
    if chunk.options != state.options:
        _check_history_is_unchanged(state.options, [*history, *chunk.messages], chunk)
    return text


def _check_history_is_unchanged(earlier: Options, messages: list[Message], chunk: Chunk) -> None:
    """Refuse new tools or variables that would change the text before the sentinel."""
    old, new = (chunk.template.render(messages, options) for options in (earlier, chunk.options))
    if old.rpartition(SENTINEL)[0] != new.rpartition(SENTINEL)[0]:
        key = "tools" if earlier.tools != chunk.options.tools else "chat_template_kwargs"
        raise InputError(
            f"{key} would change text that is already in the session, which only appends; give it "
            "with the first turn"
        )


def _render_checked(history: Sequence[Message], chunk: Chunk, select: Callable[[str], str]) -> str:
    """The text that `select` picks, after a check that each of the chunk's messages is in it."""
    text = chunk.render(history, select)
    if all(message["role"] == "user" for message in chunk.messages):
        return text
    tagged = [
        append_text(message, f"{_MESSAGE_TAG}{i}x") if message.get("content") else message
        for i, message in enumerate(chunk.messages)
    ]
    rendered = select(chunk.template.render([*history, *tagged], chunk.options))
    shown = set(re.findall(rf"{_MESSAGE_TAG}(\d+)x", rendered))
    for i, message in enumerate(chunk.messages):
        if message.get("content") and str(i) not in shown:
            raise InputError(
                f"the chat template leaves out {chunk.path}[{i}], a {message['role']} message, "
                "or moves it before text that is already in the session"
            )
    return text
