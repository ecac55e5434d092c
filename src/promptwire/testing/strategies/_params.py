"""A strategy for sampling parameters."""

from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs import MAX_SEED, SamplingParams
from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._target import target_of
from promptwire.testing.strategies._text import texts


def sampling_params(
    *,
    preprocessor: InputPreprocessor | None = None,
    max_tokens: int = 16,
    max_n: int = 3,
    allowed_token_ids: bool = False,
) -> st.SearchStrategy[SamplingParams]:
    """Draw sampling parameters, including the edges of their ranges.

    Structured outputs, adapters and `extra_args` depend on the engine, so they are never set.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.
        max_tokens: The largest `max_tokens` to draw.
        max_n: The largest `n` to draw.
        allowed_token_ids: Also draw that field, which not every engine declares. It never comes
            with `min_tokens` or `bad_words`, which could ban all of its ids.

    Returns:
        A strategy for `SamplingParams`.

    Raises:
        InvalidArgument: An argument is invalid.
    """
    target = target_of(preprocessor, max_tokens=max_tokens, max_n=max_n)
    if not isinstance(allowed_token_ids, bool):
        raise InvalidArgument(f"allowed_token_ids={allowed_token_ids!r} must be True or False")
    ids = st.integers(0, target.vocab_size - 1)
    top = st.integers(0, min(5, target.vocab_size))
    optional: dict[str, st.SearchStrategy[object]] = {
        "n": st.integers(1, max_n),
        "min_tokens": st.integers(0, max_tokens),
        "temperature": st.floats(0, 2),
        "top_p": st.floats(0, 1, exclude_min=True),
        "top_k": st.integers(-1, target.vocab_size + 1),
        "min_p": st.floats(0, 1),
        "seed": st.integers(-(2**63), MAX_SEED),
        "repetition_penalty": st.floats(0.5, 2),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "stop": st.lists(texts((), 4), max_size=3),
        "stop_token_ids": st.lists(ids, max_size=3),
        "ignore_eos": st.booleans(),
        "include_stop_str_in_output": st.booleans(),
        "skip_special_tokens": st.booleans(),
        "logit_bias": st.dictionaries(ids, st.floats(-100, 100), max_size=3),
        "bad_words": st.lists(st.sampled_from(["the", " a", "New York"]), max_size=2),
        "logprobs": top,
        "prompt_logprobs": top,
    }
    if allowed_token_ids:
        optional["allowed_token_ids"] = st.lists(ids, min_size=1, max_size=5, unique=True)
    fields = st.fixed_dictionaries({"max_tokens": st.integers(0, max_tokens)}, optional=optional)
    return fields.map(_build)


def _build(fields: dict[str, Any]) -> SamplingParams:
    if "allowed_token_ids" in fields:
        # Either could ban every id that is allowed.
        fields = fields | {"min_tokens": 0, "bad_words": []}
    least = min(fields.get("min_tokens", 0), fields["max_tokens"])
    return SamplingParams(**fields | {"min_tokens": least})
