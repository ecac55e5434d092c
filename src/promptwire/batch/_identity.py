"""The model and engine settings that determine replies. A run resumes only if they are equal."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs._values import check_dtype
from promptwire.preprocess import pipeline_of

# These may change between runs, so that a run that ran out of memory can finish with lower values.
CAPACITY_OPTIONS = frozenset(
    {
        "block_size",
        "cpu_offload_gb",
        "device_map",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_prefix_caching",
        "enforce_eager",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "max_num_batched_tokens",
        "max_num_seqs",
        "max_running_tokens",
        "num_gpu_blocks_override",
        "pipeline_parallel_size",
        "prefix_cache_bytes",
        "tensor_parallel_size",
    }
)
_MODEL_FILES = (".safetensors", ".bin", ".gguf")
_SAMPLES = 16
_SAMPLE_BYTES = 2**14


def identity(bridge: AsyncBridge) -> dict[str, object]:
    """A started bridge's settings, with digests for long values. This reads files, so it blocks."""
    options, preprocessor = bridge.options, bridge.preprocessor
    model, pipeline = preprocessor.model, pipeline_of(preprocessor)
    is_folder = os.path.isdir(model.name)
    # A server's options only say how to reach it, and may hold its API key.
    engine_options = None if _is_server(options.get("engine")) else options.get("engine_options")
    return {
        "model": os.path.realpath(model.name) if is_folder else model.name,
        "revision": None if is_folder else _commit(model.name, model.revision),
        "weights_digest": _folder_digest(Path(model.name)) if is_folder else None,
        "tokenizer_digest": pipeline.tokenizer.fingerprint,
        "chat_template_digest": _digest(
            pipeline.chat_template or preprocessor.tokenizer.chat_template
        ),
        "max_model_len": model.max_model_len,
        "engine": bridge.capabilities.name,
        "dtype": check_dtype(options.get("dtype") or "auto"),
        # `None` is also what a resume file means by leaving a setting out.
        "logprobs_mode": "processed" if options.get("logprobs_mode") == "processed" else None,
        "policy_version": bridge.policy_version,
        "engine_options": _option_digests(engine_options or {}),
    }


def _is_server(engine: object) -> bool:
    """Whether a bridge's `engine` option is a URL or a list of URLs."""
    return ":" in engine if isinstance(engine, str) else isinstance(engine, Sequence)


def _commit(name: str, revision: str | None) -> str | None:
    """The commit of `revision` in the local hub cache. This makes no network request."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # A model that was built in memory has no hub name.
        return revision
    return Path(config).parent.name if isinstance(config, str) else revision


def _option_digests(options: Mapping[str, object]) -> dict[str, object]:
    return {
        name: value if isinstance(value, bool | int | None) else _digest(value)
        for name, value in options.items()
        if name not in CAPACITY_OPTIONS and name != "hf_token"
    }


def _digest(value: object) -> str:
    def stable_repr(other: object) -> str:
        # The default repr holds an address, which differs between runs.
        return type(other).__name__ if " at 0x" in repr(other) else repr(other)

    return hashlib.sha256(json.dumps(value, default=stable_repr).encode()).hexdigest()[:16]


def _folder_digest(folder: Path) -> str:
    """A digest of samples of the weights, which detects a new checkpoint in the same folder."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in _MODEL_FILES and path.is_file():
            size = path.stat().st_size
            digest.update(os.fsencode(f"{path.name} {size} "))
            with open(path, "rb") as file:
                for i in range(_SAMPLES + 1):
                    file.seek(max(0, size - _SAMPLE_BYTES) * i // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
