"""Derives a template's reply format, and keeps only what parses the template's own renderings."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from promptwire.preprocess._chat.render import ChatTemplate
from promptwire.preprocess._chat.replies.cursor import Marker
from promptwire.preprocess._chat.replies.derive.arguments import derive_layouts
from promptwire.preprocess._chat.replies.derive.calls import CallGaps
from promptwire.preprocess._chat.replies.derive.gaps import CONTENT, SLOTS, Gap, is_tag
from promptwire.preprocess._chat.replies.derive.probes import (
    ANSWER,
    IDS,
    LIST_KEY,
    NAMES,
    NUMBER,
    NUMBER_KEY,
    ONE_ARGUMENT,
    OTHER_TEXT_KEY,
    TEXT_KEY,
    THOUGHT,
    TOOLS,
    Arguments,
    Probes,
)
from promptwire.preprocess._chat.replies.derive.reasoning import ReasoningGaps, derive_reasoning
from promptwire.preprocess._chat.replies.format import Action, Place, ReplyFormat, Rule
from promptwire.preprocess._chat.replies.scanner import Scanner
from promptwire.preprocess._chat.replies.schema import schemas_of
from promptwire.preprocess._parsed import ParsedMessage, ParsedReply

_AWKWARD: Arguments = {
    TEXT_KEY: "a \"b\" 'c' \\d\\\\ <e> &amp; é\nf",
    OTHER_TEXT_KEY: "12",
    NUMBER_KEY: NUMBER,
}
_NESTED: Arguments = {LIST_KEY: [{"a": "b c", "d": [1.5, True]}, {"a": "e"}]}


def fingerprint(template: ChatTemplate, variables: Mapping[str, object]) -> tuple[str | None, ...]:
    """A few renderings, which are equal for all template variables that give the same format."""
    probes = Probes(template, variables)
    return probes.prompt, probes.text(ANSWER, THOUGHT), probes.text(calls=[ONE_ARGUMENT])


def derive_format(
    template: ChatTemplate, variables: Mapping[str, object], end_tokens: Iterable[str]
) -> ReplyFormat:
    """The format of replies with these template variables. `end_tokens` end the model's turn."""
    probes = Probes(template, variables)
    plain = ReplyFormat(controls=probes.controls, turn_end=Marker.of_texts(end_tokens))
    reasoning = derive_reasoning(probes)
    if reasoning and not _parses_reasoning(
        _with_text_rules(plain, probes, reasoning)[0], reasoning
    ):
        plain, reasoning = dataclasses.replace(plain, has_unknown_reasoning=True), None
    without_calls, known = _with_text_rules(plain, probes, reasoning)
    if probes.text(calls=[ONE_ARGUMENT]) is not None:
        turn_ends = [plain.turn_end, *(r.marker for r in without_calls.rules if not r.place)]
        for layout in derive_layouts(probes):
            gaps = CallGaps(probes, layout, known)
            candidate = dataclasses.replace(without_calls, call_rules=tuple(gaps.rules(turn_ends)))
            if _parses_calls(candidate, probes):
                return dataclasses.replace(candidate, call_start=gaps.start(candidate))
    # With no format for calls, a tag that only calls have is the sign of one in a reply.
    answer = probes.gap(probes.text(ANSWER) or "").atoms
    tags = (a for a in probes.gap(probes.raw_call_text()).atoms if is_tag(a) and a not in answer)
    return dataclasses.replace(
        without_calls if reasoning else plain, unknown_call_tag=next(tags, "")
    )


def _with_text_rules(
    plain: ReplyFormat, probes: Probes, reasoning: ReasoningGaps | None
) -> tuple[ReplyFormat, list[Gap]]:
    """The format with the rules for all but calls, and the pieces of text that those skip."""
    answer = probes.reply(ANSWER) or Gap()
    before, after = answer.before(CONTENT), answer.after(CONTENT)
    with_call = probes.reply(ANSWER, calls=[ONE_ARGUMENT]) or Gap()
    before_call_text = with_call.before(CONTENT)
    gaps = [before, after]
    if not set(before_call_text.atoms) & set(SLOTS) and CONTENT in with_call.atoms:
        gaps.append(before_call_text)
    if reasoning:
        gaps += [reasoning.opening, reasoning.closing, reasoning.to_content]
    known = {piece.keys: piece for gap in gaps for piece in gap.pieces()}
    known |= {piece.keys: piece for piece in probes.header.pieces() if piece.has_tag}
    ends = [probes.gap(token) for token in probes.template.end_tokens.stop_tokens]

    # What follows content ends it wherever it occurs. The rest counts only between parts.
    starts = (after, with_call.after(CONTENT))
    closings = {p.keys for p in known.values() for g in starts if g.shared_start(p) == len(p)}
    call = probes.reply(calls=[ONE_ARGUMENT]) or Gap()
    before_call = call[: len(call) - len(call.without_leading(known.values()))]
    opening = before.pieces()[-1].keys if before and not before.shared_end(before_call) else None
    rules = [
        Rule(
            piece.marker(),
            Action.OPEN_CONTENT if keys == opening else Action.SKIP,
            Place.IN_TEXT
            if keys in closings and len(str(piece).strip()) > 2
            else Place.BETWEEN_PARTS,
        )
        for keys, piece in sorted(known.items(), key=lambda item: -len(item[1]))
    ]
    leading = (probes.text(ANSWER) or "").removeprefix(probes.prompt).partition(ANSWER)[0]
    reply_format = dataclasses.replace(
        plain,
        reasoning=reasoning.markers() if reasoning else None,
        rules=tuple(rules),
        padding=(leading if leading.isspace() else "", after.parts[0]),
    )
    return reply_format, [*known.values(), *ends]


def _parse(reply_format: ReplyFormat, text: str, in_reasoning: bool = False) -> ParsedReply:
    scanner = Scanner(reply_format, schemas_of(TOOLS), in_reasoning=in_reasoning)
    scanner.feed_text(text)
    scanner.advance(at_end=True)
    return scanner.result()


def _parses_reasoning(reply_format: ReplyFormat, reasoning: ReasoningGaps) -> bool:
    if not reasoning.closing:
        return False
    message = _parse(reply_format, reasoning.sample, reasoning.sample_is_opened).message
    return (message.get("reasoning_content"), message["content"]) == (THOUGHT, ANSWER)


def _parses_calls(reply_format: ReplyFormat, probes: Probes) -> bool:
    """Whether each call that the template renders comes back.

    A call with no arguments or with nested ones may instead give an error, but no wrong value.
    """
    needed: list[Sequence[Arguments]] = [[ONE_ARGUMENT], [_AWKWARD], [ONE_ARGUMENT, _AWKWARD]]
    for calls in (*needed, [{}], [_NESTED]):
        if (text := probes.reply_text(calls=calls)) is None:
            continue
        for call_id, name in zip(IDS, NAMES, strict=True):
            # A template that prints only the id expects the id to hold the name.
            text = text if name in text else text.replace(call_id, f"tools.{name}:0")
        parsed = _parse(reply_format, text)
        made = cast(ParsedMessage, parsed.message).get("tool_calls", [])
        expected = [{"name": n, "arguments": a} for n, a in zip(NAMES, calls, strict=False)]
        is_exact = [call["function"] for call in made] == expected and not parsed.message["content"]
        if not is_exact and (calls in needed or not parsed.errors):
            return False
    return True
