"""Structured output. llguidance decides which tokens may come next."""

import json
import math
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from promptwire.inputs import EngineError, InputError, StructuredOutputs, UnsupportedError
from promptwire.inputs._system import needs_extra
from promptwire.preprocess import ModelInfo

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammar:
    """The state of one reply in its grammar."""

    def __init__(self, matcher: "LLMatcher", end_id: int, stop_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._end_id = end_id
        self._stop_ids = list(stop_ids)

    @property
    def complete(self) -> bool:
        """Whether the grammar allows no more text."""
        return self._matcher.is_stopped()

    def masked(self, logits: Tensor) -> Tensor:
        """A copy of one row of logits, with the tokens that cannot come next set to -inf."""
        mask = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._raise_error()
        allowed = torch.zeros(len(logits), dtype=torch.bool)
        allowed[: len(mask)] = mask[: len(logits)] != 0
        # The request's stop ids end a reply, and may not include the tokenizer's end token.
        allowed[self._end_id] = False
        if self._matcher.is_accepting():
            allowed[self._stop_ids] = True
            if not allowed.any():
                allowed[self._end_id] = True
        return logits.masked_fill(~allowed.to(logits.device), -math.inf)

    def consume(self, token: int) -> bool:
        """Advance by a sampled id. True if the reply is complete and has no stop id to end it."""
        self._matcher.consume_token(token)
        self._raise_error()
        return self.complete and not self._stop_ids

    def _raise_error(self) -> None:
        if self._matcher.is_error():
            raise EngineError(f"structured_outputs failed: {_brief(self._matcher.get_error())}")


class GrammarCompiler:
    """A thread-safe compiler of `StructuredOutputs` for one model.

    The first use indexes the vocabulary, which takes about a second.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: ModelInfo) -> None:
        self._tokenizer = cast(TokenizersBackend, tokenizer)  # llguidance refuses other kinds.
        self._model = model
        self._index: LLTokenizer | None = None
        self._added_tokens: list[str] = []
        self._lock = threading.Lock()

    def compile(self, spec: StructuredOutputs, stop_ids: Sequence[int]) -> Grammar:
        with needs_extra("structured", "Structured output"):
            from llguidance import LLMatcher
        index = self._indexed()
        kind = next(name for name, value in vars(spec).items() if value is not None)
        try:
            matcher = LLMatcher(index, self._lark(spec), log_level=0)
            matcher.compute_bitmask()  # A grammar that nothing matches fails only here.
            problem = matcher.get_error().replace("NoExtensionBias", "no text can match it")
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InputError(f"structured_outputs.{kind} cannot be used: {_brief(problem)}")
        return Grammar(matcher, index.eos_token, stop_ids)

    def _lark(self, spec: StructuredOutputs) -> str:
        """The constraint as a grammar in llguidance's Lark syntax."""
        from llguidance import regex_to_lark

        if spec.json is not None:
            schema = json.loads(spec.json)
            # Without a limit, a small model can write whitespace until its tokens run out.
            schema.setdefault("x-guidance", {"whitespace_pattern": r"[ \t\r\n]{1,24}"})
            rule = f"%json {json.dumps(schema)}"
        elif spec.regex is not None:
            rule = f"/{regex_to_lark(spec.regex, 'dw')}/"  # \d and \w are ASCII, as on vLLM
        else:
            texts = (json.dumps(choice, ensure_ascii=False) for choice in spec.choice or ())
            rule = "TEXT\nTEXT: " + " | ".join(texts).replace("\x7f", r"\u007f")
        # Where the text is forced, llguidance allows only the tokenizer's own ids for it.
        # If that text spells a special token, the grammar then refuses the token's id.
        plain = rule.replace("\\", "")
        spelt = any(token in plain for token in self._added_tokens)
        return f"%llguidance {json.dumps({'no_forcing': spelt})}\nstart: {rule}"

    def _indexed(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._index is None:
                self._added_tokens = [t for t in self._tokenizer.get_added_vocab() if t.strip()]
                size = max(self._model.vocab_size, len(self._tokenizer))
                end_id = next(iter(self._model.eos_token_ids), None)
                try:
                    self._index = from_tokenizer(self._tokenizer, size, end_id)
                except ValueError as error:
                    raise UnsupportedError(
                        f"structured output does not work with this model's tokenizer: {error}"
                    ) from error
            return self._index


def _brief(message: str) -> str:
    """Shorten an error of llguidance: drop the parser state and the positions in our grammar."""
    cause = re.split(r"<state>|\n *\d+ \|", re.sub(r"^at \d+\(\d+\): ", "", message))[0]
    return " ".join(cause.split())[:400]
