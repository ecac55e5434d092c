"""The text that a session appends for new messages.

The template renders the chat with a sentinel in place of the last reply. The text after the
sentinel is what the template puts after that reply, however it rewrites the history before it.
`checks.py` then compares that text with a rendering of the real conversation.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress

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
    text_of,
    with_arguments,
)
from promptwire.preprocess._chat.turns.checks import (
    check_history_is_unchanged,
    check_messages_are_shown,
    check_real_replies_agree,
)
from promptwire.preprocess._chat.turns.conversation import for_template
from promptwire.preprocess._chat.turns.entry import Entry, Reply
from promptwire.preprocess._chat.turns.overlap import last_control_token, remove_overlap
from promptwire.preprocess._chat.turns.state import ChatState
from promptwire.preprocess._chat.turns.tool_calls import (
    Call,
    answered_calls,
    check_calls_are_known,
    with_arguments_of,
)

_DUMMY_TEXT = "..."


def text_after_reply(
    state: ChatState, reply: Reply, parsed: Message, chunk: Chunk
) -> tuple[str, Entry]:
    """The masked text to append after a reply, and the reply's entry in the history."""
    template, role = chunk.template, chunk.messages[0]["role"]
    ends, earlier = template.end_tokens, _entries_to_render(state, chunk)
    history = [entry.message for entry in earlier]
    stops_for_result = (
        last_control_token(template, reply) in ends.stop_tokens - ends.answer.stop_tokens
    )
    calls, found = answered_calls(parsed, chunk.messages), None
    if role == "tool" or stops_for_result:
        found = _text_after_calls(state, history, calls, chunk)
    elif parsed.get("tool_calls"):
        # A template that insists on a result still takes the reply as an ordinary answer.
        with suppress(InputError):
            found = _text_after_calls(state, history, calls, chunk)
    text, end, dummy = found or (
        _text_after_sentinel(state, [*history, ends.dummy_reply(SENTINEL)], chunk),
        ends.answer,
        ends.dummy_reply(_DUMMY_TEXT),
    )
    text = remove_overlap(template, reply, text, end, role)
    real = _real_message(template, parsed, dummy)
    entry = Entry(dummy, reply=reply, options=len(state.all_options) - 1, parsed=real)
    check_real_replies_agree([*earlier, entry], chunk, text, end)
    return text, entry


def text_after_message(state: ChatState, chunk: Chunk) -> str:
    """The masked text to append where the session ends with a message, and not with a reply."""
    earlier = _entries_to_render(state, chunk)
    messages = [entry.message for entry in earlier]
    history, ending = _insert_sentinel(chunk.template, messages, state.options)
    if ending is None:
        return _text_after_rendering(messages, state.options, chunk)
    text = _text_after_sentinel(state, history, chunk)
    ending = ending.removesuffix(state.withheld)
    if not text.startswith(ending):
        role = chunk.messages[0]["role"] if chunk.messages else "assistant"
        raise InputError(
            f"the chat template ends a {history[-1]['role']} message with {ending!r} when it is "
            f"the last, but not when a {role} message follows; send both in one chunk"
        )
    check_calls_are_known(text, chunk.path)
    check_real_replies_agree(earlier, chunk, text[len(ending) :], TurnEnd())
    return text[len(ending) :]


def pair_further_results(history: tuple[Entry, ...], chunk: Chunk) -> tuple[Entry, ...]:
    """The history, with its last reply's calls under the ids of results that come a chunk later."""
    earlier = list(itertools.takewhile(lambda e: e.message["role"] == "tool", reversed(history)))
    index = len(history) - len(earlier) - 1
    if not earlier or index < 0 or not chunk.messages or history[index].reply is None:
        return history
    entry, result_id = history[index], chunk.messages[0].get("tool_call_id")
    if not result_id or "tool_calls" not in entry.message:
        return history
    results = [*(result.message for result in reversed(earlier)), *chunk.messages]
    calls = answered_calls(entry.message, results)
    dummy = chunk.template.end_tokens.dummy_reply(text_of(entry.message), calls, _DUMMY_TEXT)
    real = entry.parsed and _real_message(chunk.template, entry.parsed, dummy)
    return (*history[:index], entry._replace(message=dummy, parsed=real), *history[index + 1 :])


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


def _entries_to_render(state: ChatState, chunk: Chunk) -> list[Entry]:
    """The entries of the history that the chunk's text may depend on."""
    history = state.history
    if chunk.template.jinja.has_independent_messages and chunk.options == state.options:
        return [*history[:1], *history[max(len(history) - 1, 1) :]]
    # A result that follows another role's message answers some earlier call.
    roles = [history[-1].message["role"] if state.reply is None else "assistant"]
    roles += [message["role"] for message in chunk.messages]
    is_late = any(
        b == "tool" and a not in ("assistant", "tool") for a, b in itertools.pairwise(roles)
    )
    return list(history) if is_late or chunk.options != state.options else state.window.of(history)


def _real_message(template: ChatTemplate, parsed: Message, dummy: Message) -> Message | None:
    """What the dummy stands for, or `None` if the reply is empty or its calls were not parsed."""
    if "tool_calls" not in dummy:
        is_answer = parsed.get("content") and not parsed.get("tool_calls")
        return for_template(template, parsed) if is_answer else None
    if len(parsed.get("tool_calls", ())) != len(dummy["tool_calls"]):
        return None
    # Some templates move the text beside a call to after its result, which rewrites history.
    return for_template(template, {**with_arguments_of(parsed, dummy), "content": ""})


def _text_after_rendering(history: list[Message], options: Options, chunk: Chunk) -> str:
    """The chunk's text where the last message is not printed yet, like Gemma's system message."""
    rendered = chunk.template.render(history, options)

    def select(text: str) -> str:
        if not text.startswith(rendered):
            raise InputError(
                f"the chat template changes the text before {chunk.path}; send it in one chunk "
                f"with the {history[-1]['role']} message before it"
            )
        return text[len(rendered) :]

    return _render_checked(history, chunk, select)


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
    state: ChatState, history: list[Message], calls: list[Call], chunk: Chunk
) -> tuple[str, TurnEnd, Message]:
    """The chunk's text after a reply with tool calls, how that turn ends, and its dummy message."""
    ends = chunk.template.end_tokens
    chat = [*history, ends.dummy_reply("", calls, SENTINEL)]
    last = after_sentinel(chunk.template.try_render(chat, chunk.options))
    if last is None:
        # The template does not print calls, so it treats the reply as an ordinary answer.
        chat[-1] = ends.dummy_reply(SENTINEL, calls, _DUMMY_TEXT)
        text, end, content = _text_after_sentinel(state, chat, chunk), ends.answer, _DUMMY_TEXT
    else:
        text, end, content = _text_after_sentinel(state, chat, chunk), ends.call, ""
        text = text[ends.call_end(last, text) :]
    check_calls_are_known(text, chunk.path)
    return text, end, ends.dummy_reply(content, calls, _DUMMY_TEXT)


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

    # A call's id and name may come from a tool message, and are printed again with its result.
    if not chunk.trusted:
        history = [
            {**message, "tool_calls": controls.mask(calls)}
            if (calls := message.get("tool_calls")) and controls.find(str(calls))
            else message
            for message in history
        ]
    text = _render_checked(history, chunk, select)
    if chunk.options != state.options:
        check_history_is_unchanged(state.options, history, chunk)
    return text


def _render_checked(history: Sequence[Message], chunk: Chunk, select: Callable[[str], str]) -> str:
    text = chunk.render(history, select)
    check_messages_are_shown(history, chunk, select)
    return text
