"""Masked text to ids: the template's control tokens become ids, and content stays text."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from promptwire.inputs import InputError
from promptwire.preprocess._chat.controls import ControlTokens
from promptwire.preprocess._chat.prefixes import PrefixCache
from promptwire.preprocess._chat.twin import Twin
from promptwire.preprocess._tokenize import TextTokenizer

_MAX_TWIN_CHARS = 2**20


class ChatEncoder:
    def __init__(self, tokenizer: TextTokenizer, controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._backend = getattr(tokenizer.reference, "backend_tokenizer", None)
        # Any character that the vocabulary lacks gives the unknown token, so it is no forgery.
        unknown = tokenizer.reference.unk_token_id
        is_end = unknown == tokenizer.reference.eos_token_id
        self._guarded_ids = frozenset(controls.texts) - (set() if is_end else {unknown})
        self._normalises = self._backend is None or self._backend.normalizer is not None
        self._prefixes = PrefixCache(tokenizer, controls, self._backend)
        self._twin: Twin | None = None
        self._lock = threading.Lock()

    def encode_whole(self, masked: str, salt: str | None, *, trusted: bool) -> list[int]:
        """The ids of a whole chat, which may be an earlier one with more turns."""
        return self._encode(masked, trusted, lambda text: self._prefixes.encode(text, salt))

    def encode(self, masked: str, *, trusted: bool) -> list[int]:
        """The ids of a text that starts a prompt, or starts with a control token."""
        return self._encode(
            masked, trusted, partial(self._tokenizer.encode, add_special_tokens=False)
        )

    def _encode(
        self, masked: str, trusted: bool, tokenize: Callable[[str], list[int]]
    ) -> list[int]:
        if self._controls.hides_token(masked):
            return self._encode_guarded(masked)
        ids = tokenize(self._controls.unmask(masked))
        # A normaliser can make a token from text that does not spell it, such as wide brackets.
        if self._normalises and not trusted and self._count(ids) - self._count_spelt(masked):
            return self._encode_guarded(masked)
        return ids

    def encode_after(self, previous: int | None, masked: str, *, trusted: bool) -> list[int]:
        """The ids of a text that follows the id `previous`."""
        # Whether a text gets a space before it, or loses one, depends on the token before it.
        if previous in self._controls.texts:
            ids = self.encode(self._controls.texts[previous] + masked, trusted=trusted)
            if ids[:1] == [previous]:
                return ids[1:]
        first = self._controls.pattern.search(masked)
        cut = first.start() if first else len(masked)
        rest = self.encode(masked[cut:], trusted=trusted) if first else []
        return self._encode_plain(self._controls.unmask(masked[:cut])) + rest

    def _encode_guarded(self, masked: str) -> list[int]:
        controls = self._controls
        pieces = controls.split(masked)
        pieces[::2] = map(controls.unmask, pieces[::2])
        # The twin takes a text whole, which for a long one costs far more memory than pieces do.
        if self._backend is not None and sum(map(len, pieces)) <= _MAX_TWIN_CHARS:
            twin = self._get_twin()
            ids = twin.encode(
                "".join(twin.spellings[p] if i % 2 else p for i, p in enumerate(pieces))
            )
            if self._count(ids) == self._count_spelt(masked):
                return ids
        ids = []
        for i, piece in enumerate(pieces):
            ids += [controls.ids[piece]] if i % 2 else self._encode_plain(piece)
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        """Ids with no control id among them, for any tokenizer, by cutting the text if need be."""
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

    def _count(self, ids: list[int]) -> Counter[int]:
        return Counter(filter(self._guarded_ids.__contains__, ids))

    def _count_spelt(self, masked: str) -> Counter[int]:
        return self._count([self._controls.ids[text] for text in self._controls.find(masked)])

    def _get_twin(self) -> Twin:
        with self._lock:
            if self._twin is None:
                assert self._backend is not None
                self._twin = Twin(self._backend, self._controls.ids)
            return self._twin
