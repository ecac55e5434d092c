"""A transformers model, with what the engine needs to know about its architecture."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig

from promptwire.engine_bridge._engines.transformers.model import internals
from promptwire.engine_bridge._engines.transformers.model.memory import kv_bytes_per_token
from promptwire.inputs import EMBEDDING_ID

_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
# These override how `generate` prepares inputs, but only in ways that a batch does not need.
_PLAIN_DESPITE_OWN_INPUTS = {"bloom", "gemma3", "gemma4", "phi3", "phimoe", "whisper"}


class Network:
    """A model that is ready to run: the base model, or the base model with one LoRA adapter."""

    def __init__(self, model: internals.Model, identity: str = "") -> None:
        self.model = model
        self.identity = identity
        """Identifies the adapter. Networks with different identities never share KV states."""
        self.devices = devices_of(model)
        self.device = self.devices[0]
        """Where the inputs go."""
        self.dtype: torch.dtype = model.dtype
        self._text_config = config = model.config.get_text_config(decoder=True)
        self.arguments = frozenset(inspect.signature(model.forward).parameters)
        self.cache_name = next((n for n in internals.CACHE_NAMES if n in self.arguments), "")
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        self.decoder_prefix = "decoder_" if self.is_encoder_decoder else ""
        """The prefix of the decoder's arguments, as in `decoder_input_ids`."""
        self.takes_positions = f"{self.decoder_prefix}position_ids" in self.arguments
        self.supports_batching = self._has_plain_attention()
        """Whether its whole state is a key and a value per position, which can be sliced."""
        self.supports_padding = (
            self.takes_positions or hasattr(config, "relative_attention_num_buckets")
        ) and not getattr(config, "attention_chunk_size", None)
        """Whether left padding has no effect, so that any lengths can share a batch."""
        self.fixed_rope_length = _fixed_rope_length(config)
        """Past this length, the longest row of each call sets the RoPE frequencies of all rows."""
        self._dynamic_ropes = [
            m for m in model.modules() if "dynamic" in str(vars(m).get("rope_type"))
        ]
        self.kv_bytes_per_token = kv_bytes_per_token(config, self.dtype)

    def _has_plain_attention(self) -> bool:
        model = self.model
        if not (model.can_generate() and self.cache_name):
            return False
        default = GenerationMixin.prepare_inputs_for_generation
        own_inputs = type(model).prepare_inputs_for_generation is not default
        if own_inputs and model.config.model_type not in _PLAIN_DESPITE_OWN_INPUTS:
            return False
        if not internals.uses_dynamic_cache(model):
            return False
        return {type(layer).__name__ for layer in self.new_cache().layers} <= _ATTENTION_LAYERS

    @contextmanager
    def original_rope(self) -> Iterator[None]:
        """Keep dynamic RoPE from carrying one call's frequencies over to another request."""
        for rope in self._dynamic_ropes:
            _reset_rope(rope)
        try:
            yield
        finally:
            for rope in self._dynamic_ropes:
                _reset_rope(rope)

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self._text_config)

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def to_device(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """Copy a processor's tensors to the model's device, and cast floats to its dtype."""
        return {name: self._to_device(value) for name, value in arguments.items()}

    def _to_device(self, value: object) -> object:
        if isinstance(value, list):
            return [self._to_device(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        # A copy, since some models write to their arguments.
        dtype = self.dtype if value.is_floating_point() else value.dtype
        return value.to(self.device, dtype, copy=True)

    def embed_for_caller(self, ids: list[int]) -> Tensor:
        """The input embeddings of `ids` on the CPU, as a tensor that the caller can train with."""
        # Autograd refuses a tensor that was made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            rows: Tensor = self.model.get_input_embeddings()(self.tensor([ids]))
            return rows[0].detach().cpu()

    def embed_mixed(self, ids: Tensor, rows: Tensor) -> Tensor:
        """Embed one prompt as `(1, length, hidden size)`, taking `rows` where the id is -1."""
        embedded: Tensor = self.model.get_input_embeddings()(ids.clamp(min=0))
        given = (ids[0] == EMBEDDING_ID).nonzero()[:, 0].tolist()
        embedded[0, given] = rows[given].to(embedded)
        return embedded

    def custom_positions(self, ids: list[int], media: Mapping[str, object]) -> Tensor | None:
        """The position ids as `(..., 1, length)`, or `None` if they are simply 0, 1, 2 and so on.

        Qwen2-VL, for example, has positions on three axes.
        """
        if self.is_encoder_decoder or not internals.has_custom_positions(self.model):
            return None
        tensor = self.tensor([ids]).clamp(min=0)
        layout = {name: value for name, value in media.items() if not name.startswith("pixel_")}
        arguments = self.to_device(layout) | {"attention_mask": torch.ones_like(tensor)}
        return internals.position_ids(self.model, tensor, arguments)


def devices_of(model: internals.Model) -> list[torch.device]:
    """The devices that compute. Under a `device_map`, the CPU may only store offloaded weights."""
    places = (getattr(model, "hf_device_map", None) or {"": model.device}).values()
    devices = dict.fromkeys(torch.device(place) for place in places if place != "disk")
    return [d for d in devices if d.type not in ("cpu", "meta")] or [torch.device("cpu")]


def _fixed_rope_length(config: PreTrainedConfig) -> float:
    parameters = getattr(config, "rope_parameters", None) or {}
    length = math.inf
    # There is one set of parameters, or one for each kind of layer.
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        kind = str(rope.get("rope_type", rope.get("type")))
        if "dynamic" in kind:
            length = min(length, getattr(config, "max_position_embeddings", 0))
        elif kind == "longrope":
            length = min(length, rope.get("original_max_position_embeddings", 0))
    return length


def _reset_rope(rope: torch.nn.Module) -> None:
    """Do what transformers does only for a call that is shorter than the original length."""
    for name, length in list(vars(rope).items()):
        if name.endswith("max_seq_len_cached") and length > rope.original_max_seq_len:
            prefix = name.removesuffix("max_seq_len_cached")
            grown = getattr(rope, f"{prefix}inv_freq")
            setattr(
                rope, f"{prefix}inv_freq", getattr(rope, f"{prefix}original_inv_freq").to(grown)
            )
            setattr(rope, name, rope.original_max_seq_len)
