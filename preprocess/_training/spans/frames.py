"""What a template writes before and after a reply, found by rendering small made-up chats."""

import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from promptwire.preprocess._chat.render import (
    PROBE_CALL,
    PROBE_OPTIONS,
    Chunk,
    Message,
    text_of,
)
from promptwire.preprocess._training.spans.memo import remembered

_TAG = re.compile(r"<[^<>\s]+>")
# These stand for the content of two messages. Digits pass through escaping and changes of case.
_THIS, _NEXT = (str(10**18 + secrets.randbelow(10**18)) for _ in range(2))


class Opening(NamedTuple):
    """The text from the content of a message to the reply that follows it."""

    cues: tuple[str, ...] = ()
    """The text up to the end of the assistant's header, and then ever shorter ends of it."""
    header: str = ""
    """The end of that text, without what closes the message before it."""
    prefill: str = ""
    """The rest of the generation prompt, such as an open `<think>`, which a turn may not have."""
    emptied: str = ""
    """What replaces a prefill that opens the reasoning, in a turn whose reasoning is removed."""
    closed: str = ""
    """The end of a prefill that closes the reasoning. The model samples only what follows it."""


class Ending(NamedTuple):
    """The text from the end of a reply's content to the next message's, or to the chat's end."""

    text: str
    length: int
    """How much of it belongs to the reply."""


class Frames:
    """The openings and endings of replies, for a chat's template and options."""

    def __init__(self, chunk: Chunk) -> None:
        self._template = template = chunk.template
        self._options = chunk.options._replace(tools=chunk.options.tools and PROBE_OPTIONS.tools)
        # A switch in the system message, such as /no_think, can change the generation prompt.
        self._system: str | None = None
        if chunk.messages[0]["role"] == "system":
            words = re.findall(r"/\w+", text_of(chunk.messages[0]))
            self._system = " ".join(word for word in words if word in template.jinja.source)
        self._key = bool(self._options.tools), repr(self._options.variables), self._system
        self.end_pattern = remembered(template, "end tokens", self._end_pattern)
        """Matches the tokens that end a reply, and the line breaks that trl counts with them."""

    def opening(self, role: str) -> Opening:
        """What precedes a reply to a message of this role. It has no cues if that is unknown."""
        return remembered(self._template, ("opening", role, self._key), lambda: self._opening(role))

    def endings(self, role: str | None) -> tuple[Ending, ...]:
        """What may follow a reply before a message of this role, or last. The longest is first."""
        return remembered(self._template, ("endings", role, self._key), lambda: self._endings(role))

    def delays_content(self) -> bool:
        """Whether the content of a message with tool calls is printed after their results."""

        def probe() -> bool:
            call = self._template.adapter.call_message([PROBE_CALL], _NEXT, "b")
            chat = [self._message("user"), call, self._message("tool", _THIS)]
            return self._between(chat) is not None

        return remembered(self._template, ("delays content", self._key), probe)

    def last_end(self, text: str, start: int, stop: int) -> int | None:
        """Where the last end token in a stretch of text ends, if it has one."""
        ends = self._ends(text, start, stop)
        return ends[-1].end() if ends else None

    def _opening(self, role: str) -> Opening:
        chat = self._chat_ending_with(role, _THIS)
        prompt = self._after(chat, generation=True)
        written = self._between([*chat, self._message("assistant", _NEXT)])
        unknown = Opening() if role == "user" else self.opening("user")
        if prompt is None or written is None:
            return unknown
        closing = self._after(chat) or ""
        if prompt == closing and written.removeprefix(closing).strip():
            # The template ignores add_generation_prompt, so its replies must show the header.
            prompt = "".join(self._cue(chat, written.rstrip(" "), written, closing))

        pieces = self._cue(chat, prompt, written, closing)
        cue = "".join(pieces)
        if "assistant" in written[len(cue) :].lower() and "assistant" not in cue.lower():
            return unknown
        tags = [i for i, piece in enumerate(pieces) if self._is_tag(piece)]
        last = max(tags or [i for i, piece in enumerate(pieces) if piece.strip()], default=0)
        cues = tuple("".join(pieces[i:]) for i in range(last + 1))
        opening = Opening(cues, self._header(cue, closing))
        return _with_prefill(opening, prompt[len(cue) :], written.startswith(prompt))

    def _cue(self, chat: list[Message], prompt: str, written: str, closing: str) -> list[str]:
        """The pieces of a generation prompt that every kind of reply to `chat` starts with.

        `written` is the text before the content of a last answer, and `closing` ends `chat`.
        """
        earlier = self._between([*chat, self._message("assistant", _NEXT), self._message("user")])
        pieces = self._shared(self._shared_text(prompt, written), earlier or written)
        # An empty block that the prompt would have left open, `<think></think>`, is the reply's.
        cue = "".join(pieces)
        is_open = pieces and cue != prompt and _TAG.fullmatch(pieces[-1])
        if is_open and written.startswith(_closing_tag(pieces[-1]), len(cue)):
            pieces.pop()
        blocks = [i for i, piece in enumerate(pieces) if _closing_tag(piece) in pieces[i + 1 :]]
        reasoned = self._template.adapter.message("assistant", reasoning_content="b")
        for reply in (reasoned, self._template.adapter.call_message([PROBE_CALL], "", "b")):
            other = self._after([*chat, reply]) or ""
            kept = pieces[: min([len(self._shared("".join(pieces), other)), *blocks])]
            # A tag that only answers have after the header is a prefill.
            passes_closing = not closing.startswith("".join(kept).rstrip())
            has_header = passes_closing or sum(map(self._is_tag, kept)) > 1
            if has_header and kept != pieces and self._is_tag(pieces[len(kept)]):
                pieces = kept
        return pieces

    def _header(self, cue: str, closing: str) -> str:
        if header := cue[len(self._shared_text(cue, closing)) :]:
            return header
        # The template writes the header with the message before it.
        end = self.end_pattern.match(cue)
        return cue[end.end() :] if end else cue

    def _endings(self, role: str | None) -> tuple[Ending, ...]:
        chat = [self._message("user"), self._message("assistant", _THIS)]
        if role == "tool":
            chat[1] = self._template.adapter.call_message([PROBE_CALL], "", _THIS)
        last = self._after(chat)
        longer = [*chat, self._message(role or "user", _NEXT)]
        middle = self._between(longer)
        longest = [*longer, self._message("assistant"), self._message("user")]
        texts = {last} if role is None else {middle, self._between(longest)}
        closing = self._shared_text(last or "", middle or last or "")
        endings = []
        for text in sorted((text for text in texts if text is not None), key=len, reverse=True):
            if ends := self._ends(text, 0, len(text)):
                endings.append(Ending(text[ends[0].start() :], len(ends[0][0])))
            elif role == "tool":
                endings.append(Ending(text[len(closing) :], 0))
            else:
                endings.append(Ending(text, len(closing.rstrip(" "))))
        return tuple(endings)

    def _ends(self, text: str, start: int, stop: int) -> list[re.Match[str]]:
        """The runs of end tokens that stop the model, or else those that only close a turn."""
        matches = list(self.end_pattern.finditer(text, start, stop))
        stops = self._template.end_tokens.stop_tokens
        return [match for match in matches if any(token in match[0] for token in stops)] or matches

    def _end_pattern(self) -> re.Pattern[str]:
        ends = self._template.end_tokens
        closing = {*ends.answer.closing_tokens, *ends.call.closing_tokens}
        closing |= {token for end in (ends.answer, ends.call) if (token := end.last_turn_token)}
        # With the other stop tokens, the model ends its turn by opening the next one.
        choices = [f"{re.escape(token)}\n*" for token in closing]
        choices += map(re.escape, ends.stop_tokens - closing)
        token = "|".join(sorted(choices, key=len, reverse=True)) or "(?!)"
        # Any other token after the first opens the next message, such as a tool's result.
        eos = self._template.tokenizer.reference.eos_token
        later = [f"{re.escape(text)}\n*" for text in ends.answer.closing_tokens]
        further = "|".join([*later, *([re.escape(str(eos))] if eos else [])]) or "(?!)"
        return re.compile(f"(?:{token})(?: *(?:{further}))*")

    def _chat_ending_with(self, role: str, text: str) -> list[Message]:
        question, last = self._message("user"), self._message(role, text)
        if role == "tool":
            return [question, self._template.adapter.call_message([PROBE_CALL], "", "b"), last]
        return [last] if role == "user" else [question, self._message("assistant"), last]

    def _message(self, role: str, text: str = "a") -> Message:
        fields = {"tool_call_id": PROBE_CALL[0], "name": PROBE_CALL[1]} if role == "tool" else {}
        return self._template.adapter.message(role, text, **fields)

    def _after(self, chat: Sequence[Message], generation: bool = False) -> str | None:
        """The text after `_THIS`, or `None` if the template raises or leaves that out."""
        system = [] if self._system is None else [self._message("system", self._system or "a")]
        text = self._template.try_render([*system, *chat], self._options, generation) or ""
        _, found, after = text.rpartition(_THIS)
        return after if found else None

    def _between(self, chat: Sequence[Message]) -> str | None:
        """The text from `_THIS` to `_NEXT`."""
        text, found, _ = (self._after(chat) or "").partition(_NEXT)
        return text if found else None

    def _is_tag(self, piece: str) -> bool:
        return piece in self._template.controls.ids or bool(_TAG.fullmatch(piece))

    def _pieces(self, text: str) -> list[str]:
        """The text as control tokens, tags, line breaks, and the phrases and spaces between."""
        pieces: list[str] = []
        for i, part in enumerate(self._template.controls.split(text)):
            pieces += [part] if i % 2 else re.split(rf"({_TAG.pattern}|\n| +$)", part)
        return [piece for piece in pieces if piece]

    def _shared(self, first: str, second: str) -> list[str]:
        """The leading pieces of `first` that `second` starts with."""
        shared, position = [], 0
        for piece in self._pieces(first):
            if not second.startswith(piece, position):
                break
            shared.append(piece)
            position += len(piece)
        return shared

    def _shared_text(self, first: str, second: str) -> str:
        return "".join(self._shared(first, second))


def _with_prefill(opening: Opening, prefill: str, is_kept_last: bool) -> Opening:
    """The opening with a prefill. `is_kept_last` says whether a chat's last reply has that."""
    emptied = closed = ""
    if tags := list(_TAG.finditer(prefill)):
        tag = tags[-1]
        if not tag[0].startswith("</"):
            emptied = _closing_tag(tag[0]) if is_kept_last else ""
        elif len(tags) == 1 or tags[-2].end() < tag.start():
            closed = prefill[tag.start() :]
    return opening._replace(prefill=prefill, emptied=emptied, closed=closed)


def _closing_tag(tag: str) -> str:
    return f"</{tag[1:]}"
