"""The defaults that depend on what vLLM makes of the model."""

from collections.abc import Mapping

from transformers import TokenizersBackend
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.vllm.internals import runner_takes_only_ids
from promptwire.inputs import UnsupportedError
from promptwire.preprocess import ModelInfo

_FIT_TO_MEMORY = -1
_PER_LAYER = "this model looks each id up in every layer, which vLLM skips if it takes embeddings"


def model_defaults(setup: EngineSetup, config: ModelConfig) -> dict[str, object]:
    """Our defaults for this model. `engine_options` overrides them."""
    if setup.options.get("enable_prompt_embeds") and _has_per_layer_embeddings(config):
        raise UnsupportedError(f"engine_options cannot set enable_prompt_embeds: {_PER_LAYER}")
    return {
        "enable_prompt_embeds": embeds_obstacle(config) is None,
        "max_model_len": _context_length(setup.preprocessor.model, config),
        **_grammar_defaults(setup, config),
    }


def embeds_obstacle(config: ModelConfig) -> str | None:
    """Why vLLM cannot take embeddings for this model, if that is known before it starts."""
    if config.runner_type != "generate" or config.is_encoder_decoder or config.is_diffusion:
        return "it takes embeddings only for decoder-only models that generate token by token"
    if _has_per_layer_embeddings(config):
        return _PER_LAYER
    if config.requires_raw_input_tokens:
        return "this model needs the id of each position, and an embedding has none"
    if runner_takes_only_ids():
        return "its runner for CPUs without Triton takes only ids"
    return None


def _has_per_layer_embeddings(config: ModelConfig) -> bool:
    return bool(getattr(config.hf_text_config, "hidden_size_per_layer_input", 0))


def _context_length(model: ModelInfo, config: ModelConfig) -> int:
    if model.max_decoder_len < config.max_model_len:
        return model.max_decoder_len
    # For LongRoPE, vLLM's default is the original length. Above that it scales short prompts too,
    # unlike transformers, so it gets a longer one only if the caller asked for it.
    if _has_long_rope(config) and model.requested_max_model_len is not None:
        return model.max_decoder_len
    # Few GPUs hold a recent model's whole context, and by default vLLM then refuses to start.
    return _FIT_TO_MEMORY if model.task == "generate" else config.max_model_len


def _has_long_rope(config: ModelConfig) -> bool:
    rope = getattr(config.hf_text_config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, Mapping)]
    return any(each.get("rope_type") == "longrope" for each in by_layer_type or [rope])


def _grammar_defaults(setup: EngineSetup, config: ModelConfig) -> dict[str, object]:
    """llguidance, as on the embedded engine, unless vLLM has no tokenizer that it can read."""
    guidance: dict[str, object] = {"structured_outputs_config": {"backend": "guidance"}}
    theirs = cached_tokenizer_from_config(config)
    if (
        theirs is None
        or isinstance(theirs, TokenizersBackend)
        or getattr(theirs, "is_tekken", False)
    ):
        return guidance
    is_ours_readable = isinstance(setup.preprocessor.tokenizer, TokenizersBackend)
    if is_ours_readable and "tokenizer_mode" not in setup.options:
        return guidance | {"tokenizer_mode": "hf"}
    return {"structured_outputs_config": {"backend": "xgrammar"}}
