"""A prompt's images, audio and video, as arguments of the model."""

from collections.abc import Mapping
from typing import Any

from promptwire.inputs import (
    PlaceholderRange,
    ProcessorInputs,
    decoder_side,
    prompt_side,
)
from promptwire.preprocess._prepare import Pipeline


class PromptMedia:
    """The media tensors of one prompt and their positions. It is falsy if there are none."""

    def __init__(self, inputs: ProcessorInputs, pipeline: Pipeline) -> None:
        source, self._inputs = prompt_side(inputs), decoder_side(inputs)
        self._pipeline = pipeline
        self.tensors: Mapping[str, Any] = {}
        if source["type"] == "multimodal":
            self.tensors = source["mm_kwargs"]
        self._spans: list[PlaceholderRange] = []
        if self._inputs["type"] == "multimodal":
            self._spans = [s for spans in self._inputs["mm_placeholders"].values() for s in spans]
        self.end = max(map(sum, self._spans), default=0)
        """The position after the last media placeholder in the decoder's prompt."""

    def __bool__(self) -> bool:
        return bool(self.tensors)

    @property
    def is_self_contained(self) -> bool:
        """Whether decoding needs only the media's KV states, and not their tensors."""
        types = self.tensors.get("token_type_ids")
        # Gemma 3's types mark its images. PaliGemma's mark a prompt that attends both ways.
        marks_items = types is None or (types.any() and not types[0, self.end :].any())
        return bool(marks_items) and "cross_attention_mask" not in self.tensors

    def usable_prefix(self, length: int, *, has_custom_positions: bool) -> int:
        """How much of a cached prefix of this length can be used. It cannot end inside an item."""
        if length >= self.end:
            return length
        # Token types that are not used for positions are used for a mask of the whole prompt.
        if not has_custom_positions and any(key.endswith("token_type_ids") for key in self.tensors):
            return 0
        return next((start for start, size in self._spans if start < length < start + size), length)

    def arguments_from(self, start: int) -> Mapping[str, Any]:
        """The model's media arguments for the part of the prompt from `start` on."""
        inputs = self._inputs
        if start == 0 or inputs["type"] != "multimodal":
            return self.tensors
        rest = self._pipeline.media.slice(inputs, start, len(inputs["prompt_token_ids"]), True)
        return rest["mm_kwargs"] if rest["type"] == "multimodal" else {}
