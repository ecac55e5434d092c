"""The engine that runs vLLM's `AsyncLLM` in this process.

vLLM reads its environment variables on import. So the modules here that import vLLM are imported
only after `environment.import_vllm` has run.
"""

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine
from promptwire.inputs import UnsupportedError

__all__ = ["open_engine", "refusal"]


async def open_engine(setup: EngineSetup) -> Engine:
    """Start vLLM without blocking the event loop."""
    from promptwire.engine_bridge._engines.vllm.launch import launch

    return await launch(setup)


def refusal(setup: EngineSetup) -> str | None:
    """Why vLLM cannot run this model, or `None` if it can. It blocks, but loads no weights."""
    from promptwire.engine_bridge._engines.vllm.launch import checked_arguments

    try:
        checked_arguments(setup)
    except UnsupportedError as error:
        return str(error)
    return None
