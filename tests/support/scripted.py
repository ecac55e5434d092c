"""Bridges on a scripted engine."""

import asyncio
from contextlib import asynccontextmanager

from promptwire import AsyncBridge
from promptwire.testing import ScriptedEngine


@asynccontextmanager
async def scripted(model, replies, *, engine=None, **options):
    """A bridge and its engine, which must have no request left when the block ends."""
    fake = ScriptedEngine(replies, **engine or {})
    async with AsyncBridge(model, engine=fake, **options) as bridge:
        yield bridge, fake
        assert not fake.active


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)
