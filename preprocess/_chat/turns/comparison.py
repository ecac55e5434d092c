"""Compares a session's text with the template's rendering of the whole conversation."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias, cast

from promptwire.inputs._system import common_prefix_length
from promptwire.preprocess._chat.render import (
    SENTINEL,
    ChatTemplate,
    Message,
    ModelTemplates,
    Options,
    after_sentinel,
)
from promptwire.preprocess._chat.replies import ParsedMessage, ReplyParser
from promptwire.preprocess._chat.turns.conversation import for_template, reply_message, reply_text
from promptwire.preprocess._chat.turns.entry import Entry
from promptwire.preprocess._chat.turns.state import ChatState

TemplateStatus: TypeAlias = Literal["matches", "rewrites_history", "differs"]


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
    if not state.has_begun:
        return True
    if list(ids[:1]) == templates.implicit_bos and not template.leading_bos:
        ids = ids[1:]
    text = tokenizer.decode(ids, skip_special_tokens=False)

    for messages in _conversations(template, parser, state, eos_ids):
        for full, optional_end in _renderings(template, state, messages):
            # The tokenizer may not give back every space, and embeddings have no text.
            again = template.encoder.encode(full, trusted=True)
            for expected in (full, tokenizer.decode(again, skip_special_tokens=False)):
                if expected.startswith(text) and optional_end.endswith(expected[len(text) :]):
                    return True
    return False


def template_status(
    templates: ModelTemplates,
    parser: ReplyParser,
    state: ChatState,
    ids: Sequence[int],
    eos_ids: Sequence[int],
) -> TemplateStatus:
    """Whether a session's text is the template's rendering, and if it is not, why.

    Each chunk's text was checked when it was appended. So if the template also prints each reply as
    it was sampled, a difference can only come from how it prints earlier turns.
    """
    if matches_template(templates, parser, state, ids, eos_ids):
        return "matches"
    template = templates.get(has_tools=state.tools is not None)
    if not state.first or state.template != template.jinja.digest:
        return "differs"
    messages = next(_conversations(template, parser, state, eos_ids))
    replies = [
        (i, entry, entry.reply) for i, entry in enumerate(_nonempty_entries(state)) if entry.reply
    ]
    for index, entry, reply in replies:
        text, options = reply_text(template, reply, eos_ids), state.all_options[entry.options]
        # The history up to the first reply is enough unless the template counts, and is quicker.
        if not any(
            _is_spelt_as_by_template(template, messages[:end], messages[index], text, options)
            for end in (replies[0][0], index)
        ):
            return "differs"
    return "rewrites_history"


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
    probe = [*messages[:-1], template.end_tokens.dummy_reply(SENTINEL)]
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
    """The conversation with its replies parsed, and then with the exact text of plain replies."""
    entries = _nonempty_entries(state)
    parsed = [
        entry.message
        if entry.reply is None
        else for_template(template, reply_message(parser, state, entry))
        for entry in entries
    ]
    yield parsed

    # A parser may trim content.
    opening, exact = _answer_opening(template, state.options), list(parsed)
    for i, (entry, message) in enumerate(zip(entries, parsed, strict=True)):
        if entry.reply is not None and not (message.get("tool_calls") or _reasoning_of(message)):
            text = reply_text(template, entry.reply, eos_ids).removeprefix(opening)
            exact[i] = template.end_tokens.dummy_reply(text)
    if exact != parsed:
        yield exact


def _nonempty_entries(state: ChatState) -> list[Entry]:
    """The conversation, without an open reply that is only a generation prompt so far."""
    entries = state.entries
    return entries[:-1] if state.reply is not None and state.reply.is_empty else entries


def _reasoning_of(message: Message) -> str:
    """The text in the fields of a parsed reply that are neither its content nor its calls."""
    other = (value for key, value in message.items() if key not in ("role", "content"))
    return next((value for value in other if isinstance(value, str) and value), "")


def _is_spelt_as_by_template(
    template: ChatTemplate, history: list[Message], message: Message, text: str, options: Options
) -> bool:
    """Whether the template prints a reply as the model wrote it, at least when it is the last."""
    whole = template.try_render([*history, message], options) or ""
    prompt = template.try_render(history, options, generation=True) or ""
    if text in whole[len(template.controls.common_prefix(prompt, whole)) :]:
        return True
    if whole.startswith(prompt) and _reasoning_of(message).strip() in whole[len(prompt) :]:
        return False
    # The template drops the reasoning, or what its generation prompt opened. The rest must agree.
    empty = template.try_render([*history, template.end_tokens.dummy_reply(SENTINEL)], options)
    before, _, after = (empty or "").partition(SENTINEL)
    own = whole[len(template.controls.common_prefix(before, whole)) :]
    own = own[: len(own) - common_prefix_length(own[::-1], after[::-1])]
    for token in template.end_tokens.stop_tokens:
        own = own.removesuffix(token)
    return bool(whole) and own in text


def _answer_opening(template: ChatTemplate, options: Options) -> str:
    """What the template puts between the generation prompt and an answer. The model samples it."""
    chat = [template.adapter.message("user"), template.end_tokens.dummy_reply(SENTINEL)]
    prompt = template.try_render(chat[:1], options, generation=True) or ""
    before = (template.try_render(chat, options) or "").partition(SENTINEL)[0]
    return before[len(prompt) :] if before.startswith(prompt) else ""
