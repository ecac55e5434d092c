"""Tokenizes masked text: only the template's own control tokens become control ids."""

import threading
from collections import Counter

from promptwire.inputs import EMBEDDING_ID, InputError
from promptwire.preprocess._chat.guard.control_tokens import ControlTokens
from promptwire.preprocess._chat.guard.embedding_marks import split_at_marks
from promptwire.preprocess._chat.guard.prefix_cache import PrefixCache
from promptwire.preprocess._chat.guard.renamed_tokenizer import RenamedTokenizer
from promptwire.preprocess._tokenize import TextTokenizer

_MAX_RENAMED_CHARS = 2**20


class ChatEncoder:
    """Tokenizes rendered chats. With `trusted`, content may produce control ids.

    The mark of a part that holds embeddings becomes one `EMBEDDING_ID`.
    """

    def __init__(self, tokenizer: TextTokenizer, controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._backend = getattr(tokenizer.reference, "backend_tokenizer", None)
        # Any character that the vocabulary lacks gives the unknown token, so that is not guarded.
        unknown = tokenizer.reference.unk_token_id
        is_end = unknown == tokenizer.reference.eos_token_id
        self._guarded_ids = frozenset(controls.texts) - (set() if is_end else {unknown})
        self._normalises = self._backend is None or self._backend.normalizer is not None
        self._prefixes = PrefixCache(tokenizer, controls, self._backend)
        self._renamed: RenamedTokenizer | None = None
        self._lock = threading.Lock()

    def encode(
        self, masked: str, *, trusted: bool, cache: bool = False, salt: str | None = None
    ) -> list[int]:
        """The ids of a text that starts a prompt, or starts with a control token.

        With `cache`, the ids of a recent chat that starts the text are reused, if it had this salt.
        """
        start, *after_marks = split_at_marks(masked)
        if after_marks:
            return self.encode(start, trusted=trusted) + self._after_marks(after_marks, trusted)
        if self._controls.hides_token(masked):
            return self._encode_guarded(masked)
        text = self._controls.unmask(masked)
        ids = self._prefixes.encode(text, salt) if cache else self._prefixes.encode_uncached(text)
        # A normaliser can make a token from text that does not spell it, such as wide brackets.
        if (
            self._normalises
            and not trusted
            and self._count_control_ids(ids) - self._count_spelt(masked)
        ):
            return self._encode_guarded(masked)
        return ids

    def encode_after(self, previous: int | None, masked: str, *, trusted: bool) -> list[int]:
        """The ids of a text that follows the id `previous`."""
        start, *after_marks = split_at_marks(masked)
        if after_marks:
            ids = self.encode_after(previous, start, trusted=trusted)
            return ids + self._after_marks(after_marks, trusted)
        # Whether a text gets a space before it, or loses one, depends on the token before it.
        if previous in self._controls.texts:
            ids = self.encode(self._controls.texts[previous] + masked, trusted=trusted)
            if ids[:1] == [previous]:
                return ids[1:]
        first = self._controls.pattern.search(masked)
        cut = first.start() if first else len(masked)
        rest = self.encode(masked[cut:], trusted=trusted) if first else []
        return self._encode_plain(self._controls.unmask(masked[:cut])) + rest

    def _after_marks(self, texts: list[str], trusted: bool) -> list[int]:
        ids = []
        for text in texts:
            ids += [EMBEDDING_ID, *self.encode_after(None, text, trusted=trusted)]
        return ids

    def _encode_guarded(self, masked: str) -> list[int]:
        """The ids of a text whose content would otherwise produce a control id."""
        controls = self._controls
        pieces = controls.split(masked)
        pieces[::2] = map(controls.unmask, pieces[::2])
        # The renamed tokenizer takes a text whole, which needs too much memory for a long one.
        if self._backend is not None and sum(map(len, pieces)) <= _MAX_RENAMED_CHARS:
            with self._lock:
                self._renamed = self._renamed or RenamedTokenizer(self._backend, controls.ids)
            ids = self._renamed.encode(pieces)
            if self._count_control_ids(ids) == self._count_spelt(masked):
                return ids
        ids = []
        for i, piece in enumerate(pieces):
            ids += [controls.ids[piece]] if i % 2 else self._encode_plain(piece)
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        """Ids with no control id among them. The text is split wherever one would form."""
        if not text:
            return []
        ids = self._tokenizer.encode_continuation(text)
        spelt = [match.start() + 1 for match in self._controls.pattern.finditer(text)]
        if not spelt and self._guarded_ids.isdisjoint(ids):
            return ids
        if len(text) == 1:
            raise InputError(
                f"the content holds {text!r}, which this tokenizer can only read as a control "
                "token; take it out, or pass trust_content=True"
            )
        cuts = [cut for cut in spelt if cut < len(text)] or [len(text) // 2]
        spans = zip([0, *cuts], [*cuts, len(text)], strict=True)
        return [token for start, end in spans for token in self._encode_plain(text[start:end])]

    def _count_control_ids(self, ids: list[int]) -> Counter[int]:
        return Counter(filter(self._guarded_ids.__contains__, ids))

    def _count_spelt(self, masked: str) -> Counter[int]:
        return self._count_control_ids(
            [self._controls.ids[text] for text in self._controls.find(masked)]
        )
