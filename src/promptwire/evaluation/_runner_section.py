"""Reads a config for llm-jp-eval-inference's TensorRT-LLM module: one with a `runner` section."""

from collections.abc import Mapping

from promptwire.evaluation._schema import Root, Runner, RunnerGeneration, read_section
from promptwire.evaluation._settings import NO_EFFECT, EngineSetting, ModelSettings
from promptwire.inputs import InputError, SamplingParams, UnsupportedError
from promptwire.inputs._json import params_from_fields
from promptwire.inputs._values import suggestion

_BUILT_ENGINE_ONLY = (
    "debug_mode",
    "enable_context_fmha_fp32_acc",
    "gpu_weights_percent",
    "lora_ckpt_source",
    "max_attention_window_size",
    "medusa_choices",
    "multi_block_mode",
    "prompt_table_path",
    "prompt_tasks",
    "return_all_generated_tokens",
    "sink_token_length",
    "tokenizer_type",
    "vocab_file",
)
_BLOCK_TOKENS = 32
_NO_ADAPTER, _FIRST_ADAPTER = "-1", "0"


def read_tensorrt(root: Root) -> ModelSettings:
    runner = read_section(Runner, root.runner, "runner")
    generation = read_section(RunnerGeneration, root.generation_config, "generation_config")
    given = runner.given()
    settings = ModelSettings(
        model=runner.engine_dir or runner.tokenizer_dir,
        model_key="runner.engine_dir" if runner.engine_dir else "runner.tokenizer_dir",
        tokenizer=runner.tokenizer_dir,
        params=_params(runner, generation),
        max_model_len=runner.max_seq_len,
        max_model_len_key="runner.max_seq_len" if "max_seq_len" in given else None,
        max_tokens_cap=generation.max_new_tokens,
        engine_settings=_engine_settings(runner),
    )
    for name in given:
        if name in _BUILT_ENGINE_ONLY:
            settings.mark_unused("they belong to a built TensorRT engine", f"runner.{name}")
        elif name not in Runner.model_fields:
            near = suggestion(name, Runner.model_fields)
            hint = f" ({near})" if near.endswith("?") else ""
            settings.mark_unused("they are unknown", f"runner.{name[:100]}{hint}")
    if runner.streaming:
        settings.mark_unused(NO_EFFECT, "runner.streaming")
    if runner.num_beams == 1:
        keys = _given_keys(generation, "length_penalty", "early_stopping")
        settings.mark_unused("they need runner.num_beams above 1", *keys)
    if not _uses_sampling(runner, generation):
        keys = _given_keys(generation, "temperature", "top_k", "top_p")
        settings.mark_unused("this config does not sample", *keys)
    return settings


def _given_keys(generation: RunnerGeneration, *names: str) -> list[str]:
    return [f"generation_config.{name}" for name in names if name in generation.given()]


def _uses_sampling(runner: Runner, generation: RunnerGeneration) -> bool:
    # 0 turns top_k or top_p off, and with both off TensorRT-LLM decodes greedily.
    if not (generation.do_sample and (generation.top_k or generation.top_p)):
        return False
    return runner.num_beams == 1 or "do_sample" in generation.given()


def _params(runner: Runner, generation: RunnerGeneration) -> SamplingParams:
    extra_args: dict[str, object] = {}
    fields: dict[str, object] = {
        "n": generation.num_return_sequences,
        "temperature": 0,
        "repetition_penalty": generation.repetition_penalty,
        "presence_penalty": generation.presence_penalty,
        "frequency_penalty": generation.frequency_penalty,
        "seed": generation.random_seed,
        "stop": runner.stop_words,
        "bad_words": runner.bad_words,
        "lora_adapter": _adapter(runner, generation),
        "extra_args": extra_args,
    }
    if _uses_sampling(runner, generation):
        fields |= {
            "temperature": generation.temperature,
            "top_k": generation.top_k,
            "top_p": generation.top_p or 1,
        }
    if runner.num_beams > 1:
        if generation.num_return_sequences > runner.num_beams:
            raise InputError("generation_config.num_return_sequences is above runner.num_beams")
        extra_args |= {
            "num_beams": runner.num_beams,
            "length_penalty": generation.length_penalty,
            "early_stopping": generation.early_stopping,
        }
    if generation.no_repeat_ngram_size:
        extra_args["no_repeat_ngram_size"] = generation.no_repeat_ngram_size
    if runner.end_id is not None:
        # It replaces the model's own end token, and -1 means that nothing ends a reply.
        fields |= {"ignore_eos": True, "stop_token_ids": [runner.end_id] * (runner.end_id >= 0)}
    return params_from_fields(fields, "generation_config")


def _adapter(runner: Runner, generation: RunnerGeneration) -> str | None:
    chosen = set()
    for key, uids in (
        ("runner.lora_task_uids", runner.lora_task_uids),
        ("generation_config.lora_uids", generation.lora_uids),
    ):
        chosen |= set(uids or ())
        if len(chosen) > 1 or chosen - {_NO_ADAPTER, _FIRST_ADAPTER}:
            raise UnsupportedError(
                f'{key} must be all "0" (the adapter in runner.lora_dir) or all "-1" (none), '
                "since a run has one adapter"
            )
        if _FIRST_ADAPTER in chosen and runner.lora_dir is None:
            raise InputError(f"{key} names an adapter, but runner.lora_dir is missing")
    return None if _NO_ADAPTER in chosen else runner.lora_dir


def _engine_settings(runner: Runner) -> list[EngineSetting]:
    given = runner.given()
    renamed = {
        "tp": "tensor_parallel_size",
        "pp": "pipeline_parallel_size",
        "enable_chunked_context": "enable_chunked_prefill",
        "kv_cache_enable_block_reuse": "enable_prefix_caching",
        "kv_cache_free_gpu_memory_fraction": "gpu_memory_utilization",
    }
    # A setting that the file omits keeps the engine's default.
    options: dict[str, dict[str, Mapping[str, object]]] = {
        name: {"vllm": {option: given[name]}} for name, option in renamed.items() if name in given
    }
    for name in ("tp", "pp"):
        if given.get(name) == 1:
            options[name]["transformers"] = {}
    if "kv_cache_enable_block_reuse" in given:
        off = {} if runner.kv_cache_enable_block_reuse else {"prefix_cache_bytes": 0}
        options["kv_cache_enable_block_reuse"]["transformers"] = off
    if tokens := runner.max_tokens_in_paged_kv_cache:
        blocks = -(-tokens // _BLOCK_TOKENS)
        options["max_tokens_in_paged_kv_cache"] = {
            "vllm": {"block_size": _BLOCK_TOKENS, "num_gpu_blocks_override": blocks},
            "transformers": {"max_running_tokens": tokens},
        }
    return [EngineSetting(f"runner.{name}", by_engine) for name, by_engine in options.items()]
