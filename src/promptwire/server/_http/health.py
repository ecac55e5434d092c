"""The `/health` route, which checks that the engine still generates."""

import asyncio
import math
import time

from starlette.responses import Response

from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs import PromptwireError, SamplingParams
from promptwire.server._http.responses import HttpError

_FRESH_SECONDS = 2
_PROBE_SECONDS = 30
_PROBE = SamplingParams(max_tokens=1, temperature=0)


class Health:
    """The engine's health: good if it made a token just now, or makes one when probed."""

    def __init__(self, bridge: AsyncBridge) -> None:
        self._bridge = bridge
        self._last_token = -math.inf
        self._probe: asyncio.Task[bool] | None = None

    def saw_token(self) -> None:
        self._last_token = time.monotonic()

    def saw_failure(self) -> None:
        self._last_token = -math.inf

    async def response(self) -> Response:
        if not self._is_fresh():
            # This route needs no key. Its callers share one probe, so they cannot load the engine.
            if self._probe is None or self._probe.done():
                self._probe = asyncio.create_task(self._run_probe())
            if not await asyncio.shield(self._probe):
                return HttpError(503, "healthcheck", "unhealthy").response()
        return Response()

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._last_token < _FRESH_SECONDS

    async def _run_probe(self) -> bool:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._bridge.complete("Hello", _PROBE)
        except (PromptwireError, TimeoutError):
            return self._is_fresh()
        self.saw_token()
        return True
