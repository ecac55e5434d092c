"""Compares a session's text with the template's rendering of the whole conversation."""

from collections.abc import Iterator, Sequence
from typing import cast

from promptwire.preprocess._chat.render import (
    SENTINEL,
    ChatTemplate,
    Message,
    ModelTemplates,
    Options,
    after_sentinel,
)
from promptwire.preprocess._chat.replies import ParsedMessage, ReplyParser
from promptwire.preprocess._chat.turns.conversation import reply_text
from promptwire.preprocess._chat.turns.state import ChatState


def matches_template(
    templates: ModelTemplates,
    parser: ReplyParser,
    state: ChatState,
    ids: Sequence[int],
    eos_ids: Sequence[int],
) -> bool:
    """Whether a session's unexpanded ids decode to a full rendering of its conversation."""
    template, tokenizer = templates.get(has_tools=state.tools is not None), templates.tokenizer
    if not state.first or state.template != template.jinja.digest:
        return False
    if list(ids[:1]) == templates.implicit_bos and not template.leading_bos:
        ids = ids[1:]
    text = tokenizer.decode(ids, skip_special_tokens=False)

    for messages in _conversations(template, parser, state, eos_ids):
        for full, optional_end in _renderings(template, state, messages):
            # The tokenizer may not give back every space, so both sides go through it.
            again = tokenizer.encode(full, add_special_tokens=False)
            for expected in (full, tokenizer.decode(again, skip_special_tokens=False)):
                if expected.startswith(text) and optional_end.endswith(expected[len(text) :]):
                    return True
    return False


def _renderings(
    template: ChatTemplate, state: ChatState, messages: list[Message]
) -> Iterator[tuple[str, str]]:
    """Each correct rendering, with the end of it that the session may not have appended yet."""
    options, reply, message = state.options, state.reply, template.adapter.message
    if reply is None or reply.is_empty:
        full = template.try_render(messages, options, generation=reply is not None)
        if full is not None:
            yield full, state.withheld
        return
    if (alone := template.try_render(messages, options)) is None:
        return
    probe = [*messages[:-1], message("assistant", SENTINEL)]
    yield alone, after_sentinel(template.try_render(probe, options)) or ""

    # How the last reply is closed may depend on the next message.
    next_messages = [message("user")]
    if calls := cast(ParsedMessage, messages[-1]).get("tool_calls"):
        name = calls[0]["function"]["name"]
        next_messages.append(message("tool", tool_call_id=calls[0]["id"], name=name))
    for following in next_messages:
        if (full := template.try_render([*messages, following], options)) is None:
            continue
        if full.startswith(alone):
            # The model ends its turn by opening the next one.
            opening = template.controls.pattern.match(full, len(alone))
            if opening and opening[0] in template.end_tokens.stop_tokens:
                yield alone + opening[0], ""
        else:
            after = after_sentinel(template.try_render([*probe, following], options))
            closing = template.end_tokens.answer.closing_tokens
            if after and closing and closing[-1] in after and full.endswith(after):
                yield full.removesuffix(after.partition(closing[-1])[2]), ""


def _conversations(
    template: ChatTemplate, parser: ReplyParser, state: ChatState, eos_ids: Sequence[int]
) -> Iterator[list[Message]]:
    """The conversation with each reply as plain content, and then with each reply parsed."""
    dummies, replies = (
        state.messages,
        [(i, e.reply) for i, e in enumerate(state.history) if e.reply],
    )
    if state.reply is not None and not state.reply.is_empty:
        replies.append((len(dummies), state.reply))
        dummies.append({"role": "assistant"})
    messages, opening = list(dummies), _answer_opening(template, state.options)
    for index, reply in replies:
        content = reply_text(template, reply, eos_ids).removeprefix(opening)
        messages[index] = template.adapter.message("assistant", content)
    yield messages

    with_parsed = list(messages)
    for index, reply in replies:
        if parsed := parser.try_parse(reply.prefix, reply.ids, state.tools):
            with_parsed[index] = _as_message(template, parsed, dummies[index])
    if with_parsed != messages:
        yield with_parsed


def _as_message(template: ChatTemplate, parsed: ParsedMessage, dummy: Message) -> Message:
    """A parsed reply in the form that the template reads."""
    # Tool messages refer to calls by the ids that the dummy message has.
    calls, dummy_calls = parsed.get("tool_calls", []), dummy.get("tool_calls") or []
    if len(calls) == len(dummy_calls):
        parsed_ids = {call["id"] for call in calls}
        for call, dummy_call in zip(calls, dummy_calls, strict=True):
            if dummy_call.get("id") not in parsed_ids:
                call["id"] = cast(str, dummy_call.get("id"))
    fields = {key: value for key, value in parsed.items() if key not in ("role", "content")}
    if reasoning := parsed.get("reasoning_content"):
        fields["thinking"] = reasoning
    return template.adapter.message("assistant", parsed["content"], **fields)


def _answer_opening(template: ChatTemplate, options: Options) -> str:
    """What the template puts between the generation prompt and an answer. The model samples it."""
    chat = [template.adapter.message("user"), template.adapter.message("assistant", SENTINEL)]
    prompt = template.try_render(chat[:1], options, generation=True) or ""
    before = (template.try_render(chat, options) or "").partition(SENTINEL)[0]
    return before[len(prompt) :] if before.startswith(prompt) else ""
