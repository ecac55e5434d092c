"""Starting vLLM's processes, on a thread of our own."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.vllm.core_process import hooked, is_being_spawned
from promptwire.engine_bridge._engines.vllm.failures import account
from promptwire.engine_bridge._engines.vllm.options import engine_arguments
from promptwire.inputs import EngineError, InputError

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
# A start changes the environment, and measures the memory that is free.
_ONE_START = threading.Lock()


async def launch(setup: EngineSetup) -> "VllmEngine":
    """A running engine. If the caller is cancelled, it is shut down as soon as it has started."""
    if is_being_spawned():
        if marker := os.environ.get(_NO_GUARD_FILE):
            Path(marker).touch()
        raise EngineError(_NO_GUARD)
    started: Future[VllmEngine] = Future()
    started.set_running_or_notify_cancel()

    def start() -> None:
        try:
            started.set_result(_start(setup))
        except BaseException as error:
            started.set_exception(error)

    def discard(_: object) -> None:
        if started.exception() is not None:
            return
        if threading.current_thread() is starter:
            started.result().shut_down()
        else:
            asyncio.get_running_loop().run_in_executor(None, started.result().shut_down)

    # A daemon, unlike an executor's threads, so that Ctrl-C need not wait for the model to load.
    starter = threading.Thread(target=start, name="promptwire-vllm-start", daemon=True)
    starter.start()
    try:
        engine = await asyncio.wrap_future(started)
    except asyncio.CancelledError:
        started.add_done_callback(discard)
        raise
    await engine.connect()
    return engine


def _start(setup: EngineSetup) -> "VllmEngine":
    arguments = engine_arguments(setup)
    from promptwire.engine_bridge._engines.vllm.engine import VllmEngine

    with _ONE_START:
        try:
            config = arguments.create_engine_config()
        except (ValueError, TypeError, NotImplementedError, AssertionError) as error:
            raise InputError(f"vLLM refused its options: {account(error)}") from error
        except (RuntimeError, OSError) as error:
            raise EngineError(f"vLLM did not start: {account(error)}") from error
        llm = _spawn(config, arguments)
    try:
        return VllmEngine(llm, setup)
    except BaseException:
        llm.shutdown()
        raise


def _spawn(config: "VllmConfig", arguments: "AsyncEngineArgs") -> "AsyncLLM":
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.executor import Executor

    with tempfile.TemporaryDirectory(prefix="promptwire-") as folder:
        marker = Path(folder, "no-guard")
        variables = {_NO_GUARD_FILE: str(marker)}
        if _on_one_machine(config):
            # vLLM would otherwise listen on the address of the default route.
            variables["VLLM_HOST_IP"] = "127.0.0.1"
        try:
            with _environment_defaults(variables):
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
                f"vLLM did not start; its log is on standard error: {account(error)}"
            ) from error


def _on_one_machine(config: "VllmConfig") -> bool:
    parallel = config.parallel_config
    return (
        parallel.nnodes == 1
        and parallel.distributed_executor_backend in ("uni", "mp")
        and parallel.data_parallel_backend == "mp"
        and parallel.data_parallel_size_local == parallel.data_parallel_size
        and config.kv_transfer_config is None
    )


@contextmanager
def _environment_defaults(variables: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
