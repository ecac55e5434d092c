"""Whether the engine still generates."""

import asyncio
import math
import time

from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs import PromptwireError, SamplingParams

_FRESH_SECONDS = 2
_PROBE_SECONDS = 30
_PROBE = SamplingParams(max_tokens=1, temperature=0)


class Health:
    """Trusts a token that has just come, and otherwise asks the engine for one."""

    def __init__(self, bridge: AsyncBridge) -> None:
        self._bridge = bridge
        self._last_token = -math.inf
        self._probe: asyncio.Task[bool] | None = None

    def saw_token(self) -> None:
        self._last_token = time.monotonic()

    def saw_failure(self) -> None:
        self._last_token = -math.inf

    async def is_good(self) -> bool:
        if self._is_fresh():
            return True
        # Callers share one probe, so that this open route cannot load the engine.
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask())
        return await asyncio.shield(self._probe)

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._last_token < _FRESH_SECONDS

    async def _ask(self) -> bool:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._bridge.complete("Hello", _PROBE)
        except (PromptwireError, TimeoutError):
            return self._is_fresh()
        self.saw_token()
        return True
