"""The only file of this engine that uses private names of transformers, torch and accelerate.

A name that is gone raises an `AttributeError` where it is used. The exceptions are the names that
only some models have: `_is_stateful`, `_reorder_cache` and `_hf_hook`.
"""

import copy
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig

Model: TypeAlias = Any
"""A `PreTrainedModel`. Each architecture has its own attributes and `forward`, so no type fits."""

CACHE_NAMES = ("cache", "past_key_values")  # transformers is renaming the second to the first


def supports_config(auto_class: Any, config: PreTrainedConfig) -> bool:
    return type(config) in auto_class._model_mapping


def attention_implementation(model: Model) -> object:
    return model.config._attn_implementation


def uncompiled(model: Model) -> Model:
    """The model without the wrapper of `torch.compile`."""
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


def forward_hooks(module: torch.nn.Module) -> dict[int, object]:
    """The hooks that run before and after `forward`, by the ids of their handles."""
    return {**module._forward_pre_hooks, **module._forward_hooks}


def offload_hook(module: torch.nn.Module) -> object:
    """What accelerate runs around `forward` to move the module's weights, or `None`."""
    return getattr(module, "_hf_hook", None)


def write_count(weight: Tensor) -> int:
    """How often a tensor was changed in place. Torch does not count this in inference mode."""
    return 0 if weight.is_inference() else weight._version


def uses_dynamic_cache(model: Model) -> bool:
    """Whether the model keeps its state in a `DynamicCache`.

    Older versions of transformers, and remote code written for them, mark recurrent models with
    `_is_stateful`. In 5.27 the flag is gone and the cache's layer types tell them apart, so the
    caller must check those as well.
    """
    return model._supports_default_dynamic_cache() and not getattr(model, "_is_stateful", False)


def has_custom_positions(model: Model) -> bool:
    default = GenerationMixin._prepare_position_ids_for_generation
    return type(model)._prepare_position_ids_for_generation is not default


def position_ids(model: Model, ids: Tensor, arguments: dict[str, object]) -> Tensor:
    positions: Tensor = model._prepare_position_ids_for_generation(ids, arguments)
    return positions


class GenerateLoop:
    """The decoding loop of `model.generate`, run one step at a time.

    Creating it prepares the inputs and the cache as `generate` does. Call `prefill` once, and
    then `advance` for each token.
    """

    def __init__(self, model: Model, config: GenerationConfig, inputs: Mapping[str, Any]) -> None:
        self._model = model
        # `generate` fills unset fields from the model's generation config, so use an empty one.
        plain = copy.copy(model)
        plain.generation_config = GenerationConfig()
        prepared: Any = GenerationMixin.generate(
            plain, generation_config=config, custom_generate=_return_prepared, **inputs
        )
        self._ids, self._config, self._arguments = prepared

    def prefill(self, positions: int) -> Tensor:
        """Run the prompt, and return the model's logits of at least this many last positions."""
        arguments = self._arguments
        if "logits_to_keep" in arguments:
            arguments = arguments | {"logits_to_keep": positions}
        return self._update(self._model._prefill(self._ids, self._config, arguments))

    def fork(self) -> Self:
        """A loop that continues from a copy of this one's cache."""
        other = copy.copy(self)
        other._arguments = copy.deepcopy(self._arguments)
        return other

    def advance(self, tokens: list[int], parents: list[int] | None = None) -> Tensor:
        """Append a token to each row, and return the model's logits.

        In a beam search, `parents` gives the row of the last step that each token continues.
        """
        if parents is not None:
            self._reorder(self._ids.new_tensor(parents))
        self._ids = torch.cat([self._ids, self._ids.new_tensor(tokens)[:, None]], dim=1)
        new = 1 if self._arguments["use_cache"] else None
        inputs = self._model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=new, **self._arguments
        )
        return self._update(self._model(**inputs, return_dict=True))

    def _update(self, outputs: Any) -> Tensor:
        self._arguments = self._model._update_model_kwargs_for_generation(
            outputs, self._arguments, is_encoder_decoder=self._model.config.is_encoder_decoder
        )
        logits: Tensor = outputs.logits
        return logits

    def _reorder(self, parents: Tensor) -> None:
        self._ids = self._ids[parents]
        for name in (*CACHE_NAMES, "cache_params"):
            if (cache := self._arguments.get(name)) is not None:
                if hasattr(self._model, "_reorder_cache"):
                    self._arguments[name] = self._model._reorder_cache(cache, parents)
                else:
                    cache.reorder_cache(parents)


def _return_prepared(
    model: object,
    input_ids: Tensor,
    logits_processor: object,
    stopping_criteria: object,
    generation_config: GenerationConfig,
    **arguments: object,
) -> tuple[Tensor, GenerationConfig, dict[str, object]]:
    """A decoding method for `generate` that only returns what `generate` has prepared."""
    return input_ids, generation_config, arguments
