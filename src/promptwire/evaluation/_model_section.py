"""Reads a config for llm-jp-eval-inference's vLLM or transformers module: one with `model`."""

from promptwire._config.settings import SAMPLING_FIELDS, Generation, to_sampling_params
from promptwire.batch import CAPACITY_OPTIONS
from promptwire.evaluation._schema import Root, TransformersModel, VllmModel, read_section
from promptwire.evaluation._settings import NO_EFFECT, EngineSetting, ModelSettings
from promptwire.inputs import SamplingParams, UnsupportedError
from promptwire.inputs._json import params_from_fields

# These are not passed on as engine options.
_HANDLED = ("model", "revision", "dtype", "trust_remote_code", "max_model_len", "reasoning_parser")
_PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size")


def read_vllm(root: Root) -> ModelSettings:
    model = read_section(VllmModel, root.model, "model")
    if (model.reasoning_parser or "").strip().lower() not in ("", "null"):
        raise UnsupportedError(
            "model.reasoning_parser cannot be applied: an evaluation writes each reply whole"
        )
    fields = {
        name: value for name, value in (root.generation_config or {}).items() if value is not None
    }
    if fields.pop("best_of", None) not in (None, fields.get("n", 1)):
        raise UnsupportedError("generation_config.best_of cannot be applied: no engine has it")
    params = params_from_fields(fields, "generation_config", SamplingParams(max_tokens=None))
    given = model.given()
    settings = ModelSettings(
        model=model.model,
        model_key="model.model",
        params=params,
        revision=model.revision,
        trust_remote_code=model.trust_remote_code,
        dtype=model.dtype,
        max_model_len=model.max_model_len,
        max_model_len_key="model.max_model_len" if "max_model_len" in given else None,
        max_tokens_override=params.max_tokens,
    )
    for name, value in given.items():
        if name not in _HANDLED:
            options = {"vllm": {name: value}}
            if (name in _PARALLEL and value == 1) or (name == "enable_prefix_caching" and value):
                options["transformers"] = {}
            setting = EngineSetting(f"model.{name[:100]}", options, name not in CAPACITY_OPTIONS)
            settings.engine_settings.append(setting)
    return settings


def read_transformers(root: Root) -> ModelSettings:
    model = read_section(TransformersModel, root.model, "model")
    for name in ("load_in_8bit", "load_in_4bit"):
        if getattr(model, name):
            raise UnsupportedError(
                f"model.{name} cannot be applied: give a checkpoint that is already quantized"
            )
    pipeline = dict(root.pipeline_kwargs or {})
    batching = [name for name in ("batch_size", "num_workers") if pipeline.pop(name, None)]
    fields = {**(root.generation_config or {}), **pipeline}
    key = "generation_config or pipeline_kwargs" if pipeline else "generation_config"
    # Validated separately, because Generation refuses sampling fields with do_sample: false.
    # In a config they are only reported as unused.
    samples = read_section(Generation, {"do_sample": fields.pop("do_sample", None)}, key).do_sample
    generation = read_section(Generation, fields, key)
    # transformers is greedy until it is told to sample, and then keeps 50 tokens by default.
    changes: dict[str, object] = {"do_sample": bool(samples)}
    if not samples:
        changes |= dict.fromkeys(SAMPLING_FIELDS)
    elif generation.top_k is None:
        changes["top_k"] = 50
    if generation.max_new_tokens is None and generation.min_new_tokens:
        changes["max_new_tokens"] = generation.min_new_tokens  # Replaced for each dataset.
    settings = ModelSettings(
        model=model.pretrained_model_name_or_path,
        model_key="model.pretrained_model_name_or_path",
        params=to_sampling_params(generation.model_copy(update=changes)),
        trust_remote_code=model.trust_remote_code,
        dtype=model.torch_dtype,
        max_tokens_cap=generation.max_new_tokens,
    )
    if model.device_map.partition(":")[0] in ("cpu", "cuda", "mps"):
        settings.device = model.device_map
    else:
        options = {"transformers": {"device_map": model.device_map}}
        settings.engine_settings.append(
            EngineSetting("model.device_map", options, is_given="device_map" in model.given())
        )
    settings.mark_unused(NO_EFFECT, *(f"pipeline_kwargs.{name}" for name in batching))
    if not samples:
        unused = [name for name in SAMPLING_FIELDS if fields.get(name) is not None]
        keys = (f"generation_config.{name}" for name in unused)
        settings.mark_unused("this config does not sample", *keys)
    return settings
