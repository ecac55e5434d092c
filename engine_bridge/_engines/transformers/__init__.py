"""The embedded engine, which runs a transformers model on a thread of this process.

Start with `engine.py`. It turns a request into a sequence (`sampling/`) and hands it to the worker
thread (`scheduling/`), which runs the model (`model/`) and reuses KV states (`cache/`).
"""

import asyncio

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine


async def open_engine(setup: EngineSetup) -> Engine:
    """Load the model and start the engine, without blocking the event loop."""
    return await asyncio.to_thread(_open, setup)


def _open(setup: EngineSetup) -> Engine:
    # Importing torch takes seconds, so it happens off the event loop too.
    from promptwire.engine_bridge._engines.transformers.engine import TransformersEngine

    return TransformersEngine(setup)
