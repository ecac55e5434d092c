"""How a template ends an assistant's turn, found by rendering small chats."""

from typing import NamedTuple

from promptwire.preprocess._chat.controls import ControlTokens
from promptwire.preprocess._chat.shapes import PROBE_CALL_ID, PROBE_TOOL, Shapes
from promptwire.preprocess._chat.template import ANCHOR, Message, Options, Template, after_anchor

_NEXT = ANCHOR[::-1]


class Ending(NamedTuple):
    """The end of one kind of turn: an answer, or a tool call."""

    closers: tuple[str, ...] = ()
    """The control tokens that close the turn when another follows."""
    final: str | None = None
    """The token that takes the first closer's place in the last turn of a chat."""
    stops: frozenset[str] = frozenset()
    """The tokens with which the model ends the turn."""


class Endings:
    def __init__(self, template: Template, shapes: Shapes, controls: ControlTokens) -> None:
        self._template = template
        self._controls = controls
        self._question = question = shapes.message("user", "a")
        self._after_question = controls.find(
            after_anchor(
                template.probe([shapes.message("user", ANCHOR)], Options(), generation=True)
            )
            or ""
        )

        answer = shapes.message("assistant", ANCHOR)
        follow_up = shapes.message("user", _NEXT)
        last, middle = self._tails(answer, follow_up, Options())
        self.answer = self._ending(last, middle)
        self._closing_text = self.shared(last, middle).strip()
        if self.answer.final and self.answer.closers:
            # A closer that also parts the reasoning from the answer must not stop the model.
            reasoning = dict.fromkeys(("thinking", "reasoning_content"), _NEXT)
            chat = [question, shapes.message("assistant", ANCHOR, **reasoning)]
            text = template.probe(chat, Options(), generation=False) or ""
            if self.answer.closers[0] not in text.partition(_NEXT)[2].partition(ANCHOR)[0]:
                stops = self.answer.stops | {self.answer.closers[0]}
                self.answer = self.answer._replace(stops=stops)

        call = shapes.calling([(PROBE_CALL_ID, "probe")], "", ANCHOR)
        result = shapes.message("tool", _NEXT, tool_call_id=PROBE_CALL_ID, name="probe")
        last, middle = self._tails(call, result, Options(tools=[PROBE_TOOL]))
        self.call = self.answer
        if middle:
            start = self.call_end(last, middle)
            self.call = self._ending(last[start:], middle[start:])
            self.call = self.call._replace(
                stops=self.call.stops | self.answer.stops.intersection(self.call.closers)
            )
        self.stops = self.answer.stops | self.call.stops

    def call_end(self, last: str, middle: str) -> int:
        """Where the model's own text ends, in what follows a tool call's last argument.

        `last` is that text when the chat ends with the call, and `middle` when it goes on.
        """
        shared = self.shared(last, middle)
        closers = self.answer.closers
        if not closers:
            end = shared.rfind(self._closing_text) if self._closing_text else -1
            return len(shared) if end < 0 else len(shared[:end].rstrip())
        end = middle.find(closers[0])
        if not 0 <= end <= len(shared):
            end = max(
                (m.start() for m in self._controls.pattern.finditer(shared)), default=len(shared)
            )
        return len(middle[:end].rstrip())

    def shared(self, first: str, second: str) -> str:
        """The start that two texts have in common, never ending inside a control token."""
        shared = ""
        pieces = zip(self._controls.split(first), self._controls.split(second), strict=False)
        for i, (ours, theirs) in enumerate(pieces):
            if ours != theirs:
                if i % 2 == 0:
                    differences = (
                        n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b
                    )
                    shared += ours[: next(differences, min(len(ours), len(theirs)))]
                break
            shared += ours
        return shared

    def _tails(self, turn: Message, following: Message, options: Options) -> tuple[str, str]:
        """What follows the anchor in `turn`: as the last message, and up to the next content."""
        chat = [self._question, turn]
        last = after_anchor(self._template.probe(chat, options, generation=False))
        middle = after_anchor(self._template.probe([*chat, following], options, generation=True))
        if middle is None or _NEXT not in middle:
            return last or "", ""
        return last or "", middle.partition(_NEXT)[0]

    def _ending(self, last: str, middle: str) -> Ending:
        find = self._controls.find
        closers = find(self.shared(last, middle or last))
        # Some templates write the next header whether or not it was asked for.
        for i in range(1, len(closers)):
            if closers[i] in self._after_question[1:]:
                del closers[i:]
                break
        if closers:
            return Ending(tuple(closers), None, frozenset(closers[-1:]))

        final = next(iter(find(last)), None)
        opening = self._controls.pattern.match(middle.lstrip())
        first = opening[0] if opening else None
        if final is None:
            # No token closes the turn: the model ends it by opening the next one.
            return Ending(stops=frozenset([first] if first else []))
        if first is not None and self._is_closer(first):
            return Ending((first,), final, frozenset([final]))
        return Ending((), final, frozenset([final, first] if first else [final]))

    def _is_closer(self, token: str) -> bool:
        """Whether a token after a reply closes that turn, and does not open the user's."""
        text = self._template.probe([self._question], Options(), generation=False) or ""
        return token in self._after_question[:1] or token not in text
