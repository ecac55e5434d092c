"""Many prompts at once, with their texts tokenized in one call."""

from collections.abc import Iterable, Mapping
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._input_checks import checked_request
from promptwire.inputs._processed import ProcessorInputs
from promptwire.inputs._values import describe
from promptwire.preprocess._pipeline import Pipeline
from promptwire.preprocess._truncation import Side, budget_for


def prompt_list(prompts: object) -> list[Any]:
    """The prompts of a batch. One prompt is refused, as its letters or keys would pass for many."""
    if isinstance(prompts, str | bytes | bytearray | Mapping) or not isinstance(prompts, Iterable):
        raise InputError(
            f"prompts must be a list of prompts, not {describe(prompts)}; "
            "put a single prompt in a list"
        )
    return list(prompts)


def prepare_batch(
    pipeline: Pipeline, prompts: object, max_length: int | None, truncate: Side | None
) -> list[ProcessorInputs]:
    budget_for(pipeline.model.max_model_len, max_length, truncate)
    return [
        pipeline.prepare(
            checked_request(prompt, f"prompts[{index}]", pipeline.limits),
            place=f"prompts[{index}]",
            max_length=max_length,
            truncate=truncate,
        ).inputs
        for index, prompt in enumerate(prompt_list(prompts))
    ]
