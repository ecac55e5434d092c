"""Three backends that tokenize without adding special tokens, and the choice between them."""

import logging
import sys
import threading
from abc import ABC, abstractmethod
from array import array
from typing import TYPE_CHECKING

from promptwire.preprocess._tokenize.backend import model_kind

if TYPE_CHECKING:
    import fastokens
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

_log = logging.getLogger("promptwire")

_PROBES = (
    "The quick brown fox, aged 1234567, can't jump; HE'S tired and we'LL wait.",
    "a  1 2   b \t's\t\tc \n\n d\r\n\r\ne \n",
    " leading and trailing  ",
    "\n",
    "",
    "def f(x):\n    return {'a': x**2}  # ===>\n\n\n        pass",
    "naïve cafe\u0301 ﬁ Ⅻ ½ ２３ İstanbul ſ'ſ ẞ Å \u212b",
    "日本語のテキスト、中文。한국어 ไทย हिन्दी العربية עברית Привет",
    "👩‍👩‍👧 🇫🇷 ✔️ \U0001fae8 \ue000 \U0010ffff \ufffd",
    "\x00\x01\x1c\x1f\x7f\x85\xa0\xad\u180e\u200b\u2028\u2003\u3000\ufeff x",
    "▁a ▁▁b Ġc ##d <0x41> </w>",
    "https://example.com/a_b?c=1&d=%20 3.14159 1,000,000 camelCaseWord",
    "a" * 301 + " " * 67 + "!" * 45 + "7" * 23,
)
_ADDED_TOKENS_PROBED = 64
_CHARS_AT_ONCE = 2**20


class Encoder(ABC):
    """A tokenizer backend. Every method may be called from several threads at once."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[list[int]]: ...

    def encode_joined(self, texts: list[str]) -> "array[int]":
        """The ids of all the texts in one array, which takes four bytes for each id."""
        joined = array("I")
        for ids in self.encode_batch(texts):
            joined.fromlist(ids)
        return joined


class TransformersEncoder(Encoder):
    """The transformers tokenizer itself, for one that has no Rust backend or has Python steps."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        encode = self._tokenizer.encode
        return [list(encode(text, add_special_tokens=False, verbose=False)) for text in texts]


class TokenizersEncoder(Encoder):
    """The Rust backend of the `tokenizers` library, called directly and without offsets."""

    def __init__(self, backend: "Tokenizer") -> None:
        self._backend = backend

    def encode(self, text: str) -> list[int]:
        # Only the batch calls release the GIL.
        return self._encode([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        # An `Encoding` takes about 100 bytes for each id, so a large batch is encoded in slices.
        step = max(_CHARS_AT_ONCE // max([1, *map(len, texts)]), 8)
        slices = (texts[start : start + step] for start in range(0, len(texts), step))
        return [ids for part in slices for ids in self._encode(part)]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


class FastokensEncoder(Encoder):
    """The fastokens library, with a fallback encoder for any text that it fails on."""

    def __init__(self, fast: "fastokens.Tokenizer", fallback: Encoder) -> None:
        self._fast = fast
        self._fallback = fallback
        self._thread = threading.local()

    def encode(self, text: str) -> list[int]:
        ids = self.try_encode(text)
        return self._fallback.encode(text) if ids is None else ids

    def try_encode(self, text: str) -> list[int] | None:
        """The ids, or `None` where fastokens fails."""
        try:
            if not hasattr(self._thread, "is_warm"):
                # A thread's first call builds a cache. Only a batch call releases the GIL for that.
                self._thread.is_warm = True
                self._fast.encode_batch(["warm up"])
            return self._fast.encode(text).ids
        except BaseException as error:
            _raise_if_interrupt(error)
            return None

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        try:
            return [encoding.ids for encoding in self._fast.encode_batch(texts)]
        except BaseException as error:
            _raise_if_interrupt(error)
            return [self.encode(text) for text in texts]

    def encode_joined(self, texts: list[str]) -> "array[int]":
        try:
            ids = array("I", self._fast.encode_batch_flat(texts)[0])
        except BaseException as error:
            _raise_if_interrupt(error)
            return super().encode_joined(texts)
        if sys.byteorder == "big":
            ids.byteswap()
        return ids


def choose_encoder(tokenizer: "PreTrainedTokenizerBase", backend: "Tokenizer | None") -> Encoder:
    """The fastest encoder whose ids equal the tokenizer's on a set of difficult texts."""
    own = TransformersEncoder(tokenizer)
    if backend is None:
        return own
    probes = _probes(tokenizer)
    expected = own.encode_batch(probes)
    direct = TokenizersEncoder(backend)
    if direct.encode_batch(probes) != expected:
        _log.debug("tokenizing through transformers, since the tokenizer has steps of its own")
        return own
    try:
        fast = FastokensEncoder(_load_fastokens(backend), direct)
        if fast.encode_batch(probes) != expected:
            raise ValueError("its ids differ from the tokenizer's")
    except BaseException as error:
        _raise_if_interrupt(error)
        _log.debug("tokenizing through tokenizers, not fastokens: %s", error)
        return direct
    return fast


def _probes(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    # One token for each combination of flags, which decide how a token matches its neighbours.
    by_flags = {
        (token.lstrip, token.rstrip, token.single_word, token.normalized): token.content
        for token in tokenizer.added_tokens_decoder.values()
    }
    sample = [*added[:_ADDED_TOKENS_PROBED], *by_flags.values()]
    in_context = [f"{token}a {token} b{token}{token}\n\t{token}  c{token[:-1]}" for token in sample]
    return [*_PROBES, *in_context, "x".join(added)]


def _load_fastokens(backend: "Tokenizer") -> "fastokens.Tokenizer":
    if model_kind(backend) != "BPE" or backend.encode_special_tokens:
        raise ValueError("it takes only plain BPE tokenizers")
    import fastokens

    # Special tokens are added by the caller, and fastokens cannot load every post-processor.
    post_processor, backend.post_processor = backend.post_processor, None
    spec = backend.to_str()
    backend.post_processor = post_processor
    return fastokens.Tokenizer.from_json_str(spec)


def _raise_if_interrupt(error: BaseException) -> None:
    # A panic in Rust arrives as a BaseException whose class cannot be imported.
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error
