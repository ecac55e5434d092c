"""Real vLLM on a CPU, for the tests marked `engines`."""

import os
import time
from unittest import mock

from promptwire import Bridge
from support.tiny import save_tiny_llama

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    # Even in eager mode it would spend most of a minute compiling its sampler.
    "TORCH_COMPILE_DISABLE": "1",
    # The model then runs in the engine's process, as on one GPU, and not in a worker that has to
    # import vLLM once more and gets one core less.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
WITH_WORKER = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


def vllm_bridge(model, engine_options=None, **options):
    """A started bridge. A missing vLLM is an error."""
    os.environ.update(ENVIRONMENT)
    engine_options = {"enforce_eager": True, **(engine_options or {})}
    with inspecting_in_process():
        return Bridge(
            model, engine="vllm", dtype="float32", engine_options=engine_options, **options
        )


def inspecting_in_process():
    """vLLM would import itself in a new interpreter to inspect each model class."""
    from promptwire.engine_bridge._engines.vllm.environment import import_vllm

    import_vllm()
    return mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run())


def save_tiny_vllm_llama(folder, **config):
    """vLLM's CPU attention takes no head narrower than 32."""
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"max_position_embeddings": 2048, "initializer_range": 0.2}
    return save_tiny_llama(folder, **sizes | config)


def llm_of(bridge):
    """The `AsyncLLM` behind a blocking bridge."""
    return bridge.async_bridge._lifecycle.runner.engine.llm


def open_requests(bridge):
    return llm_of(bridge).output_processor.get_num_unfinished_requests()


def engine_processes(pid=None):
    """The vLLM processes below a process, which is this one by default."""
    import psutil

    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if child.name().startswith("VLLM")]


def still_running(processes, seconds=0):
    """Those that have not ended within some seconds. An orphan may stay a zombie."""
    import psutil

    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.2)
    return left
