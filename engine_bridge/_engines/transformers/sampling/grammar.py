"""Structured output. llguidance decides which tokens may come next."""

import asyncio
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from promptwire.engine_bridge._engines.shared.grammar import (
    check_grammar,
    grammar_error,
    lark_grammar,
)
from promptwire.inputs import StructuredOutputs, UnsupportedError
from promptwire.preprocess import ModelInfo

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammar:
    """The state of one reply in its grammar.

    llguidance limits the work of each step. A grammar that exceeds this raises `InputError`.
    """

    def __init__(
        self, spec: StructuredOutputs, matcher: "LLMatcher", end_id: int, stop_ids: Sequence[int]
    ) -> None:
        self._spec = spec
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
            raise grammar_error(self._spec, self._matcher.get_error())


class GrammarCompiler:
    """Compiles `StructuredOutputs` for one model, on threads that nothing else needs.

    The first use indexes the vocabulary, which takes about a second.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: ModelInfo) -> None:
        self._tokenizer = cast(TokenizersBackend, tokenizer)  # llguidance refuses other kinds.
        self._model = model
        self._index: LLTokenizer | None = None
        self._added_tokens: list[str] = []
        self._lock = threading.Lock()
        self._quick_thread = ThreadPoolExecutor(1, "promptwire-grammar")
        self._slow_thread = ThreadPoolExecutor(1, "promptwire-grammar")

    async def compile(self, spec: StructuredOutputs, stop_ids: Sequence[int]) -> Grammar:
        thread = self._slow_thread if await check_grammar(spec) else self._quick_thread
        return await asyncio.wrap_future(thread.submit(self._compile, spec, stop_ids))

    def _compile(self, spec: StructuredOutputs, stop_ids: Sequence[int]) -> Grammar:
        from llguidance import LLMatcher

        index = self._indexed()
        # Matchers are not cached: even a `deep_copy` shares its lexer, and the lexer's errors.
        matcher = LLMatcher(index, lark_grammar(spec, self._added_tokens), log_level=0)
        matcher.compute_bitmask()  # The first mask may be the costliest, and can fail too.
        if matcher.is_error():
            raise grammar_error(spec, matcher.get_error())
        return Grammar(spec, matcher, index.eos_token, stop_ids)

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
