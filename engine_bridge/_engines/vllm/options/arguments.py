"""Turns a model and `engine_options` into vLLM's arguments, or says why vLLM cannot run it."""

import dataclasses
from typing import Any

from vllm.config import StructuredOutputsConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.vllm.errors import error_text
from promptwire.engine_bridge._engines.vllm.options.model_defaults import model_defaults
from promptwire.inputs import EngineError, InputError, PromptwireError, UnsupportedError
from promptwire.inputs._values import check_keys, check_mapping, copy_tree

_INSTEAD = 'open the model with engine="transformers"'
_NO_GENERATION_CONFIG = "no generation config has any effect; use SamplingParams"


def engine_arguments(setup: EngineSetup) -> AsyncEngineArgs:
    """Check the setup against the installed vLLM, and give the arguments that start it."""
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs) if field.init]
    check_keys(setup.options, known, "engine_options", noun="vLLM option")
    _check_device(setup.device)
    _check_architecture(setup)
    options: dict[str, Any] = _defaults(setup) | dict(setup.options) | _fixed(setup)
    grammar_options = options.pop("structured_outputs_config", {})
    try:
        defaults = model_defaults(setup, AsyncEngineArgs(**options).create_model_config())
    except PromptwireError:
        raise
    except OSError as error:
        raise EngineError(f"vLLM could not read the model: {error_text(error)}") from error
    except (ValueError, TypeError) as error:
        raise _configuration_error(setup, error) from error
    options["structured_outputs_config"] = _structured_outputs_config(
        grammar_options, defaults.pop("structured_outputs_config")
    )
    options = {**defaults, **options}
    return AsyncEngineArgs(**options)


def _check_device(device: str | None) -> None:
    available = current_platform.device_type
    if not available:
        raise UnsupportedError(f"this build of vLLM finds no device to run on; {_INSTEAD}")
    kind, _, index = (device or available).partition(":")
    if kind != available:
        raise UnsupportedError(
            f"device is {device!r}, but this build of vLLM runs on {available}; {_INSTEAD}"
        )
    if index not in ("", "0"):
        raise UnsupportedError(
            f"device is {device!r}, but vLLM takes the first visible one; "
            f"set CUDA_VISIBLE_DEVICES={index} instead"
        )


def _check_architecture(setup: EngineSetup) -> None:
    """Refuse an unknown encoder-decoder model, whose fallback backend would crash the worker."""
    load_general_plugins()
    model = setup.preprocessor.model
    supported = ModelRegistry.get_supported_archs()
    if model.is_encoder_decoder and supported.isdisjoint(model.config.architectures or ()):
        raise _unsupported_architecture(setup)


def _unsupported_architecture(setup: EngineSetup) -> UnsupportedError:
    family = type(setup.preprocessor.model.config).__name__.removesuffix("Config")
    return UnsupportedError(f"vLLM does not run {family} models; {_INSTEAD}")


def _configuration_error(setup: EngineSetup, error: Exception) -> Exception:
    reason = error_text(error)
    if "failed to be inspected" in reason:
        return UnsupportedError(f"vLLM cannot import its code for this model: {reason}")
    if "Model architecture" in reason:
        return _unsupported_architecture(setup)
    if setup.options:
        return InputError(f"vLLM refused the model with these engine_options: {reason}")
    return UnsupportedError(f"vLLM refused the model: {reason}; {_INSTEAD}")


def _defaults(setup: EngineSetup) -> dict[str, object]:
    """Our defaults, where they differ from vLLM's. `engine_options` overrides them."""
    model = setup.preprocessor.model
    defaults: dict[str, object] = {
        "runner": "generate" if model.task == "generate" else "pooling",
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        # Profiling the largest media sets the size of a GPU's cache. On a CPU it takes minutes.
        "skip_mm_profiling": current_platform.device_type == "cpu",
    }
    tokenizer = setup.preprocessor.tokenizer.name_or_path
    if tokenizer and tokenizer != model.name:
        defaults["tokenizer"] = tokenizer
    return defaults


def _fixed(setup: EngineSetup) -> dict[str, object]:
    """The arguments that users cannot change, since the ids or our parameters depend on them."""
    model = setup.preprocessor.model
    fixed: dict[str, tuple[object, str]] = {
        "model": (model.name, "pass the model to the bridge"),
        "revision": (model.revision, "pass revision= to the bridge"),
        "trust_remote_code": (model.trust_remote_code, "pass trust_remote_code= to the bridge"),
        "logprobs_mode": (
            f"{setup.logprobs_mode}_logprobs",
            'pass logprobs_mode="raw" or "processed" to the bridge; it never reports logits',
        ),
        "generation_config": ("vllm", _NO_GENERATION_CONFIG),
        "override_generation_config": ({}, _NO_GENERATION_CONFIG),
    }
    if setup.dtype != "auto":
        fixed["dtype"] = (setup.dtype, f"the bridge's dtype is {setup.dtype}")
    for name, (value, advice) in fixed.items():
        if setup.options.get(name, value) != value:
            raise InputError(f"engine_options cannot set {name}: {advice}")
    return {name: value for name, (value, _) in fixed.items()}


def _structured_outputs_config(given: object, defaults: object) -> object:
    if isinstance(given, StructuredOutputsConfig):
        return given
    path = "engine_options.structured_outputs_config"
    fields = copy_tree(check_mapping(given, path), path)
    check_keys(fields, [field.name for field in dataclasses.fields(StructuredOutputsConfig)], path)
    try:
        return StructuredOutputsConfig(**{**check_mapping(defaults, path), **fields})
    except ValueError as error:
        raise InputError(f"{path}: {error_text(error)}") from error
