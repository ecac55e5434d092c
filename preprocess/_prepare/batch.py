"""Many prompts at once, with their texts tokenized in one call."""

from collections.abc import Iterable, Mapping
from typing import Any

from promptwire.inputs import InputError, ProcessorInputs
from promptwire.inputs._checks import checked_request
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare.encoder_decoder import encodes_audio
from promptwire.preprocess._prepare.pipeline import Pipeline
from promptwire.preprocess._prepare.truncation import Side, budget_for
from promptwire.preprocess._tokenize import LONG_TEXT_CHARS

# Ids that truncation drops are held for only this many prompts at a time.
_PROMPTS_AT_ONCE = 2048
_TEXT_KEYS = frozenset({"prompt", "cache_salt"})


def prompt_list(prompts: object) -> list[Any]:
    """The prompts of a batch. One prompt is refused, as its letters or keys would pass for many."""
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | bytearray | Mapping):
        try:
            items = iter(prompts)
        except TypeError:  # An array or tensor with no dimensions.
            pass
        else:
            return list(items)
    raise InputError(
        f"prompts must be a list of prompts, not {describe(prompts)}; put a single prompt in a list"
    )


def prepare_batch(
    pipeline: Pipeline, prompts: object, max_length: int | None, truncate: Side | None
) -> list[ProcessorInputs]:
    """For each prompt, what `Pipeline.prepare` gives once it is checked."""
    batch = _Batch(pipeline, max_length, truncate)
    given = prompt_list(prompts)
    results = []
    with pipeline.rollback_on_error():
        for start in range(0, len(given), _PROMPTS_AT_ONCE):
            results += batch.prepare(given[start : start + _PROMPTS_AT_ONCE], start)
    return results


class _Batch:
    """Text that needs nothing but tokenizing is finished here, and the rest by the pipeline."""

    def __init__(self, pipeline: Pipeline, max_length: int | None, truncate: Side | None) -> None:
        model = pipeline.model
        self._pipeline = pipeline
        self._max_length, self._truncate = max_length, truncate
        self._room = budget_for(model.max_model_len, max_length, truncate).room
        self._longest_text = min(pipeline.limits.max_text_chars, LONG_TEXT_CHARS)
        if model.is_encoder_decoder and (
            encodes_audio(pipeline) or len(model.decoder_start_ids) > model.max_decoder_len
        ):
            self._longest_text = -1

    def prepare(self, prompts: list[Any], start: int) -> list[ProcessorInputs]:
        pipeline, longest = self._pipeline, self._longest_text
        results: list[Any] = [None] * len(prompts)
        indices, texts, salts = [], [], {}
        for index, prompt in enumerate(prompts):
            text = prompt.get("prompt") if type(prompt) is dict and len(prompt) == 1 else prompt
            # Short ASCII text passes every check that needs no model.
            if not (type(text) is str and text.isascii() and len(text) <= longest):
                checked: Any = checked_request(prompt, f"prompts[{start + index}]", pipeline.limits)
                if not _TEXT_KEYS.issuperset(checked) or len(checked["prompt"]) > longest:
                    results[index] = self._prepare_one(checked, start + index)
                    continue
                text = checked["prompt"]
                if "cache_salt" in checked:
                    salts[index] = checked["cache_salt"]
            indices.append(index)
            texts.append(text)

        room, model = self._room, pipeline.model
        may_lack_ids = pipeline.tokenizer.size > model.vocab_size
        batch = pipeline.tokenizer.encode_batch(texts)
        for index, text, ids in zip(indices, texts, batch, strict=True):
            if not ids or (may_lack_ids and max(ids) >= model.vocab_size):
                # The pipeline words the error.
                results[index] = self._prepare_one({"prompt": text}, start + index)
            elif len(ids) > room or index in salts or pipeline.may_take_media:
                salt = {"cache_salt": salts[index]} if index in salts else {}
                results[index] = self._prepare_one({"prompt_token_ids": ids, **salt}, start + index)
            elif model.is_encoder_decoder:
                results[index] = {
                    "encoder": {"type": "token", "prompt_token_ids": ids},
                    "decoder": {"type": "token", "prompt_token_ids": [*model.decoder_start_ids]},
                }
            else:
                results[index] = {"type": "token", "prompt_token_ids": ids}
        return results

    def _prepare_one(self, checked: Any, index: int) -> ProcessorInputs:
        return self._pipeline.prepare(
            checked, path=f"prompts[{index}]", max_length=self._max_length, truncate=self._truncate
        ).inputs
