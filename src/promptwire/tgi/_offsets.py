"""Tokens with character offsets, for `/tokenize` and `/chat_tokenize`."""

from collections.abc import Sequence

from promptwire.inputs import InputError
from promptwire.preprocess._tokenize import LONG_TEXT_CHARS, Detokenizer, TextTokenizer
from promptwire.tgi._shapes import SimpleToken

# A token takes about 500 bytes on its way into a response.
_MAX_TOKENS = 2**17
# The first tokens of a text's end may differ from those of the whole text.
_EXTRA_TOKENS = 64


class OffsetTokenizer:
    """A tokenizer that reports offsets. It needs a Rust backend, since no other has them."""

    def __init__(self, tokenizer: TextTokenizer, max_input_tokens: int) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = tokenizer
        self._max_tokens = max(_MAX_TOKENS, max_input_tokens)
        # Use a copy, because a call to the user's tokenizer can leave truncation switched on.
        original = tokenizer.reference.backend_tokenizer
        self._backend = Tokenizer.from_str(original.to_str())
        # JSON rounds a Unigram model's scores, which can break a tie differently.
        self._backend.model = original.model
        self._backend.no_truncation()
        self._backend.no_padding()

    def tokens(self, text: str, truncate: int | None) -> list[SimpleToken]:
        """The tokens that generation would use for this text, with offsets in characters."""
        is_long = len(text) > LONG_TEXT_CHARS
        own = self._tokens_of_long(text, truncate) if is_long else self._tokens_from(text, 0)
        leading, trailing = (
            [SimpleToken(id=token_id, text="", start=0, stop=0) for token_id in ids]
            for ids in (self._tokenizer.leading, self._tokenizer.trailing)
        )
        bos = self._tokenizer.reference.bos_token_id
        if leading and own and leading[0]["id"] == own[0]["id"] == bos:
            leading[0] = own.pop(0)
        if truncate is not None:
            room = truncate - len(leading) - len(trailing)
            if room < 1:
                raise InputError(f"truncate is {truncate}, which the special tokens alone fill")
            own = own[-room:]
        return leading + own + trailing

    def _tokens_of_long(self, text: str, truncate: int | None) -> list[SimpleToken]:
        """Count the ids first, which takes little memory. Of too many, give only the last."""
        ids = self._tokenizer.encode_compact(text, add_special_tokens=False)
        if len(ids) <= self._max_tokens:
            return self._tokens_from(text, 0)
        if truncate is not None and truncate <= self._max_tokens:
            end = self._tokenizer.decode(
                ids[-truncate - _EXTRA_TOKENS :], skip_special_tokens=False
            )
            last = self._tokens_from(text, max(0, len(text) - len(end)))[-truncate:]
            if [token["id"] for token in last] == list(ids[-truncate:]):
                return last
        raise InputError(
            f"inputs has {len(ids):,} tokens, but /tokenize takes at most {self._max_tokens:,}; "
            "send the text in parts"
        )

    def _tokens_from(self, text: str, first: int) -> list[SimpleToken]:
        rest = text[first:]
        # Unlike `encode`, the batch call lets other threads run.
        (encoding,) = self._backend.encode_batch([rest], add_special_tokens=False)
        return [
            SimpleToken(id=token_id, text=rest[start:stop], start=first + start, stop=first + stop)
            for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
        ]


def chat_tokens(tokenizer: TextTokenizer, ids: Sequence[int]) -> dict[str, object]:
    """The response to `/chat_tokenize`.

    The text is decoded from the ids. Tokenizing a rendering again would turn a control token that
    a user only spelt into a real one.
    """
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=False)
    tokens, start = [], 0
    for token_id in ids:
        text = detokenizer.add(token_id)
        tokens.append(SimpleToken(id=token_id, text=text, start=start, stop=start + len(text)))
        start += len(text)
    return {"tokenize_response": tokens, "templated_text": "".join(t["text"] for t in tokens)}
