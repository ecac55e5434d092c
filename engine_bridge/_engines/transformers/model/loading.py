"""The engine's options, and loading the model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import torch
import transformers
from transformers.utils import import_utils

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.transformers.model import internals
from promptwire.engine_bridge._engines.transformers.model.network import devices_of
from promptwire.inputs import EngineError, InputError, UnsupportedError
from promptwire.inputs._values import check_bool, check_int, check_keys, check_name

# The order matters: a multimodal model often also loads as a causal LM, without its encoders.
_GENERATING_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForMultimodalLM",
    "AutoModelForCausalLM",
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked `engine_options` of the bridge."""

    attn_implementation: str | None = None
    device_map: str | Mapping[str, str | int] | None = None
    use_kernels: bool = False
    max_num_seqs: int = 64
    max_running_tokens: int | None = None
    max_beam_tokens: int = 65_536
    max_logits_bytes: int = 2**32
    prefix_cache_bytes: int = 2**30

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        check_keys(given, cls.__dataclass_fields__, "engine_options", noun="transformers option")
        options = cls(**{name: value for name, value in given.items() if value is not None})
        if options.attn_implementation is not None:
            check_name(options.attn_implementation, "engine_options.attn_implementation")
        check_bool(options.use_kernels, "engine_options.use_kernels")
        for name in ("max_num_seqs", "max_running_tokens", "max_beam_tokens", "max_logits_bytes"):
            if (limit := getattr(options, name)) is not None:
                check_int(limit, f"engine_options.{name}", 1)
        check_int(options.prefix_cache_bytes, "engine_options.prefix_cache_bytes")
        return options


def load_model(setup: EngineSetup, options: Options) -> internals.Model:
    """Load the model that the setup names, or take the one that the caller has loaded."""
    if setup.loaded_model is not None:
        return _borrow(setup, options)
    info = setup.preprocessor.model
    if setup.device not in (None, "auto") and options.device_map is not None:
        raise InputError("give device or engine_options.device_map, not both")
    device = _device(setup.device)
    _check_attention(options)
    auto_class = _auto_class(info.config, info.task)
    device_map: object = options.device_map
    # transformers picks kernels for the device that it loads on, which takes accelerate.
    if device_map is None and device.type != "cpu":
        has_accelerate = import_utils.is_accelerate_available()
        device_map = device if options.use_kernels or has_accelerate else None
    # Half precision is slow on most CPUs.
    dtype = "float32" if setup.dtype == "auto" and device.type == "cpu" else setup.dtype
    try:
        model, report = auto_class.from_pretrained(
            info.name,
            revision=info.revision,
            trust_remote_code=info.trust_remote_code,
            dtype=dtype,
            attn_implementation=options.attn_implementation,
            device_map=device_map,
            use_kernels=options.use_kernels,  # Left unset, it runs code from the hub.
            use_safetensors=True,  # the other format is a pickle
            output_loading_info=True,
        )
        if device_map is None:
            model.to(device)
    except Exception as error:
        raise EngineError(f"transformers could not load {info.name}: {error}") from error
    # transformers fills missing weights with random values. Only `embed` can do without them.
    if report["missing_keys"] and info.task != "none":
        raise EngineError(f"{info.name} has no weights for {min(report['missing_keys'])}")
    return model.eval()


def _check_attention(options: Options) -> None:
    """Where a flash attention package is missing, transformers fetches one from the hub unasked."""
    name = options.attn_implementation or ""
    if name.startswith("flash_attention_") and not options.use_kernels:
        version = name.removeprefix("flash_attention_")
        is_installed = getattr(import_utils, f"is_flash_attn_{version}_available", None)
        if is_installed is not None and not is_installed():
            raise UnsupportedError(
                f"{name} needs its package and a GPU; to fetch its code from the hub instead, "
                "set engine_options.use_kernels"
            )


def _auto_class(config: transformers.PreTrainedConfig, task: str) -> Any:
    """The auto class of transformers that loads this model for this task."""
    names = {"generate": _GENERATING_CLASSES, "score": ("AutoModelForSequenceClassification",)}
    own_code = getattr(config, "auto_map", None) or {}
    for name in names.get(task, ("AutoModel",)):
        auto_class = getattr(transformers, name)
        # BART's decoder is also published alone, with the config class of the whole model.
        alone = name.endswith("Seq2SeqLM") and any(
            architecture.endswith("ForCausalLM") for architecture in config.architectures or ()
        )
        if name in own_code or (internals.supports_config(auto_class, config) and not alone):
            return auto_class
    raise UnsupportedError(f"transformers has no class that runs {config.model_type} models")


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None or name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"device is {name!r}, but must be like 'cpu', 'cuda:0' or 'mps'") from None
    if device.type != "cpu" and (accelerator is None or accelerator.type != device.type):
        raise UnsupportedError(f"device is {name!r}, but torch finds no such device here")
    return device


def _borrow(setup: EngineSetup, options: Options) -> internals.Model:
    """Unwrap the caller's model, and refuse any option that would change it."""
    model = internals.uncompiled(setup.loaded_model)
    if hasattr(model, "active_peft_config"):
        if model.active_peft_config.is_prompt_learning:
            raise UnsupportedError(
                "a prompt-tuned peft model cannot be run as it is; "
                "pass its base model, and its learned vectors as prompt_embeds"
            )
        model = internals.uncompiled(model.get_base_model())  # It holds the adapter's layers.
    own = devices_of(model)[0]
    device = own if setup.device in (None, "auto") else _device(setup.device)
    attention = internals.attention_implementation(model)
    conflicts = {
        "dtype": setup.dtype != "auto" and f"torch.{setup.dtype}" != str(model.dtype),
        "device": device.type != own.type or device.index not in (None, own.index),
        "attn_implementation": options.attn_implementation not in (None, attention),
        "device_map": options.device_map is not None,
        "use_kernels": options.use_kernels and not getattr(model, "use_kernels", False),
    }
    for name, conflict in conflicts.items():
        if conflict:
            raise UnsupportedError(
                f"{name} would change the loaded model ({model.dtype} on {own}, "
                f"{attention} attention), which is used as it is; load it that way instead"
            )
    return model
