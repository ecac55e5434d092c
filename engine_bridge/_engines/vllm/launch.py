"""Starts vLLM's processes from a background thread."""

import asyncio
import copy
import os
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.vllm.core_process import hooked, is_being_spawned
from promptwire.engine_bridge._engines.vllm.environment import import_vllm
from promptwire.engine_bridge._engines.vllm.errors import error_text
from promptwire.inputs import EngineError, InputError, UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    from promptwire.engine_bridge._engines.vllm.engine import VllmEngine

_NO_GUARD = (
    "vLLM starts processes that import your script again, and that import opened the bridge again; "
    'put the code that uses it under `if __name__ == "__main__":`'
)
_NO_GUARD_FILE = "PROMPTWIRE_VLLM_NO_GUARD_FILE"
"""Names a file that a child process creates to tell its parent that the guard is missing."""
# Starts must not overlap: each changes environment variables and measures the free memory.
_START_LOCK = threading.Lock()


async def launch(setup: EngineSetup) -> "VllmEngine":
    """Start the engine. If the caller is cancelled, it is shut down as soon as it has started."""
    if is_being_spawned():
        if marker := os.environ.get(_NO_GUARD_FILE):
            Path(marker).touch()
        raise EngineError(_NO_GUARD)
    started: Future[VllmEngine] = Future()
    started.set_running_or_notify_cancel()
    # A daemon, unlike an executor's threads, so that Ctrl-C need not wait for the model to load.
    name = "promptwire-vllm-start"
    threading.Thread(target=_start_into, args=(started, setup), name=name, daemon=True).start()
    try:
        engine = await asyncio.wrap_future(started)
    except asyncio.CancelledError:
        started.add_done_callback(_discard)
        raise
    await engine.connect()
    return engine


def checked_arguments(setup: EngineSetup) -> "AsyncEngineArgs":
    """Import vLLM and return its arguments, unless the model is one that no vLLM can run."""
    model = setup.preprocessor.model
    if setup.loaded_model is not None or not model.name:
        raise UnsupportedError(
            "vLLM loads its own weights, so it cannot run a model that is already loaded; "
            'pass the model\'s name or folder, or open the model with engine="transformers"'
        )
    if model.task == "none":
        raise UnsupportedError(
            f"{model.name} has no head to generate or score with, so vLLM has nothing to run"
        )
    import_vllm()
    from promptwire.engine_bridge._engines.vllm.options import engine_arguments

    return engine_arguments(setup)


def _start_into(started: "Future[VllmEngine]", setup: EngineSetup) -> None:
    try:
        started.set_result(_start(setup))
    except BaseException as error:
        started.set_exception(error)


def _discard(started: "Future[VllmEngine]") -> None:
    # This may be called on the event loop, and shutting down blocks.
    if started.exception() is None:
        threading.Thread(target=started.result().shut_down, name="promptwire-vllm-stop").start()


def _start(setup: EngineSetup) -> "VllmEngine":
    arguments = checked_arguments(setup)
    from promptwire.engine_bridge._engines.vllm.engine import VllmEngine

    with _START_LOCK:
        try:
            llm = _spawn(copy.copy(arguments))
        except EngineError as error:
            # Some models refuse embeddings only as they load, and vLLM does not tell us the cause.
            is_our_choice = "enable_prompt_embeds" not in setup.options
            if not (arguments.enable_prompt_embeds and is_our_choice) or str(error) == _NO_GUARD:
                raise
            arguments.enable_prompt_embeds = False
            llm = _spawn(arguments)
    try:
        return VllmEngine(llm, setup)
    except BaseException:
        llm.shutdown()
        raise


def _engine_config(arguments: "AsyncEngineArgs") -> "VllmConfig":
    from vllm.usage.usage_lib import UsageContext

    try:
        # The context chooses the batch sizes for the device. Without one they are far smaller.
        return arguments.create_engine_config(UsageContext.LLM_CLASS)
    except (ValueError, TypeError, NotImplementedError, AssertionError) as error:
        raise InputError(f"vLLM refused its options: {error_text(error)}") from error
    except (RuntimeError, OSError) as error:
        raise EngineError(f"vLLM did not start: {error_text(error)}") from error


def _spawn(arguments: "AsyncEngineArgs") -> "AsyncLLM":
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.executor import Executor

    from promptwire.engine_bridge._engines.vllm.worker import EXTENSION_NAME

    config = _engine_config(arguments)
    # A worker on another machine may be unable to import it.
    if _on_one_machine(config) and not config.parallel_config.worker_extension_cls:
        config.parallel_config.worker_extension_cls = EXTENSION_NAME
    with tempfile.TemporaryDirectory(prefix="promptwire-") as folder:
        marker = Path(folder, "no-guard")
        variables = {_NO_GUARD_FILE: str(marker)}
        if _on_one_machine(config) and config.kv_transfer_config is None:
            # vLLM would otherwise listen on the address of the default route.
            variables["VLLM_HOST_IP"] = "127.0.0.1"
        added = variables.keys() - os.environ.keys()
        os.environ.update({name: variables[name] for name in added})
        try:
            return AsyncLLM(
                vllm_config=config,
                executor_class=hooked(Executor.get_class(config)),
                log_stats=not arguments.disable_log_stats,
                log_requests=arguments.enable_log_requests,
            )
        except Exception as error:
            if marker.exists():
                raise EngineError(_NO_GUARD) from None
            raise EngineError(
                f"vLLM did not start; its log is on standard error: {error_text(error)}"
            ) from error
        finally:
            for name in added:
                os.environ.pop(name, None)


def _on_one_machine(config: "VllmConfig") -> bool:
    parallel = config.parallel_config
    return (
        parallel.nnodes == 1
        and parallel.distributed_executor_backend in ("uni", "mp")
        and parallel.data_parallel_backend == "mp"
        and parallel.data_parallel_size_local == parallel.data_parallel_size
    )
