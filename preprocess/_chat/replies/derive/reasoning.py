"""Derives the markers of reasoning."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from promptwire.preprocess._chat.replies.derive.gaps import CONTENT, REASONING, Gap, is_tag
from promptwire.preprocess._chat.replies.derive.probes import (
    ANSWER,
    ONE_ARGUMENT,
    QUESTION,
    THOUGHT,
    Probes,
)
from promptwire.preprocess._chat.replies.format import Place, Reasoning

_ABOUT_REASONING = re.compile("think|thought|reason", re.IGNORECASE)


class ReasoningGaps(NamedTuple):
    """The text around reasoning, and a reply on which to check it."""

    opening: Gap
    closing: Gap
    to_content: Gap
    """All of the text between reasoning and content."""
    sample: str
    sample_is_opened: bool

    def markers(self) -> Reasoning:
        is_distinct = bool(self.opening) and is_tag(self.opening.atoms[0])
        return Reasoning(
            self.opening.marker() if self.opening else None,
            self.closing.marker(),
            Place.IN_TEXT if is_distinct else Place.BETWEEN_PARTS,
            str(self.closing),
        )


def derive_reasoning(probes: Probes) -> ReasoningGaps | None:
    """The text around reasoning, or `None` if the template shows no sign of any."""
    tried = []
    for variant in _with_switches(probes):
        if found := _from_rendering(variant):
            return found
        tried.append(variant)
    return next(filter(None, map(_from_prompt, tried)), None) or _from_history(probes)


def _with_switches(probes: Probes) -> Iterator[Probes]:
    """The probes, and then the same with each variable that may turn reasoning on or off."""
    yield probes
    for name in sorted(filter(_ABOUT_REASONING.search, probes.template.jinja.variables)):
        for value in (True, False):
            yield Probes(probes.template, {**probes.variables, name: value})


def _from_rendering(probes: Probes) -> ReasoningGaps | None:
    """For a template that prints a message's reasoning. Some do so only before a call."""
    if reply := probes.reply(ANSWER, THOUGHT):
        to_content = reply.after(REASONING).before(CONTENT)
        closing = next(iter(to_content.pieces()), Gap())
    elif reply := probes.reply("", THOUGHT, [ONE_ARGUMENT]):
        closing = to_content = reply.after(REASONING).through_first_tag()
    else:
        return None
    printed = opening = reply.before(REASONING)
    if not opening:
        opening = probes.gap(probes.prompt)[len(probes.header) :].before(*closing.atoms[:1])
        answer = probes.reply(ANSWER)
        if not opening and (answer is None or answer.before(CONTENT)):
            opening = _end_of_header(probes.header, reply)
    sample = f"{printed}{THOUGHT}{to_content}{ANSWER}"
    return ReasoningGaps(opening, closing, to_content, sample, bool(opening and not printed))


def _end_of_header(header: Gap, reply: Gap) -> Gap:
    """The shortest end of the header that occurs only once, for reasoning that it opens."""
    text = str(header + reply)
    ends = (header[i:] for i in reversed(range(len(header))) if is_tag(header.atoms[i]))
    return next((end for end in ends if text.count(str(end).strip()) == 1), header)


def _from_prompt(probes: Probes) -> ReasoningGaps | None:
    """For a template whose generation prompt has a tag that no rendered answer starts with."""
    rest = probes.gap(probes.prompt)[len(probes.header) :]
    tags = [atom for atom in rest.atoms if is_tag(atom)]
    if len(tags) == 2 and tags == [rest.atoms[0], rest.atoms[-1]]:
        return _between(rest[:-1], rest[-1:])
    tag = re.fullmatch(r"</?(\w[\w:|-]*\w)>", str(rest).strip())
    if tag and (_ABOUT_REASONING.search(tag[1]) or f"</{tag[1]}>" in probes.template.jinja.source):
        return _tag_pair(probes, tag[1])
    return None


def _from_history(probes: Probes) -> ReasoningGaps | None:
    """For a template that removes all that comes before a closing tag from earlier answers."""
    template = probes.template
    for name in dict.fromkeys(re.findall(r"""\(\s*["']</([^<>\s]+)>["']""", template.jinja.source)):
        texts = {"user": QUESTION, "assistant": f"<{name}>{THOUGHT}</{name}>{ANSWER}"}
        chat = [template.adapter.message(r, texts[r]) for r in ("user", "assistant", "user")]
        text = template.jinja.try_render(chat) or ""
        if ANSWER in text and THOUGHT not in text:
            return _tag_pair(probes, name)
    return None


def _tag_pair(probes: Probes, name: str) -> ReasoningGaps:
    return _between(probes.gap(f"<{name}>"), probes.gap(f"</{name}>"))


def _between(opening: Gap, closing: Gap) -> ReasoningGaps:
    return ReasoningGaps(opening, closing, closing, f"{opening}{THOUGHT}{closing}{ANSWER}", False)
