"""Turns sampled ids into text one id at a time, and never emits part of a character."""

from collections.abc import Sequence

from promptwire.inputs import EMBEDDING_ID
from promptwire.preprocess._tokenize.tokenizer import TextTokenizer

_REPLACEMENT = "\ufffd"
_TAIL_SIZES = range(4, 17)


class Detokenizer:
    """An incremental decoder for the ids that follow a prompt.

    Each id is decoded together with a few ids before it, because a tokenizer may drop a text's
    leading space, and because one character can span several ids.
    """

    def __init__(
        self, tokenizer: TextTokenizer, prompt: Sequence[int], *, skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._pending: list[int] = []  # Ids whose text ends in an incomplete character.
        self._sent = 0  # How many characters of their text were already returned.
        self._before, self._whole_before = self._prompt_context(self._tail(prompt))
        self._text_before = self._decode(self._before)

    def add(self, token: int) -> str:
        """Add an id, and return the characters that it completes."""
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_REPLACEMENT)
        new = whole[self._sent :]
        if whole != text or not text:
            self._sent += len(new)
            return new
        alone = self._decode(self._pending)
        if not alone or alone.startswith(_REPLACEMENT):
            self._before += self._pending
            alone = self._decode(self._before)
        else:
            self._before = self._pending
        self._text_before = self._whole_before = alone
        self._pending, self._sent = [], 0
        return new

    def flush(self) -> str:
        """Return the remaining text. Bytes that never formed a character become U+FFFD."""
        return self._pending_text()[self._sent :] if self._pending else ""

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._skip)

    def _pending_text(self) -> str:
        text = self._decode(self._before + self._pending)
        # The second prefix matches when the reply completes a character that the prompt began.
        for before in (self._text_before, self._whole_before):
            if text.startswith(before):
                return text[len(before) :]
        # Byte-fallback decoders replace a whole run of bytes if its last character is incomplete.
        return self._decode(self._pending)

    def _tail(self, prompt: Sequence[int]) -> list[int]:
        skipped = self._tokenizer.special_ids if self._skip else frozenset()
        tail: list[int] = []
        for token in reversed(prompt):
            if token == EMBEDDING_ID:
                # Embedding rows stand for text, so a space after them must not be dropped.
                return self._tokenizer.encode("a", add_special_tokens=False) + tail
            if token not in skipped:
                tail.insert(0, token)
            if len(tail) == _TAIL_SIZES[-1]:
                break
        return tail

    def _prompt_context(self, tail: list[int]) -> tuple[list[int], str]:
        """The prompt's last ids, from a character boundary on, and their complete characters."""
        for size in _TAIL_SIZES:
            ids = tail[-size:]
            whole = self._decode(ids)
            if whole.endswith(_REPLACEMENT):
                # A character has at most three bytes before its last.
                texts = (self._decode(ids[: len(ids) - cut]) for cut in range(min(len(ids), 4)))
                whole = max((text.rstrip(_REPLACEMENT) for text in texts), key=len)
            if size >= len(tail) or (whole and not whole.startswith(_REPLACEMENT)):
                break
        return ids, whole
