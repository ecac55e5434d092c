"""Real vLLM on a CPU, for the tests marked `engines`."""

import os
import time

from promptwire import Bridge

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
    return Bridge(model, engine="vllm", dtype="float32", engine_options=engine_options, **options)


def llm_of(bridge):
    """The `AsyncLLM` behind a blocking bridge."""
    return bridge.async_bridge._lifecycle.runner.engine.llm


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
