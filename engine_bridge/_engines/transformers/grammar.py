"""Structured output: llguidance says which tokens may come next."""

import json
import math
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from promptwire.inputs import EngineError, InputError, StructuredOutputs, UnsupportedError
from promptwire.inputs._system import needs_extra

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammar:
    """One reply's way through a grammar."""

    def __init__(self, matcher: "LLMatcher", end_id: int, stop_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._end_id = end_id
        self._stop_ids = list(stop_ids)

    @property
    def complete(self) -> bool:
        """Nothing more can be added."""
        return self._matcher.is_stopped()

    def masked(self, logits: Tensor) -> Tensor:
        """A copy of one row, in which the tokens that cannot come next are impossible."""
        mask = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._raise_error()
        allowed = torch.zeros(len(logits), dtype=torch.bool)
        allowed[: len(mask)] = mask[: len(logits)] != 0
        # It is the request's stop ids that end a reply, and they need not hold the tokenizer's.
        allowed[self._end_id] = False
        if self._matcher.is_accepting():
            allowed[self._stop_ids] = True
            if not allowed.any():
                allowed[self._end_id] = True
        return logits.masked_fill(~allowed.to(logits.device), -math.inf)

    def ends_with(self, token: int) -> bool:
        """Take a sampled id, and tell whether the reply is whole with no stop id to close it."""
        self._matcher.consume_token(token)
        self._raise_error()
        return self.complete and not self._stop_ids

    def _raise_error(self) -> None:
        if self._matcher.is_error():
            raise EngineError(f"structured_outputs failed: {_brief(self._matcher.get_error())}")


class GrammarCompiler:
    """Thread-safe. The first use indexes the vocabulary, which takes about a second."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._index: LLTokenizer | None = None
        self._added_tokens: list[str] = []
        self._lock = threading.Lock()

    def compile(self, form: StructuredOutputs, stop_ids: Sequence[int]) -> Grammar:
        with needs_extra("structured", "Structured output"):
            from llguidance import LLMatcher
        index = self._indexed()
        kind = next(name for name, value in vars(form).items() if value is not None)
        try:
            matcher = LLMatcher(index, self._lark(form), log_level=0)
            matcher.compute_bitmask()  # A grammar that nothing matches fails only here.
            problem = matcher.get_error().replace("NoExtensionBias", "no text can match it")
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InputError(f"structured_outputs.{kind} cannot be used: {_brief(problem)}")
        return Grammar(matcher, index.eos_token, stop_ids)

    def _lark(self, form: StructuredOutputs) -> str:
        from llguidance import regex_to_lark

        if form.json is not None:
            schema = json.loads(form.json)
            # Without a bound, a small model can write blanks until its tokens run out.
            schema.setdefault("x-guidance", {"whitespace_pattern": r"[ \t\r\n]{1,24}"})
            rule = f"%json {json.dumps(schema)}"
        elif form.regex is not None:
            rule = f"/{regex_to_lark(form.regex, 'dw')}/"  # \d and \w are ASCII, as on vLLM
        else:
            texts = (json.dumps(choice, ensure_ascii=False) for choice in form.choice or ())
            rule = "TEXT\nTEXT: " + " | ".join(texts).replace("\x7f", r"\u007f")
        # Where the text is forced, llguidance allows only the tokenizer's own ids for it.
        # If the text spells a control token, that id is one that the grammar then refuses.
        plain = rule.replace("\\", "")
        spelt = any(token in plain for token in self._added_tokens)
        return f"%llguidance {json.dumps({'no_forcing': spelt})}\nstart: {rule}"

    def _indexed(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._index is None:
                self._added_tokens = [t for t in self._tokenizer.get_added_vocab() if t.strip()]
                size = max(self._vocab_size, len(self._tokenizer))
                end_id = self._end_ids[0] if self._end_ids else None
                try:
                    self._index = from_tokenizer(self._tokenizer, size, end_id)
                except ValueError as error:
                    raise UnsupportedError(
                        f"structured output does not work with this model's tokenizer: {error}"
                    ) from error
            return self._index


def _brief(message: str) -> str:
    """Without llguidance's parser state and its places in the grammar that we wrote."""
    cause = re.split(r"<state>|\n *\d+ \|", re.sub(r"^at \d+\(\d+\): ", "", message))[0]
    return " ".join(cause.split())[:400]
