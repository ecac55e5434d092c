"""The pause of an engine's requests while its servers load new weights."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Pause:
    """While it is on, new attempts wait, and the timeouts of running ones are suspended."""

    def __init__(self) -> None:
        self._is_over = asyncio.Event()
        self._is_over.set()
        self._restarts: set[Callable[[], None]] = set()

    @property
    def is_on(self) -> bool:
        return not self._is_over.is_set()

    def begin(self) -> None:
        self._is_over.clear()
        self._restart_timeouts()

    def end(self) -> None:
        self._is_over.set()
        self._restart_timeouts()

    async def wait(self) -> None:
        await self._is_over.wait()

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[Callable[[], None]]:
        """An `asyncio.timeout` that a pause suspends. It gives a function that restarts it."""
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(None) as timeout:

            def restart() -> None:
                if not timeout.expired():
                    timeout.reschedule(None if self.is_on else loop.time() + seconds)

            restart()
            self._restarts.add(restart)
            try:
                yield restart
            finally:
                self._restarts.discard(restart)

    def _restart_timeouts(self) -> None:
        for restart in self._restarts:
            restart()
