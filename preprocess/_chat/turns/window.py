"""The part of a long history that a continuation is rendered with, so that its cost is bounded.

Old messages are left out in blocks. A block is left out only if that changes nothing in the text of
probes that follow it. So a template that counts calls, or obeys a switch in an old message, still
sees the messages that it depends on.
"""

from collections.abc import Sequence
from typing import NamedTuple

from promptwire.preprocess._chat.render import (
    PROBE_CALL,
    SENTINEL,
    ChatTemplate,
    Message,
    Options,
    after_sentinel,
)
from promptwire.preprocess._chat.turns.counting import may_count_far
from promptwire.preprocess._chat.turns.entry import Entry

_BLOCK = 12
_RECENT = 3


class Window(NamedTuple):
    """Some early entries of a history, and all from `start` on. By default, the whole history."""

    early: tuple[Entry, ...] = ()
    start: int = 0

    def of(self, history: Sequence[Entry]) -> list[Entry]:
        return [*self.early, *history[self.start :]]


def advance(
    window: Window, template: ChatTemplate, history: Sequence[Entry], options: Options
) -> Window:
    """The window after a turn. It starts at a later assistant's message once a block is full."""
    if len(history) - window.start < _BLOCK + _RECENT or history[-1].message["role"] == "assistant":
        return window
    numbers = frozenset(name for name, value in options.variables.items() if type(value) is int)
    if may_count_far(template.jinja.source, numbers):
        return window
    candidates = range(window.start, len(history) - _RECENT)
    cuts = [i for i in candidates if history[i].message["role"] == "assistant"]
    if len(cuts) < 2:
        return window
    early = (*window.early, *history[window.start : cuts[0]])
    block, recent = history[cuts[0] : cuts[-1]], history[cuts[-1] :]
    if early and template.jinja.has_independent_messages:
        return Window(early, cuts[-1])
    if all(map(_is_ordinary, block)):
        expected = _probe_texts(template, [*early, *block, *recent], options)
        if expected[0] and expected == _probe_texts(template, [*early, *recent], options):
            return Window(early, cuts[-1])
    return Window((*early, *block), cuts[-1])


def _is_ordinary(entry: Entry) -> bool:
    """Whether the probes show an entry's effect. They have no media and no system message."""
    content = entry.message.get("content")
    is_text = not isinstance(content, list) or all(part["type"] == "text" for part in content)
    return is_text and entry.message["role"] in ("user", "assistant", "tool")


def _probe_texts(
    template: ChatTemplate, entries: Sequence[Entry], options: Options
) -> list[str | None]:
    """What the template writes after a further answer, and after a further call."""
    reply, message = template.end_tokens.dummy_reply, template.adapter.message
    result = message("tool", tool_call_id=PROBE_CALL[0], name=PROBE_CALL[1])
    probes: list[list[Message]] = [
        [reply(SENTINEL), message("user")],
        [reply("", [PROBE_CALL], SENTINEL), result],
    ]
    history = [entry.parsed or entry.message for entry in entries]
    return [after_sentinel(template.try_render([*history, *p], options, True)) for p in probes]
