"""The engine that sends requests to inference servers, at one URL or several.

The files here hold what all servers share: HTTP, the pool and retries. `servers/` has a folder for
each kind of server.
"""

import asyncio
import importlib

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine
from promptwire.inputs._system import needs_extra


async def open_engine(setup: EngineSetup) -> Engine:
    """Connect to `setup.urls`, and check that each server runs the preprocessor's model."""
    with needs_extra("http", "A server as the engine"):
        await asyncio.to_thread(importlib.import_module, "httpx")
    from promptwire.engine_bridge._engines.http.engine import ServerEngine

    return await ServerEngine.open(setup)
