"""The embedded engine: a transformers model, run by a thread of this process."""

import asyncio

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine


async def open_engine(setup: EngineSetup) -> Engine:
    return await asyncio.to_thread(_open, setup)


def _open(setup: EngineSetup) -> Engine:
    # Importing torch takes seconds, so it happens off the event loop too.
    from promptwire.engine_bridge._engines.transformers.engine import TransformersEngine

    return TransformersEngine(setup)
