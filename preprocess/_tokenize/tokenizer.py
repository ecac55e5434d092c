"""The tokenizer that the rest of the package uses. Its ids equal `AutoTokenizer`'s."""

import json
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from promptwire.inputs import InputError
from promptwire.preprocess._tokenize.backend import model_kind, private_copy
from promptwire.preprocess._tokenize.cuts import CutFinder
from promptwire.preprocess._tokenize.encoders import FastokensEncoder, choose_encoder
from promptwire.preprocess._tokenize.long_text import (
    PIECE_CHARS,
    Ids,
    encode_in_pieces,
    encode_in_windows,
)
from promptwire.preprocess._tokenize.shared_prefix import SHARED_CHARS, encode_sharing_prefixes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LONG_TEXT_CHARS = 4 * PIECE_CHARS
# fastokens needs at most a quarter of the memory of tokenizers, so it takes longer texts whole.
_FASTOKENS_WHOLE_CHARS = 2**20
# Almost no text averages more characters per token than this.
_CHARS_PER_TOKEN = 8

# Some tokenizers put a space before a text. A dummy prefix absorbs it, and is then removed.
_DUMMY_PREFIXES = ("\n", "\ue000", "§", "=", "0", ".")


class TextTokenizer:
    """A thread-safe wrapper of a transformers tokenizer, which never changes its settings.

    Attributes:
        reference: The caller's tokenizer. Tokenizing uses a private copy of it.
        leading: The special ids that the tokenizer puts before a text.
        trailing: The special ids that it puts after a text.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.reference = tokenizer
        self._own, self._backend = private_copy(tokenizer)
        self._encoder = choose_encoder(self._own, self._backend)
        self._kind = model_kind(self._backend)
        self._cuts = CutFinder(self._encoder, self._kind)

        added = getattr(self._own, "added_tokens_decoder", None)
        added = added if isinstance(added, dict) else {}
        flagged = (token_id for token_id, token in added.items() if token.special)
        self.special_ids: frozenset[int] = frozenset((*self._own.all_special_ids, *flagged))
        self.size: int = max(len(self._own), max(added, default=0) + 1)
        """One more than the largest id."""

        body = self._encoder.encode("a")
        self.leading, self.trailing = split_around(self._own.encode("a"), body)
        bos = self._own.bos_token_id
        self._added_bos = bos if self.leading[:1] == [bos] else None
        self._dummy_prefixes = self._usable_dummy_prefixes(body)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The text's ids. A text that starts with the BOS token does not get a second one."""
        if len(text) <= LONG_TEXT_CHARS:
            ids = self._encoder.encode(text)
        elif isinstance(self._encoder, FastokensEncoder) and len(text) <= _FASTOKENS_WHOLE_CHARS:
            ids = self._encoder.try_encode(text) or self._encode_long(text, list[int]())
        else:
            ids = self._encode_long(text, list[int]())
        return self._add_special_tokens(ids) if add_special_tokens else ids

    def encode_batch(
        self, texts: Iterable[str], *, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """The same ids as `encode`, for each text."""
        texts = list(texts)
        longest = max(map(len, texts), default=0)
        if longest > LONG_TEXT_CHARS:
            return [self.encode(text, add_special_tokens=add_special_tokens) for text in texts]
        if longest >= SHARED_CHARS:
            batch = encode_sharing_prefixes(texts, self._encoder, self._cuts)
        else:
            batch = self._encoder.encode_batch(texts)
        if add_special_tokens and (self.leading or self.trailing):
            return [self._add_special_tokens(ids) for ids in batch]
        return batch

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize text that follows other ids, adding no special tokens and no leading space."""
        return as_list(self.encode_compact(text, continuation=True))

    def encode_compact(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        continuation: bool = False,
        room: int = 0,
    ) -> Sequence[int]:
        """Like `encode` or `encode_continuation`, but return a long text's ids as a compact array.

        A text that may fit in `room` tokens still gets a list, because the caller will need one.
        """
        if continuation:
            for prefix, prefix_ids in self._dummy_prefixes:
                ids = self.encode_compact(prefix + text, add_special_tokens=False, room=room)
                if list(ids[: len(prefix_ids)]) == prefix_ids:
                    return ids[len(prefix_ids) :]
            add_special_tokens = False
        if len(text) <= max(LONG_TEXT_CHARS, _CHARS_PER_TOKEN * room):
            return self.encode(text, add_special_tokens=add_special_tokens)
        packed = self._encode_long(text, array("I"))
        return self._add_special_tokens(packed) if add_special_tokens else packed

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int] | None]:
        """The ids of a pair of texts, and their token type ids if the model takes them."""
        encoded = self._own([first], [second], verbose=False)
        types = encoded.get("token_type_ids")
        return encoded["input_ids"][0], types[0] if types else None

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Decode without cleaning up spaces. An id that has no token is skipped."""
        size = self.size
        known = [token for token in ids if 0 <= token < size]
        if self._backend is not None:
            return self._backend.decode(known, skip_special_tokens=skip_special_tokens)
        text = self._own.decode(
            known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return str(text)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary. If two tokenizers' hashes match, each id is the same token."""
        from blake3 import blake3

        return blake3(json.dumps(sorted(self._own.get_vocab().items())).encode()).hexdigest(16)

    def _encode_long(self, text: str, ids: Ids) -> Ids:
        return encode_in_pieces(text, ids, self._encoder, self._cuts, self._encode_uncut)

    def _encode_uncut(self, text: str) -> "array[int] | None":
        if self._kind != "BPE":
            return None
        decode = partial(self.decode, skip_special_tokens=False)
        return encode_in_windows(text, self._encoder.encode, self.encode_continuation, decode)

    def _add_special_tokens(self, ids: Ids) -> Ids:
        if ids and ids[0] == self._added_bos:
            del ids[0]
        for token in reversed(self.leading):
            ids.insert(0, token)
        ids.extend(self.trailing)
        return ids

    def _usable_dummy_prefixes(self, letter_ids: list[int]) -> list[tuple[str, list[int]]]:
        tokens = self._own.convert_ids_to_tokens(letter_ids)
        if not tokens or not str(tokens[0]).startswith(("▁", "Ġ", " ")):
            return []
        prefixes = zip(
            _DUMMY_PREFIXES, self._encoder.encode_batch(list(_DUMMY_PREFIXES)), strict=True
        )
        spaced = self._encoder.encode(" a")
        return [
            (prefix, ids)
            for prefix, ids in prefixes
            # A prefix that is read as a space, or is unknown, would change what follows it.
            if ids
            and self._own.unk_token_id not in ids
            and self._encoder.encode(prefix + "a")[len(ids) :] != spaced
        ]


def as_list(ids: Sequence[int]) -> list[int]:
    """The ids as a list. A list is returned as it is, without a copy."""
    return ids if isinstance(ids, list) else list(ids)


def split_around(ids: list[int], part: list[int]) -> tuple[list[int], list[int]]:
    """The ids before and after the first occurrence of `part`."""
    for start in range(len(ids) - len(part) + 1):
        if ids[start : start + len(part)] == part:
            return ids[:start], ids[start + len(part) :]
    raise InputError("this tokenizer changes a text's own ids when it adds its special tokens")
