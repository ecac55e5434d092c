"""Inputs for a cross encoder: the query joined with each document."""

from collections.abc import Sequence
from typing import NamedTuple

from promptwire.inputs import TokenInputs
from promptwire.inputs._values import check_list, check_text
from promptwire.preprocess._prepare.parts import ModelParts
from promptwire.preprocess._prepare.text_or_ids import check_tokenized, empty_error
from promptwire.preprocess._prepare.truncation import Budget
from promptwire.preprocess._tokenize import LONG_TEXT_CHARS, TextTokenizer, split_around


class _Layout(NamedTuple):
    """How a tokenizer joins two texts, learned from one sample pair."""

    special: tuple[list[int], list[int], list[int]]
    """The special ids before, between and after the two texts."""
    types: list[list[int]] | None
    """The token types of all five segments, in order, if the model takes token types."""

    @classmethod
    def of(cls, tokenizer: TextTokenizer) -> "_Layout":
        first, second = tokenizer.encode_batch(["a", "b"], add_special_tokens=False)
        ids, types = tokenizer.encode_pair("a", "b")
        before, rest = split_around(ids, first)
        between, after = split_around(rest, second)
        if types is None:
            return cls((before, between, after), None)
        remaining = iter(types)
        segments = (before, first, between, second, after)
        return cls((before, between, after), [[next(remaining) for _ in ids] for ids in segments])

    def pair(self, first: Sequence[int], second: Sequence[int]) -> TokenInputs:
        before, between, after = self.special
        ids = [*before, *first, *between, *second, *after]
        inputs: TokenInputs = {"type": "token", "prompt_token_ids": ids}
        if self.types is not None:
            before, one, between, two, after = self.types
            inputs["token_type_ids"] = (
                before + one[:1] * len(first) + between + two[:1] * len(second) + after
            )
        return inputs


def prepare_pairs(
    parts: ModelParts, query: object, documents: object, budget: Budget
) -> list[TokenInputs]:
    """One pair for each document. With truncation, the longer text of a pair loses tokens first."""
    texts = [check_text(query, "query", parts.limits)]
    for index, document in enumerate(check_list(documents, "documents", "strings")):
        texts.append(check_text(document, f"documents[{index}]", parts.limits))
    tokenizer = parts.tokenizer
    layout = _Layout.of(tokenizer)
    short = [text for text in texts if len(text) <= LONG_TEXT_CHARS]
    batch = iter(tokenizer.encode_batch(short, add_special_tokens=False))
    encoded = (
        next(batch)
        if len(text) <= LONG_TEXT_CHARS
        else tokenizer.encode_compact(text, add_special_tokens=False)
        for text in texts
    )
    query_ids = next(encoded)
    check_tokenized(parts, query_ids, "query")
    pairs = []
    for index, ids in enumerate(encoded):
        check_tokenized(parts, ids, f"documents[{index}]")
        pairs.append(_fit(layout, query_ids, ids, budget, f"the query with documents[{index}]"))
    return pairs


def _fit(
    layout: _Layout, query: Sequence[int], document: Sequence[int], budget: Budget, path: str
) -> TokenInputs:
    special = sum(map(len, layout.special))
    length = special + len(query) + len(document)
    if not length:
        raise empty_error(path)
    if length <= budget.room:
        return layout.pair(query, document)
    if budget.side is None:
        raise budget.exceeded(length, path)
    room = budget.room - special
    if room < 2:
        advice = f"that leaves no room for two texts beside its {special} special tokens"
        raise budget.exceeded(length, path, advice)

    shorter = min(len(query), len(document), room // 2)
    counts = (shorter, room - shorter) if len(query) <= len(document) else (room - shorter, shorter)
    first, second = (
        ids[:count] if budget.side == "right" else ids[len(ids) - count :]
        for ids, count in zip((query, document), counts, strict=True)
    )
    inputs = layout.pair(first, second)
    inputs["truncated_tokens"] = length - budget.room
    return inputs
