"""Renders made-up replies, to see how a template writes each part of one."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import cast

from promptwire.preprocess._chat.render import ChatTemplate, Message, Options
from promptwire.preprocess._chat.replies.derive.gaps import (
    CONTENT,
    ID,
    KEY,
    NAME,
    REASONING,
    SLOTS,
    VALUE,
    Gap,
)

QUESTION, ANSWER, THOUGHT = "zqquestion", "zqanswer", "zqthought"
NAMES, IDS = ("zqtoola", "zqtoolb"), ("zqcallida", "zqcallidb")
TEXT_KEY, OTHER_TEXT_KEY, NUMBER_KEY, LIST_KEY = "zqkeya", "zqkeyb", "zqkeyc", "zqkeyd"
TEXT, NUMBER = "zqvalue", 73194628
# A template prints this only if it prints a list of parts as it is, and not their text.
_UNREAD = "zqunread"
_SLOT_OF = {
    ANSWER: CONTENT,
    THOUGHT: REASONING,
    TEXT: VALUE,
    str(NUMBER): VALUE,
    **dict.fromkeys(NAMES, NAME),
    **dict.fromkeys(IDS, ID),
    **dict.fromkeys((TEXT_KEY, OTHER_TEXT_KEY, NUMBER_KEY, LIST_KEY), KEY),
}
_PROBE_VALUE = re.compile("|".join(_SLOT_OF))
_PROPERTIES = {
    TEXT_KEY: {"type": "string", "description": "Text."},
    OTHER_TEXT_KEY: {"type": "string", "description": "Text."},
    NUMBER_KEY: {"type": "integer", "description": "A number."},
    LIST_KEY: {"type": "array", "description": "A list.", "items": {"type": "object"}},
}
TOOLS: list[dict[str, object]] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A probe.",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
        },
    }
    for name in NAMES
]
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
Arguments = Mapping[str, object]
ONE_ARGUMENT: Arguments = {TEXT_KEY: TEXT}


class Probes:
    """One template's renderings of made-up replies, with these template variables."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, object]) -> None:
        self.template, self.variables = template, variables
        self.controls = template.controls.pattern
        self._options = Options(TOOLS, variables)
        self._renderings: dict[str, str | None] = {}
        if self._render([], generation=True) is None:
            self._options = Options(None, variables)

    @cached_property
    def prompt(self) -> str:
        """The text from the question to the end of the generation prompt."""
        return self._render([], generation=True) or ""

    @cached_property
    def header(self) -> Gap:
        """The start of the prompt that every kind of reply also starts with."""
        header = self.gap(self.prompt)
        for text in (
            self.text(ANSWER),
            self.text(ANSWER, THOUGHT),
            self.text(calls=[ONE_ARGUMENT]),
        ):
            if text is not None:
                header = header[: header.shared_start(self.gap(text))]
        return header

    def text(
        self, content: str = "", reasoning: str = "", calls: Sequence[Arguments] = ()
    ) -> str | None:
        """The text from the question to the end of a reply, or `None` if a part is not printed.

        `calls` has the arguments of each call.
        """
        key = repr((content, reasoning, calls))
        if key not in self._renderings:
            wanted = [(content,), (reasoning,), *zip(NAMES, IDS, strict=True)][: 2 + len(calls)]
            texts = (self._render([reply]) for reply in self._spellings(content, reasoning, calls))
            self._renderings[key] = next(
                (t for t in texts if t and all(any(v in t for v in one) for one in wanted)), None
            )
        return self._renderings[key]

    def gap(self, text: str) -> Gap:
        """A rendering, with a slot for each of the probe's values."""
        return Gap.of(_PROBE_VALUE.sub(lambda value: _SLOT_OF[value[0]], text), self.controls)

    def reply(
        self, content: str = "", reasoning: str = "", calls: Sequence[Arguments] = ()
    ) -> Gap | None:
        """What the model would write for a reply: from the header to its end token, with slots."""
        text = self.text(content, reasoning, calls)
        return None if text is None else self._without_header_and_end(self.gap(text))

    def reply_text(
        self, content: str = "", reasoning: str = "", calls: Sequence[Arguments] = ()
    ) -> str | None:
        """Like `reply`, but as text with the probe's values."""
        if (text := self.text(content, reasoning, calls)) is None:
            return None
        whole = Gap.of(text, self.controls)
        values = [i for i, atom in enumerate(whole.atoms) if _PROBE_VALUE.search(atom)]
        return str(self._cut(whole, values[-1] if values else 0))

    def raw_call_text(self) -> str:
        """The rendering of a call, even if it has neither the name nor the id."""
        return self._render([next(self._spellings("", "", [ONE_ARGUMENT]))]) or ""

    def _without_header_and_end(self, whole: Gap) -> Gap:
        return self._cut(
            whole, max((i for i, a in enumerate(whole.atoms) if a in SLOTS), default=0)
        )

    def _cut(self, whole: Gap, last_value: int) -> Gap:
        rest = whole[last_value:].before(*self.template.end_tokens.stop_tokens)
        return whole[whole.shared_start(self.header) : last_value + len(rest)]

    def _spellings(
        self, content: str, reasoning: str, calls: Sequence[Arguments]
    ) -> Iterator[Message]:
        """The ways in which templates expect to be given one reply."""
        fields: dict[str, object] = {}
        if calls:
            fields["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}
                for call_id, name, given in zip(IDS, NAMES, calls, strict=False)
            ]
        message = self.template.adapter.message("assistant", content, **fields)
        source = self.template.jinja.source
        if not reasoning:
            yield message
        for key in _REASONING_KEYS:
            if key in source:
                yield cast(Message, {**message, key: reasoning})
        if reasoning and "thinking" in source:
            thinking = {"type": "thinking", "thinking": reasoning, "unread": _UNREAD}
            parts = [thinking, {"type": "text", "text": content}]
            yield cast(Message, {**message, "content": parts})
        if not content:
            yield cast(Message, {**message, "content": None})

    def _render(self, replies: list[Message], generation: bool = False) -> str | None:
        chat = [self.template.adapter.message("user", QUESTION), *replies]
        text = self.template.jinja.try_render(chat, self._options, generation) or ""
        _, found, after = text.rpartition(QUESTION)
        return after if found and _UNREAD not in after else None
