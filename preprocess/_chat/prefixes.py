"""The ids of recent chats, so that a chat which has only grown is not tokenized again."""

import itertools
import threading
from typing import Any, NamedTuple

from promptwire.preprocess._chat.controls import ControlTokens
from promptwire.preprocess._tokenize import TextTokenizer

_MAX_ENTRIES = 16
_MIN_CHARS = 256
_MAX_CHARS = 2**18
_TAIL_IDS = 64


class _Prefix(NamedTuple):
    salt: str | None
    text: str
    """It ends with a control token."""
    cut: int
    """Where that token starts."""
    ids: list[int]
    """The ids of the text before that token. Never handed out."""


class PrefixCache:
    """A tokenizer splits text at added tokens first, so the text before one keeps its ids."""

    def __init__(self, tokenizer: TextTokenizer, controls: ControlTokens, backend: Any) -> None:
        self._tokenizer = tokenizer
        self._cuts = {} if backend is None else _safe_cuts(backend, controls)
        self._recent: tuple[_Prefix, ...] = ()
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None) -> list[int]:
        """What the tokenizer gives for the text, with no special tokens added."""
        if not self._cuts or not _MIN_CHARS <= len(text) <= _MAX_CHARS:
            return self._encode(text)
        known = next((p for p in self._recent if p.salt == salt and text.startswith(p.text)), None)
        start, before = (known.cut, known.ids) if known else (0, [])
        ids = before + self._encode(text[start:])

        for position in range(len(ids) - 1, max(len(ids) - _TAIL_IDS, len(before)), -1):
            if (token := self._cuts.get(ids[position])) is not None:
                cut = text.rfind(token)
                # A normaliser can make the id from other text, so the split is checked.
                if cut < 0 or self._encode(text[cut:]) != ids[position:]:
                    break
                prefix = _Prefix(salt, text[: cut + len(token)], cut, ids[:position])
                with self._lock:
                    others = [p for p in self._recent if p is not known]
                    self._recent = (prefix, *others[: _MAX_ENTRIES - 1])
                break
        return ids

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _safe_cuts(backend: Any, controls: ControlTokens) -> dict[int, str]:
    """The control tokens that are matched wherever they are spelt, whatever is around them."""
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
