"""Whether an engine takes requests, and the calls that change that: new weights, sleep, reset."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager
from typing import cast

from promptwire.engine_bridge._protocol import CachingEngine, Engine, SleepingEngine, WeightsEngine
from promptwire.engine_bridge._request.stream import Stream, engine_error
from promptwire.engine_bridge._weights import open_weights
from promptwire.inputs import EngineError
from promptwire.inputs._system.concurrency import CLOSED, cancel_and_wait


class EngineControl:
    """An engine's state, and the work that is running on it. One change runs at a time."""

    def __init__(self, engine: Engine, timeout: float | None) -> None:
        self.engine = engine
        self.timeout = timeout
        self.version: str | None = None
        """The version of the current weights, once they have been updated."""
        self.streams: set[Stream] = set()
        self.calls: set[asyncio.Task[object]] = set()
        """The running calls that stream nothing, such as `score`."""
        self.is_closed = False
        self._is_asleep = False
        self._failed_update: str | None = None
        self._updates = 0
        self._lock = asyncio.Lock()
        self._changes: set[asyncio.Task[None]] = set()

    async def admit(self) -> None:
        """Wait for the changes that have begun, then refuse a request that cannot be served."""
        while self._changes and not self.is_closed:
            await asyncio.wait(self._changes)
        if self.is_closed:
            raise EngineError(CLOSED)
        if self._failed_update is not None:
            raise EngineError(self._failed_update)
        if self._is_asleep:
            raise EngineError("the bridge is asleep; call wake() first")

    async def update_weights(self, source: object, version: str | None) -> None:
        engine = cast(WeightsEngine, self.engine)

        async def update() -> None:
            with ExitStack() as stack:
                weights = await asyncio.to_thread(open_weights, source, stack)
                await engine.check_weights(weights)
                name = version or str(self._updates + 1)
                async with self._loading(name):
                    await engine.load_weights(weights, name)

        await self._change(update)

    async def set_asleep(self, asleep: bool) -> None:
        engine = cast(SleepingEngine, self.engine)

        async def switch() -> None:
            if asleep != self._is_asleep:
                await self._wait_for_work()
                await (engine.sleep() if asleep else engine.wake())
                self._is_asleep = asleep

        await self._change(switch)

    async def reset_cache(self) -> None:
        async def reset() -> None:
            await self._wait_for_work()
            await cast(CachingEngine, self.engine).reset_cache()

        await self._change(reset)

    async def abort_work(self, message: str) -> None:
        for stream in list(self.streams):
            stream.abort(EngineError(message))
        for call in self.calls:
            call.cancel(message)
        await asyncio.gather(*(stream.wait_idle() for stream in list(self.streams)))

    async def aclose(self) -> None:
        self.is_closed = True
        await asyncio.gather(self.abort_work(CLOSED), cancel_and_wait({*self._changes}))

    async def _change(self, change: Callable[[], Coroutine[object, None, None]]) -> None:
        """Run a change to its end even if the caller is cancelled, as half of one helps nobody."""

        async def run() -> None:
            async with self._lock:
                try:
                    await change()
                except Exception as error:
                    translated = engine_error(error, self.engine)
                    raise translated from translated.__cause__

        task = asyncio.create_task(run())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        await asyncio.wait([task])
        if task.cancelled():
            raise EngineError(CLOSED)
        task.result()

    @asynccontextmanager
    async def _loading(self, version: str) -> AsyncIterator[None]:
        """Around the time in which the weights are partly old and partly new."""
        paused = list(self.streams)
        for stream in paused:
            stream.stop_timer()
        try:
            yield
        except Exception as error:
            self._failed_update = (
                f"the update to version {version!r} failed midway, so the bridge serves nothing "
                f"until update_weights succeeds: {type(error).__name__}: {error}"
            )
            await self.abort_work(self._failed_update)
            raise EngineError(self._failed_update) from error
        self.version, self._failed_update = version, None
        self._updates += 1
        for stream in paused:
            stream.start_timer()

    async def _wait_for_work(self) -> None:
        await asyncio.gather(*(stream.wait_idle() for stream in list(self.streams)))
        if self.calls:
            await asyncio.wait(self.calls)
