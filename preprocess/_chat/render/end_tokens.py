"""The tokens with which a template ends an assistant's turn, found by rendering probes."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, cast

from promptwire.preprocess._chat.guard import ControlTokens
from promptwire.preprocess._chat.render.adapter import MessageAdapter
from promptwire.preprocess._chat.render.forms import PROBE_CALL, PROBE_OPTIONS
from promptwire.preprocess._chat.render.jinja_template import NO_OPTIONS, JinjaTemplate, Options
from promptwire.preprocess._chat.render.messages import (
    SECOND_SENTINEL,
    SENTINEL,
    Message,
    after_sentinel,
)

_GIVEN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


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
        self._jinja, self._adapter, self._controls = jinja, adapter, controls
        self._question = adapter.message("user")
        self._options = self._find_options()
        prompt = self._render([adapter.message("user", SENTINEL)], generation=True)
        self._before_question, _, self._after_question = prompt.rpartition(SENTINEL)
        self.inner_tokens = self._find_tokens_after_reasoning()
        """The control tokens that a model writes inside its turn, so that they cannot stop it."""

        follow_up = adapter.message("user", SECOND_SENTINEL)
        last, middle = self._probe(self.dummy_reply(SENTINEL), follow_up)
        self.answer = self.call = self._turn_end(last, middle, self.inner_tokens)
        end = self._closing_end(middle, self.answer.closing_tokens)
        self.answer_ending = middle[:end] or controls.common_prefix(last, middle).rstrip()
        """The text that closes an answer, up to its last closing token."""
        self._user_header = middle[len(self.answer_ending) :]

        call_id, name = PROBE_CALL
        result = adapter.message("tool", SECOND_SENTINEL, tool_call_id=call_id, name=name)
        last, middle = self._probe(self.dummy_reply("", [PROBE_CALL], SENTINEL), result)
        self._call_ending = self._shared_ending(last, middle)
        if middle:
            self.call = self._call_turn_end(last, middle)
        self.stop_tokens = self.answer.stop_tokens | self.call.stop_tokens

    def dummy_reply(
        self, text: str, calls: Sequence[tuple[str, str]] = (), argument: str = ""
    ) -> Message:
        """A made-up assistant's message. Each call is given as its id and name."""
        if calls:
            return self._adapter.call_message(calls, text, argument)
        return self._adapter.message("assistant", text)

    @cached_property
    def stop_tokens_with_tools(self) -> frozenset[str]:
        """The stop tokens, without any that the model must write on its way to a call."""
        question = self._adapter.message("user", SECOND_SENTINEL)
        text = self._render([question, self.dummy_reply("", [PROBE_CALL], SENTINEL)])
        turn = text.partition(SECOND_SENTINEL)[2].rpartition(SENTINEL)[0]
        if not self._after_question or not turn.startswith(self._after_question):
            return self.stop_tokens
        return self.stop_tokens.difference(self._controls.find(turn[len(self._after_question) :]))

    def role_headers(self) -> set[str]:
        """Texts that show that a prompt was rendered by this template."""
        system = self._render([self._adapter.message("system", SENTINEL), self._question])
        first_line = system.rpartition(SENTINEL)[0].lstrip().partition("\n")[0]
        headers = {text.strip() for text in (self._user_header, self._after_question, first_line)}
        # One token alone may also be the BOS or the EOS of a plain text.
        return {text for text in headers if len(text) > 3 and text not in self._controls.ids}

    def call_end(self, last: str, middle: str) -> int:
        """The offset at which a call's own syntax ends, in the text after its last argument."""
        # This needs nothing of `last`, where a template may print the call otherwise.
        if self._call_ending and (end := middle.find(self._call_ending)) >= 0:
            return len(middle[:end].rstrip())
        common = self._controls.common_prefix(last, middle)
        if not self.answer.closing_tokens:
            end = common.rfind(self.answer_ending.strip()) if self.answer_ending else -1
            return len(common) if end < 0 else len(common[:end].rstrip())
        starts = (match.start() for match in self._controls.pattern.finditer(common))
        return len(middle[: max(starts, default=len(common))].rstrip())

    def _shared_ending(self, last: str, middle: str) -> str:
        """As much of an answer's ending as also closes a call, from a control token on."""
        pieces, find = self._controls.split(self.answer_ending), self._controls.find
        for ending in ("".join(pieces[i:]) for i in range(1, len(pieces), 2)):
            call, found, _ = middle.partition(ending)
            # With tokens before it that the last turn lacks, it would close some later turn.
            if found and find(call) == find(last)[: len(find(call))]:
                return ending
        return ""

    def _closing_end(self, text: str, closing: Sequence[str]) -> int:
        """The offset after the last of the closing tokens that start a text, or 0."""
        ends = [match.end() for match in self._controls.pattern.finditer(text)]
        return ends[len(closing) - 1] if 0 < len(closing) <= len(ends) else 0

    def _find_options(self) -> Options:
        """The least options for a probe. Some templates raise without tools or some variable."""
        names = self._jinja.variables.difference(_GIVEN_VARIABLES)
        blank = {name: "" for name in names if not name.endswith("_token")}
        choices = (NO_OPTIONS, PROBE_OPTIONS, PROBE_OPTIONS._replace(variables=blank))
        return next((o for o in choices if self._jinja.try_render([self._question], o)), NO_OPTIONS)

    def _render(self, chat: Sequence[Message], generation: bool = False) -> str:
        options = self._options
        if any("tool_calls" in message for message in chat):
            options = options._replace(tools=PROBE_OPTIONS.tools)
        return self._jinja.try_render(chat, options, generation) or ""

    def _probe(self, turn: Message, following: Message) -> tuple[str, str]:
        """`last` and `middle` for a turn that contains the sentinel."""
        chat = [self._question, turn]
        last = after_sentinel(self._render(chat)) or ""
        longer = after_sentinel(self._render([*chat, following], generation=True)) or ""
        middle, found, _ = longer.partition(SECOND_SENTINEL)
        return self._without_header(last), middle if found else ""

    def _without_header(self, last: str) -> str:
        """`last` without a generation prompt, which some templates write even if none is asked."""
        prompt = self._controls.split(self._after_question)
        if (
            after_sentinel(self._render([self._adapter.message("user", SENTINEL)]))
            != self._after_question
        ):
            return last
        # The text after a question closes it and then has the header. That starts with the token
        # that opens the chat's first turn, or else with the second token.
        openers = self._controls.find(self._before_question)[:2]
        starts = sorted(range(3, len(prompt), 2), key=lambda i: prompt[i] not in openers)
        header = "".join(prompt[starts[0] :]) if starts else ""
        return last.removesuffix(header) if self._controls.find(last.removesuffix(header)) else last

    def _find_tokens_after_reasoning(self) -> frozenset[str]:
        """The control tokens between a turn's reasoning and its answer or call."""
        reasoning = {"thinking": SECOND_SENTINEL, "reasoning_content": SECOND_SENTINEL}
        turns = (self.dummy_reply(SENTINEL), self.dummy_reply("", [PROBE_CALL], SENTINEL))
        texts = [self._render([self._question, cast(Message, turn | reasoning)]) for turn in turns]
        between = [text.partition(SECOND_SENTINEL)[2].rpartition(SENTINEL)[0] for text in texts]
        return frozenset(self._controls.find("\n".join(between)))

    def _call_turn_end(self, last: str, middle: str) -> TurnEnd:
        controls, start = self._controls, self.call_end(last, middle)
        own_tokens = len(controls.find(middle[:start]))
        last, middle = "".join(controls.split(last)[2 * own_tokens + 1 :]), middle[start:].lstrip()
        end = self._turn_end(last, middle, self.inner_tokens)
        if end.stop_tokens - self.answer.stop_tokens:
            calls = self.dummy_reply("", [PROBE_CALL, ("probe0001", PROBE_CALL[1])], SENTINEL)
            *before, after = self._render([self._question, calls]).split(SENTINEL)
            if stops := self.answer.stop_tokens.intersection(controls.find(after)[-1:]):
                # The template forgets to end a turn with one call, but the model does end it.
                return TurnEnd(end.closing_tokens, min(stops), stops)
            # If the next turn's start can stop the model, a token between two calls must not.
            inner = self.inner_tokens.union(controls.find("".join(before[1:])))
            end = later if (later := self._turn_end(last, middle, inner)).stop_tokens else end
        shared_stops = self.answer.stop_tokens.intersection(end.closing_tokens)
        return end._replace(stop_tokens=end.stop_tokens | shared_stops)

    def _turn_end(self, last: str, middle: str, inner: frozenset[str]) -> TurnEnd:
        controls = self._controls
        closing = tuple(controls.find(controls.common_prefix(last, middle or last)))
        if stops := [token for token in closing if token not in inner]:
            return TurnEnd(closing, None, frozenset(stops[-1:]))

        # After the shared text come the last turn's own end, and a middle turn's next token.
        final = next(iter(controls.find(last)[len(closing) :]), None)
        match = controls.pattern.match(middle[self._closing_end(middle, closing) :].lstrip())
        following = match[0] if match else None
        possible = frozenset(filter(None, [final, following])) - inner
        if following and not closing and self._closes_turn(following):
            return TurnEnd((following,), final, possible)
        # No token closes a middle turn, so the model may end it by opening the next one.
        return TurnEnd(closing, final, possible)

    def _closes_turn(self, token: str) -> bool:
        """Whether a token after a reply closes that turn, rather than opening the user's."""
        after = self._controls.find(self._after_question)
        return token in after[:1] or token not in self._render([self._question])
