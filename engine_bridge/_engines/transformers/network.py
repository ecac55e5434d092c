"""A transformers model, with what the engine must know about its architecture."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from promptwire.inputs import EMBEDDING_ID

Model: TypeAlias = Any
"""A `PreTrainedModel`. Each architecture has its own attributes and `forward`, so no type fits."""

_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_CACHE_NAMES = ("cache", "past_key_values")  # transformers is renaming the second to the first
# These prepare their own inputs for `generate`, but in ways that a batch has no need of.
_PLAIN_DESPITE_OWN_INPUTS = {"bloom", "gemma3", "gemma4", "phi3", "phimoe", "whisper"}


class Network:
    """The base model, or the base model under one LoRA adapter."""

    def __init__(self, model: Model, identity: str = "") -> None:
        self.model = model
        self.identity = identity
        """Differs between networks whose KV states differ."""
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.arguments = frozenset(inspect.signature(model.forward).parameters)
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.arguments), "")
        self.side = "decoder_" if model.config.is_encoder_decoder else ""
        """What the names of the decoder's arguments start with."""
        self.takes_positions = f"{self.side}position_ids" in self.arguments
        self.batches = self._has_plain_attention()
        """Its whole state is one key and one value a position, which can be cut and joined."""
        config = model.config.get_text_config(decoder=True)
        self.pads = (
            self.takes_positions or hasattr(config, "relative_attention_num_buckets")
        ) and not getattr(config, "attention_chunk_size", None)
        """Padding on the left changes nothing, so sequences of any lengths can share a batch."""

    def _has_plain_attention(self) -> bool:
        model = self.model
        if not (model.can_generate() and self.cache_name):
            return False
        own_inputs = self._overrides("prepare_inputs_for_generation")
        if own_inputs and model.config.model_type not in _PLAIN_DESPITE_OWN_INPUTS:
            return False
        config = model.config.get_text_config(decoder=True)
        # LongRoPE picks its frequencies by the longest sequence of each call.
        if "longrope" in str(getattr(config, "rope_parameters", "")):
            return False
        if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
            return False
        return {type(layer).__name__ for layer in self.new_cache().layers} <= _ATTENTION_LAYERS

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.model), method) is not getattr(GenerationMixin, method)

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.model.config.get_text_config(decoder=True))

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def placed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A processor's tensors on the model's device, the floats in its dtype."""
        return {name: self._placed(value) for name, value in arguments.items()}

    def _placed(self, value: object) -> object:
        if isinstance(value, list):
            return [self._placed(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        # A copy, since some models write to their arguments.
        dtype = self.dtype if value.is_floating_point() else value.dtype
        return value.to(self.device, dtype, copy=True)

    def embed(self, ids: Tensor) -> Tensor:
        rows: Tensor = self.model.get_input_embeddings()(ids)
        return rows

    def mixed(self, ids: Tensor, rows: Tensor) -> Tensor:
        """`(1, length, hidden size)`: the given row where the id is -1, elsewhere the id's own."""
        embedded = self.embed(ids.clamp(min=0))
        given = (ids[0] == EMBEDDING_ID).nonzero()[:, 0].tolist()
        embedded[0, given] = rows[given].to(embedded)
        return embedded

    def own_positions(self, ids: list[int], media: Mapping[str, Any]) -> Tensor | None:
        """`(..., 1, length)`, for a model that does not count 0, 1, 2 (Qwen2-VL has three axes)."""
        if self.side or not self._overrides("_prepare_position_ids_for_generation"):
            return None
        tensor = self.tensor([ids]).clamp(min=0)
        layout = {name: value for name, value in media.items() if not name.startswith("pixel_")}
        arguments = self.placed(layout) | {"attention_mask": torch.ones_like(tensor)}
        positions: Tensor = self.model._prepare_position_ids_for_generation(tensor, arguments)
        return positions
