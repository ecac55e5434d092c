"""Whether a session's text is what the template makes of the whole conversation."""

from collections.abc import Iterator, Sequence

from promptwire.preprocess._chat.dialect import Dialect
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.state import ChatState, Reply
from promptwire.preprocess._chat.template import ANCHOR, Message, Options, after_anchor, prepared


def matches_template(
    dialect: Dialect, parser: ReplyParser, state: ChatState, ids: Sequence[int], eos: Sequence[int]
) -> bool:
    tokenizer = dialect.tokenizer
    text = tokenizer.decode(ids, skip_special_tokens=False)
    reply = state.reply
    is_open = reply is not None and bool(reply.ids or reply.prefill)

    for messages in _conversations(dialect, parser, state, eos):
        for full, slack in _renderings(dialect, state, messages, is_open):
            # Both sides go through the tokenizer, which may not give back every space.
            again = tokenizer.encode(full, add_special_tokens=False)
            for expected in (full, tokenizer.decode(again, skip_special_tokens=False)):
                if expected.startswith(text) and slack.endswith(expected[len(text) :]):
                    return True
    return False


def _renderings(
    dialect: Dialect, state: ChatState, messages: list[Message], is_open: bool
) -> Iterator[tuple[str, str]]:
    """Each right rendering, with the end of it that the session may not have added yet."""
    options = state.options
    if not is_open:
        full = dialect.probe(messages, options, generation=state.reply is not None)
        if full is not None:
            yield full, state.held
        return

    # The next message decides how the last reply is closed.
    shapes = dialect.shapes
    stand_in = [*messages[:-1], shapes.message("assistant", ANCHOR)]
    followers: list[list[Message]] = [[], [shapes.message("user", "a")]]
    if calls := messages[-1].get("tool_calls"):
        name = calls[0]["function"]["name"]
        followers.append([shapes.message("tool", "a", tool_call_id=calls[0]["id"], name=name)])
    alone = dialect.probe(messages, options, generation=False)
    for following in followers:
        full = dialect.probe([*messages, *following], options, generation=False)
        if full is None or alone is None:
            continue
        if following and full.startswith(alone):
            # The model ends its turn by opening the next one.
            opening = dialect.controls.pattern.match(full, len(alone))
            if opening and opening[0] in dialect.endings.stops:
                yield alone + opening[0], ""
        elif following:
            closing = after_anchor(
                dialect.probe([*stand_in, *following], options, generation=False)
            )
            closers = dialect.endings.answer.closers
            if closing and closers and closers[-1] in closing and full.endswith(closing):
                yield full.removesuffix(closing.partition(closers[-1])[2]), ""
        else:
            yield full, after_anchor(dialect.probe(stand_in, options, generation=False)) or ""


def _conversations(
    dialect: Dialect, parser: ReplyParser, state: ChatState, eos: Sequence[int]
) -> Iterator[list[Message]]:
    """The conversation with each reply as plain content, and then with each one parsed."""
    messages, replies = list(state.messages), list(state.replies)
    if state.reply is not None and (state.reply.ids or state.reply.prefill):
        replies.append((len(messages), state.reply))
        messages.append({})
    opening = _opening(dialect, state.options)
    for index, reply in replies:
        messages[index] = dialect.shapes.message(
            "assistant", _content(dialect, reply, opening, eos)
        )
    yield list(messages)

    changed = False
    for index, reply in replies:
        if parsed := parser.parse_turn(reply, state.tools):
            # Tool messages name their calls by the ids that the stand-in has.
            known = state.messages[index].get("tool_calls") if index < len(state.messages) else None
            if known and len(known) == len(parsed.get("tool_calls", ())):
                ours = {call["id"] for call in parsed["tool_calls"]}
                for call, theirs in zip(parsed["tool_calls"], known, strict=True):
                    if theirs.get("id") not in ours:
                        call["id"] = theirs.get("id")
            if reasoning := parsed.get("reasoning_content"):
                parsed["thinking"] = reasoning
            messages[index] = prepared(
                parsed | dialect.shapes.message("assistant", parsed["content"])
            )
            changed = True
    if changed:
        yield messages


def _opening(dialect: Dialect, options: Options) -> str:
    """What the template puts between the header and an answer, and so the model writes itself."""
    shapes = dialect.shapes
    question = shapes.message("user", "a")
    header = dialect.probe([question], options, generation=True) or ""
    text = dialect.probe([question, shapes.message("assistant", ANCHOR)], options, generation=False)
    before = (text or "").partition(ANCHOR)[0]
    return before[len(header) :] if before.startswith(header) else ""


def _content(dialect: Dialect, reply: Reply, opening: str, eos: Sequence[int]) -> str:
    """A reply's text without what the template puts around content."""
    endings, controls = dialect.endings, dialect.controls
    closers = endings.stops.union(endings.answer.closers)
    ids = list(reply.ids)
    while ids and (ids[-1] in eos or controls.texts.get(ids[-1]) in closers):
        ids.pop()
    text = reply.prefill + dialect.tokenizer.decode(ids, skip_special_tokens=False)
    return text.removeprefix(opening)
