"""The parser of the replies to one prompt, whole or streamed."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import groupby

from promptwire.preprocess._chat.render import ChatTemplate
from promptwire.preprocess._chat.replies.format import ReplyFormat
from promptwire.preprocess._chat.replies.scanner import Scanner
from promptwire.preprocess._chat.replies.schema import Schema
from promptwire.preprocess._parsed import ParsedReply, ParseError, ReplyParts
from promptwire.preprocess._tokenize import Detokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptReplyParser:
    """Parses the replies to one prompt.

    A message is the whole turn, with what the prompt already holds of it. A stream gives only what
    its ids add.
    """

    template: ChatTemplate
    format: ReplyFormat
    schemas: Mapping[str, Schema]
    parses_calls: bool
    skipped_ids: frozenset[int]
    """The special ids that are no part of the message."""
    context_ids: Sequence[int]
    """The last ids before the turn's sampled ones, which decide how the first of those decodes."""
    in_reasoning: bool
    prefilled_reasoning: str
    prefill: str
    """The start of the turn, if `continue_final_message` or `tool_choice` gave one."""
    earlier_ids: Sequence[int]
    """The ids of the turn that were sampled before it was interrupted."""

    def parse(self, token_ids: Sequence[int], text: str | None = None) -> ParsedReply:
        """The message for a whole reply. `text` is its text, which a stop string may have cut."""
        stream = self.stream()
        stream.finish(token_ids, text)
        return stream.scanner.result()

    def stream(self) -> "ReplyStream":
        """Start to parse one reply as its ids arrive."""
        return ReplyStream(self)


class ReplyStream:
    """One reply that is being parsed. `errors` is complete after `finish`."""

    def __init__(self, parser: PromptReplyParser) -> None:
        self.errors: tuple[ParseError, ...] = ()
        self.scanner = Scanner(
            parser.format,
            parser.schemas,
            calls=parser.parses_calls,
            in_reasoning=parser.in_reasoning,
        )
        tokenizer = parser.template.tokenizer
        self._control_texts = parser.template.controls.texts
        self._special_ids, self._skipped_ids = tokenizer.special_ids, parser.skipped_ids
        self._detokenizer = Detokenizer(tokenizer, parser.context_ids, skip_special_tokens=False)
        self._pieces: list[tuple[str, bool]] = []  # Each text fed, and whether it is special.
        self.scanner.write_reasoning(parser.prefilled_reasoning)
        self.scanner.feed_text(parser.prefill)
        self._feed(parser.earlier_ids)
        self.scanner.advance()
        self._pieces.clear()

    def add(self, token_ids: Sequence[int]) -> ReplyParts:
        """What these ids add to the reply. A stop string must not be able to remove their text."""
        self._feed(token_ids)
        return self.scanner.advance()

    def finish(self, token_ids: Sequence[int], text: str | None = None) -> ReplyParts:
        """What the last ids add, with all that was held back. `text` is the whole visible text."""
        self._feed(token_ids)
        if text is not None and token_ids and self._pieces and self._pieces[-1][1]:
            token = self._pieces[-1][0]
            if not text.endswith(token):
                self.scanner.last_token_start = self.scanner.cursor.length - len(token)
        self._feed_piece(self._detokenizer.flush(), None)
        if text is not None:
            self.scanner.visible_length = self.scanner.cursor.length - self._hidden_length(text)
        parts = self.scanner.advance(at_end=True)
        self.errors = tuple(self.scanner.errors)
        return parts

    def _feed(self, ids: Sequence[int]) -> None:
        controls, detokenizer = self._control_texts, self._detokenizer
        for is_control, group in groupby(ids, controls.__contains__):
            run = [token for token in group if token not in self._skipped_ids]
            if is_control or len(run) == 1:
                for token in run:
                    self._feed_piece(detokenizer.add(token), token)
            elif run:
                self._feed_piece(detokenizer.add_all(run[:-1]), None)
                # This keeps the detokenizer's context short.
                self._feed_piece(detokenizer.add(run[-1]), None)

    def _feed_piece(self, text: str, token: int | None) -> None:
        spelling = None if token is None else self._control_texts.get(token)
        start = text.rfind(spelling) if spelling else -1
        self.scanner.cursor.feed(text, [start] if start >= 0 else ())
        if start > 0:
            self._pieces.append((text[:start], False))
        self._pieces.append((text[max(start, 0) :], token in self._special_ids))

    def _hidden_length(self, visible: str) -> int:
        """The length of the end of the decoded text that a stop string or stop token removed."""
        for skips_special in (True, False):
            shown = [(text, not (special and skips_special)) for text, special in self._pieces]
            whole = "".join(text for text, is_shown in shown if is_shown).lstrip()
            if not whole.startswith(visible.lstrip()):
                continue
            missing, hidden = len(whole) - len(visible.lstrip()), 0
            while missing:
                text, is_shown = shown.pop()
                length = min(missing, len(text)) if is_shown else len(text)
                missing, hidden = missing - length * is_shown, hidden + length
            return hidden
        return 0
