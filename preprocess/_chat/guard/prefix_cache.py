"""Caches the ids of recent chats, so that only the new text of a longer chat is tokenized."""

import itertools
import threading
from typing import NamedTuple

from tokenizers import Tokenizer

from promptwire.preprocess._chat.guard.control_tokens import ControlTokens
from promptwire.preprocess._tokenize import TextTokenizer

_MAX_ENTRIES = 16
_MIN_CHARS = 256
_MAX_CHARS = 2**18
_TAIL_IDS = 64


class _Prefix(NamedTuple):
    salt: str | None
    text: str
    """The start of a rendered chat, up to and including a control token."""
    cut: int
    """Where that token starts."""
    ids: list[int]
    """The ids of the text before that token. Callers get only copies."""


class PrefixCache:
    """A small cache of chat prefixes and their ids.

    A tokenizer first splits text at added tokens, so the ids before one do not depend on the rest.
    """

    def __init__(
        self, tokenizer: TextTokenizer, controls: ControlTokens, backend: Tokenizer | None
    ) -> None:
        self._tokenizer = tokenizer
        self._split_tokens = {} if backend is None else _safe_split_tokens(backend, controls)
        self._recent: tuple[_Prefix, ...] = ()
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None) -> list[int]:
        """What the tokenizer gives for the text, with no special tokens added."""
        if not self._split_tokens or not _MIN_CHARS <= len(text) <= _MAX_CHARS:
            return self.encode_uncached(text)
        known = next((p for p in self._recent if p.salt == salt and text.startswith(p.text)), None)
        start, before = (known.cut, known.ids) if known else (0, [])
        ids = before + self.encode_uncached(text[start:])

        for position in range(len(ids) - 1, max(len(ids) - _TAIL_IDS, len(before)), -1):
            if (token := self._split_tokens.get(ids[position])) is not None:
                cut = text.rfind(token)
                # A normaliser can make the id from other text, so the split is checked.
                if cut < 0 or self.encode_uncached(text[cut:]) != ids[position:]:
                    break
                prefix = _Prefix(salt, text[: cut + len(token)], cut, ids[:position])
                with self._lock:
                    others = [p for p in self._recent if p is not known]
                    self._recent = (prefix, *others[: _MAX_ENTRIES - 1])
                break
        return ids

    def encode_uncached(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _safe_split_tokens(backend: Tokenizer, controls: ControlTokens) -> dict[int, str]:
    """The control tokens that the tokenizer always matches, whatever text is around them."""
    added = backend.get_added_tokens_decoder()
    if backend.encode_special_tokens or any(token.single_word for token in added.values()):
        return {}
    inner = {character for token in added.values() for character in token.content[1:]}
    texts = sorted(token.content for token in added.values())
    extended = {a for a, b in itertools.pairwise(texts) if b.startswith(a)}
    return {
        token_id: token.content
        for token_id, token in added.items()
        if token_id in controls.texts
        and not (token.lstrip or token.normalized or token.content in extended)
        and token.content[0] not in inner
        and not token.content[0].isspace()
    }
