"""Collects the deltas of one generated sequence as TGI's tokens and details."""

import math
from collections.abc import Sequence

from promptwire.engine_bridge import Delta
from promptwire.preprocess._tokenize import Detokenizer, TextTokenizer
from promptwire.tgi._shapes import FinishReason, PrefillToken, SequenceDetails, Token


class GeneratedSequence:
    """One reply as it is generated. The texts of its non-special tokens add up to `text`."""

    def __init__(self, tokenizer: TextTokenizer, prompt: Sequence[int], seed: int | None) -> None:
        self.seed = seed
        self.finish_reason: FinishReason | None = None
        self.tokens: list[Token] = []
        self.top_tokens: list[list[Token]] = []
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._prompt_logprobs: Sequence[float | None] | None = None
        self._pieces: list[str] = []
        self._decoded_chars = 0
        # A delta's text is held back while it may become a stop string, but a token's is not.
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=True)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, delta: Delta) -> Token | None:
        """Add a delta and return its token. A delta that only ends the reply has none."""
        self._pieces.append(delta.text)
        if delta.prompt_logprobs is not None:
            self._prompt_logprobs = delta.prompt_logprobs
        if delta.finish_reason == "length":
            self.finish_reason = "length"
        elif delta.finish_reason == "stop":
            is_text = isinstance(delta.stop_reason, str)
            self.finish_reason = "stop_sequence" if is_text else "eos_token"
        if not delta.token_ids:
            return None
        (token_id,) = delta.token_ids
        text = self._detokenizer.add(token_id)
        if self.finish_reason:
            # The reply may end inside its last token, or inside a character.
            text = self.text[self._decoded_chars :]
        self._decoded_chars += len(text)
        token = self._token(token_id, text, delta.logprobs[0] if delta.logprobs else None)
        self.tokens.append(token)
        if delta.top_logprobs:
            self.top_tokens.append(self._top_tokens(delta.top_logprobs[0]))
        return token

    def mean_logprob(self) -> float:
        logprobs = [-math.inf if t["logprob"] is None else t["logprob"] for t in self.tokens]
        return sum(logprobs) / max(1, len(logprobs))

    def details(self) -> SequenceDetails:
        assert self.finish_reason is not None
        details = SequenceDetails(
            finish_reason=self.finish_reason,
            generated_tokens=len(self.tokens),
            seed=self.seed,
            prefill=self._prefill(),
            tokens=self.tokens,
        )
        if self.top_tokens:
            details["top_tokens"] = self.top_tokens
        return details

    def _prefill(self) -> list[PrefillToken]:
        if self._prompt_logprobs is None:
            return []
        detokenizer = Detokenizer(self._tokenizer, (), skip_special_tokens=False)
        return [
            PrefillToken(id=token_id, text=detokenizer.add(token_id), logprob=_finite(logprob))
            for token_id, logprob in zip(self._prompt, self._prompt_logprobs, strict=True)
        ]

    def _top_tokens(self, logprobs: dict[int, float]) -> list[Token]:
        # Decode each token after a letter, because a tokenizer may drop a text's leading space.
        letter = self._tokenizer.encode("a", add_special_tokens=False)
        start = len(self._tokenizer.decode(letter))
        return [
            self._token(token_id, self._tokenizer.decode([*letter, token_id])[start:], logprob)
            for token_id, logprob in sorted(logprobs.items(), key=lambda item: -item[1])
        ]

    def _token(self, token_id: int, text: str, logprob: float | None) -> Token:
        special = token_id in self._tokenizer.special_ids
        if special:
            text = self._tokenizer.decode([token_id], skip_special_tokens=False)
        return Token(id=token_id, text=text, logprob=_finite(logprob), special=special)


def _finite(logprob: float | None) -> float | None:
    """None in place of -inf, which JSON cannot represent."""
    return logprob if logprob is not None and math.isfinite(logprob) else None
