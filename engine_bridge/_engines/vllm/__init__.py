"""vLLM in this process, through its `AsyncLLM`.

Most modules here import vLLM, which reads its environment on import. So they are imported late,
after `import_vllm`.
"""

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine


async def open_engine(setup: EngineSetup) -> Engine:
    """Start vLLM, without blocking the loop."""
    from promptwire.engine_bridge._engines.vllm.launch import launch

    return await launch(setup)


def refusal(setup: EngineSetup) -> str | None:
    """Why vLLM cannot run this model, or `None` if it can. It blocks, but loads no weights."""
    from promptwire.engine_bridge._engines.vllm.options import engine_arguments
    from promptwire.inputs import UnsupportedError

    try:
        engine_arguments(setup)
    except UnsupportedError as error:
        return str(error)
    return None
