"""Batches of prompts. Their plain texts are tokenized in one call."""

from collections.abc import Iterable, Mapping

from promptwire.inputs import InputError, ProcessorInputs
from promptwire.inputs._checks import CheckedRequest, checked_request
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare.pipeline import Pipeline
from promptwire.preprocess._prepare.tables import row_prompt, table_rows
from promptwire.preprocess._prepare.truncation import Budget, Side, budget_for
from promptwire.preprocess._tokenize import LONG_TEXT_CHARS

# Untruncated ids are held in memory for only this many prompts at a time.
_PROMPTS_AT_ONCE = 2048
_TEXT_KEYS = frozenset({"prompt", "cache_salt"})


def prompt_list(prompts: object) -> list[object]:
    """List a batch's prompts. A string or dict is refused, although Python can iterate over it."""
    if (rows := table_rows(prompts)) is not None:
        try:
            return [row_prompt(row, f"prompts[{i}]") for i, row in enumerate(rows)]
        except RecursionError:
            raise InputError("a cell of the table is nested too deeply") from None
    if hasattr(prompts, "to_pylist"):
        # Iterating over one of Arrow's columns gives its own scalars, not Python's.
        return list(prompts.to_pylist())
    is_single = isinstance(prompts, str | bytes | bytearray | Mapping)
    # An array or tensor with no dimensions has `__iter__`, but cannot be iterated over.
    if isinstance(prompts, Iterable) and not is_single and getattr(prompts, "ndim", None) != 0:
        return list(prompts)
    raise InputError(
        f"prompts must be a list of prompts, not {describe(prompts)}; put a single prompt in a list"
    )


def prepare_batch(
    pipeline: Pipeline, prompts: object, max_length: int | None, truncate: Side | None
) -> list[ProcessorInputs]:
    """Check each prompt, and return the same inputs for it as `Pipeline.prepare`."""
    budget = budget_for(pipeline.model.max_model_len, max_length, truncate)
    given = prompt_list(prompts)
    results = []
    with pipeline.rollback_on_error():
        for start in range(0, len(given), _PROMPTS_AT_ONCE):
            some = given[start : start + _PROMPTS_AT_ONCE]
            results += _prepare_slice(pipeline, some, start, budget)
    return results


def _prepare_slice(
    pipeline: Pipeline, prompts: list[object], start: int, budget: Budget
) -> list[ProcessorInputs]:
    """Plain texts take a fast path here. Every other prompt goes through the dispatch."""

    def prepare_one(checked: CheckedRequest, index: int) -> ProcessorInputs:
        return pipeline.dispatch(checked, budget, f"prompts[{index}]", with_tensors=True).inputs

    model, longest = pipeline.model, min(pipeline.limits.max_text_chars, LONG_TEXT_CHARS)
    if model.is_encoder_decoder and (
        pipeline.encodes_audio or len(model.decoder_start_ids) > model.max_decoder_len
    ):
        longest = -1  # No text takes the fast path.
    results: dict[int, ProcessorInputs] = {}
    texts: dict[int, str] = {}
    salts: dict[int, str] = {}
    for index, prompt in enumerate(prompts, start):
        text = prompt.get("prompt") if type(prompt) is dict and len(prompt) == 1 else prompt
        # Short ASCII text passes every check that needs no model.
        if type(text) is str and text.isascii() and len(text) <= longest:
            texts[index] = text
            continue
        checked = checked_request(prompt, f"prompts[{index}]", pipeline.limits)
        is_plain = checked.keys() <= _TEXT_KEYS
        if is_plain and "prompt" in checked and len(checked["prompt"]) <= longest:
            texts[index] = checked["prompt"]
            if "cache_salt" in checked:
                salts[index] = checked["cache_salt"]
        else:
            results[index] = prepare_one(checked, index)

    may_lack_ids = pipeline.tokenizer.size > model.vocab_size
    for index, ids in zip(texts, pipeline.tokenizer.encode_batch(texts.values()), strict=True):
        if not ids or (may_lack_ids and max(ids) >= model.vocab_size):
            # The dispatch raises the error.
            results[index] = prepare_one({"prompt": texts[index]}, index)
        elif salt := salts.get(index):
            results[index] = prepare_one({"prompt_token_ids": ids, "cache_salt": salt}, index)
        elif len(ids) > budget.room or pipeline.may_take_media:
            results[index] = prepare_one({"prompt_token_ids": ids}, index)
        elif model.is_encoder_decoder:
            results[index] = {
                "encoder": {"type": "token", "prompt_token_ids": ids},
                "decoder": {"type": "token", "prompt_token_ids": [*model.decoder_start_ids]},
            }
        else:
            results[index] = {"type": "token", "prompt_token_ids": ids}
    return [results[index] for index in range(start, start + len(prompts))]
