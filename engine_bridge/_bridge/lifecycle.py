"""Starts a bridge's preprocessor and engine once, and closes them once."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from promptwire.engine_bridge._bridge.options import Settings
from promptwire.engine_bridge._engines import open_engine
from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine
from promptwire.engine_bridge._request import CallChecker, Runner
from promptwire.inputs import EngineError, SamplingParams, UnsupportedError
from promptwire.inputs._system.concurrency import CLOSED
from promptwire.preprocess import InputPreprocessor, pipeline_of
from promptwire.preprocess._prepare import Pipeline


class Lifecycle:
    """A bridge's state: not started, starting, started or closed. It loads nothing until asked."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.checker = CallChecker(settings.limits, settings.sampling_params or SamplingParams())
        self.runner: Runner | None = None
        """Set once the bridge has started."""
        self._preprocessor: InputPreprocessor | None = None
        self._loading = threading.Lock()
        self._starting: asyncio.Task[Runner] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._waits: set[asyncio.Timeout] = set()

    def preprocessor(self) -> InputPreprocessor:
        """The preprocessor. The first call loads it, and blocks."""
        with self._loading:
            if self._preprocessor is None:
                self._preprocessor = self.settings.load_preprocessor()
            return self._preprocessor

    def pipeline(self) -> Pipeline:
        return pipeline_of(self.preprocessor())

    async def start(self) -> Runner:
        """The runner, once the engine is open. A start that failed is tried again."""
        if self._closing is not None:
            raise EngineError(CLOSED)
        if self._starting is None or (self._starting.done() and self.runner is None):
            self._starting = asyncio.create_task(self._start())
        starting = self._starting
        if starting.get_loop() is not asyncio.get_running_loop():
            raise EngineError(
                "this bridge was started on another event loop; open it inside the loop that "
                "uses it, or use Bridge, which has a loop of its own"
            )
        if not starting.done():
            # Unlike awaiting the task, this leaves it running for the others if we are cancelled.
            await asyncio.wait([starting])
        if starting.cancelled():
            raise EngineError(CLOSED)
        return starting.result()

    @asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        """Around a wait for the caller's own code, which closing the bridge must end."""
        if self._closing is not None:
            raise EngineError(CLOSED)
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            if wait.expired():
                raise EngineError(CLOSED) from None
            raise
        finally:
            self._waits.discard(wait)

    async def aclose(self) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        if not self._closing.done():
            await asyncio.shield(self._closing)

    async def _start(self) -> Runner:
        settings = self.settings
        preprocessor = await asyncio.to_thread(self.preprocessor)
        setup = EngineSetup(
            preprocessor=preprocessor,
            loaded_model=pipeline_of(preprocessor).loaded_model,
            dtype=settings.dtype,
            device=settings.device,
            logprobs_mode=settings.logprobs_mode,
            options=settings.engine_options,
        )
        engine = await open_engine(settings.engine, setup)
        try:
            pipeline = pipeline_of(preprocessor)
            self.runner = Runner(pipeline, engine, settings.timeout, settings.logprobs_mode)
        except UnsupportedError:
            await engine.aclose()
            raise
        return self.runner

    async def _close(self) -> None:
        for wait in self._waits:
            wait.reschedule(0)
        if self._starting is not None and not self._starting.done():
            self._starting.cancel()
            await asyncio.wait([self._starting])
        if self.runner is not None:
            await self.runner.aclose()
        elif isinstance(self.settings.engine, Engine):
            await self.settings.engine.aclose()
