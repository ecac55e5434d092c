"""A server as the engine: vLLM's or llama.cpp's, at one URL or several."""

from collections.abc import Sequence

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine
from promptwire.inputs._system import needs_extra


async def open_engine(urls: Sequence[str], setup: EngineSetup) -> Engine:
    """Connect, and check that each server runs the preprocessor's model."""
    import asyncio
    import importlib

    with needs_extra("http", "A server as the engine"):
        await asyncio.to_thread(importlib.import_module, "httpx")
    from promptwire.engine_bridge._engines.http.engine import ServerEngine

    return await ServerEngine.open(urls, setup)
