"""The tokens with which a template ends an assistant's turn, found by rendering probes."""

from typing import NamedTuple

from promptwire.preprocess._chat.guard import ControlTokens
from promptwire.preprocess._chat.render.adapter import PROBE_CALL, PROBE_OPTIONS, MessageAdapter
from promptwire.preprocess._chat.render.jinja_template import NO_OPTIONS, JinjaTemplate, Options
from promptwire.preprocess._chat.render.messages import (
    SECOND_SENTINEL,
    SENTINEL,
    Message,
    after_sentinel,
)


class TurnEnd(NamedTuple):
    """The tokens that end one kind of assistant's turn: an answer, or a tool call."""

    closing_tokens: tuple[str, ...] = ()
    """The control tokens that close the turn when another turn follows."""
    last_turn_token: str | None = None
    """The token that replaces the first closing token in the last turn of a chat."""
    stop_tokens: frozenset[str] = frozenset()
    """The tokens that end generation when the model samples them."""


class EndTokens:
    """How a template ends an answer and a tool call.

    A turn is probed twice. `last` is the text after its content when it ends the chat, and
    `middle` is the text from its content to the next message's.
    """

    def __init__(
        self, jinja: JinjaTemplate, adapter: MessageAdapter, controls: ControlTokens
    ) -> None:
        self._jinja = jinja
        self._controls = controls
        self._question = adapter.message("user")
        prompt = jinja.try_render([adapter.message("user", SENTINEL)], generation=True)
        self._after_question = controls.find(after_sentinel(prompt) or "")

        follow_up = adapter.message("user", SECOND_SENTINEL)
        last, middle = self._probe(adapter.message("assistant", SENTINEL), follow_up, NO_OPTIONS)
        self.answer = self._turn_end(last, middle)
        self._closing_text = controls.common_prefix(last, middle).strip()
        closing, last_turn_token, stops = self.answer
        if last_turn_token and closing:
            # A closing token that also separates reasoning from the answer must not stop the model.
            reasoning = dict.fromkeys(("thinking", "reasoning_content"), SECOND_SENTINEL)
            chat = [self._question, adapter.message("assistant", SENTINEL, **reasoning)]
            text = jinja.try_render(chat) or ""
            if closing[0] not in text.partition(SECOND_SENTINEL)[2].partition(SENTINEL)[0]:
                self.answer = self.answer._replace(stop_tokens=stops | {closing[0]})

        call_id, name = PROBE_CALL
        call = adapter.call_message([PROBE_CALL], "", SENTINEL)
        result = adapter.message("tool", SECOND_SENTINEL, tool_call_id=call_id, name=name)
        last, middle = self._probe(call, result, PROBE_OPTIONS)
        self.call = self.answer
        if middle:
            start = self.call_end(last, middle)
            end = self._turn_end(last[start:], middle[start:])
            shared_stops = self.answer.stop_tokens.intersection(end.closing_tokens)
            self.call = end._replace(stop_tokens=end.stop_tokens | shared_stops)
        self.stop_tokens = self.answer.stop_tokens | self.call.stop_tokens

    def call_end(self, last: str, middle: str) -> int:
        """The offset at which a call's own syntax ends, in the text after its last argument."""
        common = self._controls.common_prefix(last, middle)
        if not self.answer.closing_tokens:
            end = common.rfind(self._closing_text) if self._closing_text else -1
            return len(common) if end < 0 else len(common[:end].rstrip())
        end = middle.find(self.answer.closing_tokens[0])
        if not 0 <= end <= len(common):
            starts = (match.start() for match in self._controls.pattern.finditer(common))
            end = max(starts, default=len(common))
        return len(middle[:end].rstrip())

    def _probe(self, turn: Message, following: Message, options: Options) -> tuple[str, str]:
        """`last` and `middle` for a turn that contains the sentinel."""
        chat = [self._question, turn]
        last = after_sentinel(self._jinja.try_render(chat, options))
        longer = self._jinja.try_render([*chat, following], options, generation=True)
        middle, found, _ = (after_sentinel(longer) or "").partition(SECOND_SENTINEL)
        return last or "", middle if found else ""

    def _turn_end(self, last: str, middle: str) -> TurnEnd:
        controls = self._controls
        closing = controls.find(controls.common_prefix(last, middle or last))
        # Some templates write the next header even if no generation prompt was asked for.
        for i in range(1, len(closing)):
            if closing[i] in self._after_question[1:]:
                del closing[i:]
                break
        if closing:
            return TurnEnd(tuple(closing), None, frozenset(closing[-1:]))

        final = next(iter(controls.find(last)), None)
        opening = controls.pattern.match(middle.lstrip())
        if final and opening and self._closes_turn(opening[0]):
            return TurnEnd((opening[0],), final, frozenset([final]))
        # No token closes a middle turn, so the model may end it by opening the next one.
        return TurnEnd((), final, frozenset(filter(None, [final, opening[0] if opening else None])))

    def _closes_turn(self, token: str) -> bool:
        """Whether a token after a reply closes that turn, rather than opening the user's."""
        text = self._jinja.try_render([self._question]) or ""
        return token in self._after_question[:1] or token not in text
