"""The limit on a prompt's length, and truncation to it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from promptwire.inputs import ContextLengthError, DecoderOnlyInputs, InputError, ids_of
from promptwire.inputs._values import check_int, describe
from promptwire.preprocess._prepare.embeddings import without_unused_rows
from promptwire.preprocess._prepare.parts import ModelParts

Side: TypeAlias = Literal["left", "right"]


class Budget(NamedTuple):
    """How many tokens a prompt may have, and what to do with a longer one."""

    limit: int
    side: Side | None
    """The side to cut. With `None`, a longer prompt is refused."""
    source: str = "this model's limit"
    """What errors call the limit."""
    used: int = 0
    """How much of the limit a session's context has already taken."""

    @property
    def room(self) -> int:
        return self.limit - self.used

    def exceeded(self, length: int, path: str, advice: str = "") -> ContextLengthError:
        total = self.used + length
        size = f"has {length} tokens"
        if self.used:
            size += f", which with the session's {self.used} makes {total}"
        advice = advice or 'shorten it, or pass truncate="left" or "right"'
        return ContextLengthError(
            f"{path or 'the prompt'} {size}, but {self.source} is {self.limit}; {advice}",
            total,
            self.limit,
        )

    def kept(self, length: int, path: str, leading: int = 0, trailing: int = 0) -> list[range]:
        """The positions to keep. They include the `leading` and `trailing` special tokens."""
        if self.side is None:
            raise self.exceeded(length, path)
        body = self.room - leading - trailing
        if body < 1:
            beside = f" beside its {leading + trailing} special ones" if leading + trailing else ""
            raise self.exceeded(length, path, f"that leaves no room for a token{beside}")
        if self.side == "left":
            spans = range(leading), range(length - trailing - body, length)
        else:
            spans = range(leading + body), range(length - trailing, length)
        return [span for span in spans if span]


def budget_for(limit: int, max_length: object, truncate: Side | None, used: int = 0) -> Budget:
    """Check the caller's options. The budget is `max_length` or `limit - used`, if that is less."""
    if truncate is not None and not (isinstance(truncate, str) and truncate in ("left", "right")):
        raise InputError(
            f'truncate is the side to cut, "left" or "right", not {describe(truncate)}'
        )
    if max_length is not None:
        length = check_int(max_length, "max_length", 1)
        if length < limit - used:
            return Budget(length, truncate, "max_length")
    return Budget(limit, truncate, used=used)


def fit_to_budget(
    parts: ModelParts,
    inputs: DecoderOnlyInputs,
    budget: Budget,
    path: str,
    with_tensors: bool = False,
) -> DecoderOnlyInputs:
    """Return the same inputs if they fit, or else a truncated copy, `with_tensors` if asked."""
    ids = ids_of(inputs)
    if len(ids) <= budget.room:
        return inputs
    spans = spans_to_keep(parts, ids, budget, path)
    cut = inputs.copy()
    if cut["type"] == "multimodal":
        cut = parts.media.truncate(cut, spans)
        cut = parts.media.with_tensors(cut) if with_tensors else cut
    elif "prompt_token_ids" in cut:
        cut["prompt_token_ids"] = take(ids, spans)
    if "token_type_ids" in cut:
        cut["token_type_ids"] = take(cut["token_type_ids"], spans)
    if cut["type"] == "embeds":
        cut["prompt_embeds"] = cut["prompt_embeds"][[i for span in spans for i in span]]
        cut = without_unused_rows(cut)
    cut["truncated_tokens"] = inputs.get("truncated_tokens", 0) + len(ids) - sum(map(len, spans))
    return cut


def spans_to_keep(parts: ModelParts, ids: Sequence[int], budget: Budget, path: str) -> list[range]:
    """The positions that survive truncation, the tokenizer's special tokens included."""
    leading, trailing = parts.tokenizer.leading, parts.tokenizer.trailing
    has_leading = list(ids[: len(leading)]) == leading
    has_trailing = list(ids[len(ids) - len(trailing) :]) == trailing
    return budget.kept(len(ids), path, len(leading) * has_leading, len(trailing) * has_trailing)


def take(values: Sequence[int], spans: list[range]) -> list[int]:
    taken: list[int] = []
    for span in spans:
        taken += values[span.start : span.stop]
    return taken
