"""Logprobs in the shapes of OpenAI's two routes, with each token's text and bytes."""

import math
import re
from collections.abc import Mapping, Sequence

from promptwire.preprocess._tokenize import TextTokenizer

# JSON has no -inf. OpenAI and vLLM write this in its place.
_IMPOSSIBLE = -9999.0
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class LogprobWriter:
    """Writes the logprobs of one response, with the `top` likeliest tokens at each position."""

    def __init__(self, tokenizer: TextTokenizer, top: int) -> None:
        self._tokenizer, self._top = tokenizer, top
        self._bytes: dict[int, bytes] = {}
        # Each token is decoded after a letter, because a tokenizer may drop a text's leading space.
        self._letter = tokenizer.encode("a", add_special_tokens=False)
        self._start = len(tokenizer.decode(self._letter, skip_special_tokens=False))

    def for_chat(
        self,
        ids: Sequence[int],
        logprobs: Sequence[float],
        tops: Sequence[Mapping[int, float]] | None,
    ) -> dict[str, object]:
        content = [
            self._entry(token, logprob)
            | {"top_logprobs": [self._entry(*item) for item in self._likeliest(top)]}
            for token, logprob, top in zip(ids, logprobs, tops or [{}] * len(ids), strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(
        self,
        ids: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[Mapping[int, float] | None],
        offsets: Sequence[int],
    ) -> dict[str, object]:
        """A logprob is `None` for a prompt's first token. The top tokens include the chosen one."""
        return {
            "tokens": [self._text(token) for token in ids],
            "token_logprobs": [None if value is None else _finite(value) for value in logprobs],
            "top_logprobs": [
                None
                if logprob is None
                else self._by_text([*self._likeliest(top), (token, logprob)])
                for token, logprob, top in zip(ids, logprobs, tops, strict=True)
            ],
            "text_offset": list(offsets),
        }

    def _by_text(self, logprobs: Sequence[tuple[int, float]]) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for token, logprob in logprobs:
            # Parts of characters all have one text, which keeps the highest of their logprobs.
            by_text.setdefault(self._text(token), _finite(logprob))
        return by_text

    def _likeliest(self, top: Mapping[int, float] | None) -> list[tuple[int, float]]:
        return sorted((top or {}).items(), key=lambda item: -item[1])[: self._top]

    def _entry(self, token: int, logprob: float) -> dict[str, object]:
        spelling = list(self._bytes_of(token))
        return {"token": self._text(token), "logprob": _finite(logprob), "bytes": spelling}

    def _text(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="replace")

    def _bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._decode(token)
        return self._bytes[token]

    def _decode(self, token: int) -> bytes:
        decoded = self._tokenizer.decode([*self._letter, token], skip_special_tokens=False)
        text = decoded[self._start :]
        if "\ufffd" in text:
            # The token holds part of a character, which only its spelling in the vocabulary shows.
            spelling = str(self._tokenizer.reference.convert_ids_to_tokens(token))
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if _BYTE_OF.keys() >= set(spelling):
                return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
