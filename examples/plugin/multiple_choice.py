"""The `multiple-choice` format: `{"question": str, "choices": [str, ...]}`."""

import dataclasses
from collections.abc import Mapping
from string import ascii_uppercase as LETTERS
from typing import Any

from promptwire import Prompt, Result, SamplingParams


class MultipleChoice:
    def pre_process(self, data: Mapping[str, Any]) -> Prompt:
        choices = data["choices"]
        if isinstance(choices, str) or not 2 <= len(choices) <= len(LETTERS):
            raise ValueError(f"choices must be a list of 2 to {len(LETTERS)} answers")
        lines = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)]
        return "\n".join([f"Question: {data['question']}", *lines, "Answer:"])

    def sampling_params(self, data: Mapping[str, Any], params: SamplingParams) -> SamplingParams:
        return dataclasses.replace(params, max_tokens=1)

    def post_process(self, result: Result) -> int | None:
        """The index of the answer, or `None` if the model named no letter."""
        letter = result.text.strip()
        return LETTERS.index(letter) if len(letter) == 1 and letter in LETTERS else None
