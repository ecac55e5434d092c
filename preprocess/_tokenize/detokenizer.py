"""Turns sampled ids into text one id at a time, and never emits part of a character."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from promptwire.inputs import EMBEDDING_ID
from promptwire.preprocess._tokenize.tokenizer import TextTokenizer

_REPLACEMENT = "\ufffd"
_CHARACTER_IDS = 4  # The most ids that one character can span.
_TAIL_SIZES = range(4, 17)
_KNOWN_TEXTS: WeakKeyDictionary[TextTokenizer, dict[int, str] | None] = WeakKeyDictionary()


def _known_texts(tokenizer: TextTokenizer) -> dict[int, str] | None:
    """The texts of the ids seen so far that are whole characters, if neighbours cannot change them.

    That holds for a byte-level decoder, which only joins the ids' bytes.
    """
    if tokenizer not in _KNOWN_TEXTS:
        decoder = getattr(getattr(tokenizer.reference, "backend_tokenizer", None), "decoder", None)
        _KNOWN_TEXTS[tokenizer] = {} if type(decoder).__name__ == "ByteLevel" else None
    return _KNOWN_TEXTS[tokenizer]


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
        self._pending_length = 0
        self._known = _known_texts(tokenizer)
        self._before, self._whole_before = self._prompt_context(self._tail(prompt))
        self._text_before = self._decode(self._before)

    def add(self, token: int) -> str:
        """Add an id, and return the characters that it completes."""
        if self._known is not None and not self._pending and token in self._known:
            self._before = [token]
            self._text_before = self._whole_before = self._known[token]
            return self._text_before
        may_be_skipped = token in self._tokenizer.special_ids or token >= self._tokenizer.size
        if may_be_skipped and not self._decode([token]):
            return ""
        self._pending.append(token)
        text = self._pending_text()
        # A byte-fallback decoder gives U+FFFD for each byte until a character is complete. So if
        # the text has shrunk, a U+FFFD at its end is that very character.
        has_shrunk, self._pending_length = len(text) < self._pending_length, len(text)
        if has_shrunk or (text and text[-1] != _REPLACEMENT):
            new = text[self._sent :]
            self._move_past_pending(is_whole=has_shrunk and text.endswith(_REPLACEMENT))
            return new
        sent, self._sent = self._sent, max(self._sent, len(text.rstrip(_REPLACEMENT)))
        end = self._sent
        if len(self._pending) > 2 * _CHARACTER_IDS:
            end = max(end, self._shorten_pending(text))
        return text[sent:end]

    def add_all(self, ids: list[int]) -> str:
        """What `add` would give for each id, mostly in one call to the tokenizer."""
        text = self._decode(self._before + ids)
        if self._pending or _REPLACEMENT in text or not text.startswith(self._text_before):
            return "".join(map(self.add, ids))
        new = text[len(self._text_before) :]
        self._before += ids
        self._text_before = self._whole_before = text
        return new

    def flush(self) -> str:
        """Return the remaining text. Bytes that never formed a character become U+FFFD."""
        return self._pending_text()[self._sent :] if self._pending else ""

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._skip)

    def _move_past_pending(self, *, is_whole: bool) -> None:
        """Make the pending ids the context of the next one."""
        before, text = self._pending, self._decode(self._pending)
        is_plain = len(before) == 1 and text and _REPLACEMENT not in text
        if self._known is not None and is_plain and before[0] not in self._tokenizer.special_ids:
            self._known[before[0]] = text
        if not is_whole and (not text or text[0] == _REPLACEMENT):
            before = self._before + before
            if len(before) > 2 * _TAIL_SIZES[-1]:
                before, _ = self._prompt_context(before[-_TAIL_SIZES[-1] :])
            text = self._decode(before)
        self._before, self._text_before, self._whole_before = before, text, text
        self._pending, self._sent, self._pending_length = [], 0, 0

    def _shorten_pending(self, text: str) -> int:
        """Keep only the ids that a later one could change, so that each step stays short.

        Returns the length of the text of the others.
        """
        alone = self._decode(self._pending)
        for count in range(_CHARACTER_IDS, 2 * _CHARACTER_IDS):
            head, tail = self._pending[:-count], self._pending[-count:]
            head_text, tail_text = self._decode(head), self._decode(tail)
            if head_text + tail_text == alone:
                self._before, self._text_before, self._whole_before = head, head_text, head_text
                self._pending, self._pending_length = tail, len(tail_text)
                length = len(text) - len(tail_text)
                self._sent = max(0, self._sent - length)
                return length
        return 0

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
