"""Tokenizes a text with character offsets, for `/tokenize`."""

from promptwire.inputs import InputError
from promptwire.preprocess._tokenize import TextTokenizer
from promptwire.tgi._shapes import SimpleToken


class OffsetTokenizer:
    """A tokenizer that reports offsets. It needs a Rust backend, since no other has them."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = tokenizer
        # Use a copy, because a call to the user's tokenizer can leave truncation switched on.
        original = tokenizer.reference.backend_tokenizer
        self._backend = Tokenizer.from_str(original.to_str())
        # JSON rounds a Unigram model's scores, which can break a tie differently.
        self._backend.model = original.model
        self._backend.no_truncation()
        self._backend.no_padding()

    def tokens(self, text: str, truncate: int | None) -> list[SimpleToken]:
        """The tokens that generation would use for this text, with offsets in characters."""
        # Unlike `encode`, the batch call lets other threads run.
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        own = [
            SimpleToken(id=token_id, text=text[start:stop], start=start, stop=stop)
            for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
        ]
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
