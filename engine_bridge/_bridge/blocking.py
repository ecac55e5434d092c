"""`Bridge` and `Session`: the async classes, run on an event loop in a thread of their own."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Sequence
from typing import Concatenate, Generic, ParamSpec, Self, TypeGuard, TypeVar, Unpack

from promptwire.engine_bridge._bridge.async_bridge import AsyncBridge
from promptwire.engine_bridge._bridge.options import BridgeOptions, Model
from promptwire.engine_bridge._protocol import Capabilities
from promptwire.engine_bridge._request import Awaited, PromptOrInputs
from promptwire.engine_bridge._results import Delta
from promptwire.engine_bridge._session import (
    AsyncSession,
    Chunks,
    OnOverflow,
    SessionOptions,
    SessionRecord,
    Transcript,
    check_chunk,
    is_chunks,
)
from promptwire.inputs import ProcessorInputs, SamplingParams, StreamingInput
from promptwire.inputs._system.concurrency import LoopThread
from promptwire.inputs._values import checks_keywords
from promptwire.preprocess import InputPreprocessor
from promptwire.preprocess._prepare import Side

_A = TypeVar("_A")
_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Wrapper(Generic[_A]):
    """An async object, and the event loop that runs it."""

    _async: _A
    _loop: LoopThread


def _blocking(
    method: Callable[Concatenate[_A, _P], Awaited[_T]],
) -> Callable[Concatenate[_Wrapper[_A], _P], _T]:
    """A method with the same arguments and docstring, which waits for the async one."""

    @functools.wraps(method)
    def wait(self: _Wrapper[_A], /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return self._loop.run(method(self._async, *arguments, **keywords))

    return wait


class _AsyncAccess(_Wrapper[AsyncBridge]):
    """What `Bridge` has beyond the methods of `AsyncBridge`: a way to run async code on it."""

    @property
    def async_bridge(self) -> AsyncBridge:
        """The `AsyncBridge` inside. Its coroutines must go through `run` or `iterate`."""
        return self._async

    def run(self, coroutine: Awaited[_T]) -> _T:
        """Run a coroutine on the bridge's event loop, and wait for it. Ctrl-C cancels it."""
        return self._loop.run(coroutine)

    def iterate(self, items: AsyncGenerator[_T, None]) -> Generator[_T, None, None]:
        """Read an async generator on the bridge's event loop. Closing the result closes it."""
        # This frame's `self` keeps the bridge open in `for delta in Bridge(...).generate(...)`.
        yield from self._loop.iterate(items)


@checks_keywords
class Bridge(_AsyncAccess):
    """`AsyncBridge`, blocking: the same options and methods. It starts when it is made.

    It works inside a notebook's running loop, and several threads may share one.
    """

    def __init__(self, model: Model, **options: Unpack[BridgeOptions]) -> None:
        self._async = AsyncBridge(model, **options)
        self._loop = LoopThread()
        # This also runs at exit, and when the bridge is garbage collected unclosed.
        self._close = weakref.finalize(self, self._loop.close, self._async.aclose)
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    start = _blocking(AsyncBridge.start)
    complete = _blocking(AsyncBridge.complete)
    complete_batch = _blocking(AsyncBridge.complete_batch)
    check = _blocking(AsyncBridge.check)
    score = _blocking(AsyncBridge.score)
    embed = _blocking(AsyncBridge.embed)
    loglikelihood = _blocking(AsyncBridge.loglikelihood)
    update_weights = _blocking(AsyncBridge.update_weights)
    sleep = _blocking(AsyncBridge.sleep)
    wake = _blocking(AsyncBridge.wake)
    reset_cache = _blocking(AsyncBridge.reset_cache)

    @property
    def preprocessor(self) -> InputPreprocessor:
        return self._async.preprocessor

    @property
    def options(self) -> BridgeOptions:
        return self._async.options

    @property
    def sampling_params(self) -> SamplingParams | None:
        return self._async.sampling_params

    @property
    def capabilities(self) -> Capabilities:
        return self._async.capabilities

    @property
    def max_model_len(self) -> int:
        return self._async.max_model_len

    @property
    def policy_version(self) -> str | None:
        return self._async.policy_version

    def close(self) -> None:
        """Abort the open requests, and shut the engine down."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(
        self,
        prompt: PromptOrInputs | StreamingInput | Chunks,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Generator[Delta, None, None]:
        """Stream the reply to a prompt, or run a session over an iterable of `StreamingInput`."""
        if _runs_callers_code(prompt):
            session = AsyncSession(self._async._lifecycle, Transcript.empty(), SessionOptions())
            return Session(self, session).generate(
                prompt, params, max_length=max_length, truncate=truncate
            )
        deltas = self._async.generate(prompt, params, max_length=max_length, truncate=truncate)
        return self.iterate(deltas)

    def preprocess(
        self, prompt: PromptOrInputs, *, max_length: int | None = None, truncate: Side | None = None
    ) -> ProcessorInputs:
        """What `bridge.preprocessor.preprocess` gives."""
        return self.preprocessor.preprocess(prompt, max_length=max_length, truncate=truncate)

    def session(
        self,
        cache_salt: str | None = None,
        *,
        pin: bool = False,
        seed: int | None = None,
        on_overflow: OnOverflow = "error",
    ) -> Session:
        """A new session; see `AsyncBridge.session`."""
        return Session(
            self, self._async.session(cache_salt, pin=pin, seed=seed, on_overflow=on_overflow)
        )

    def load_session(self, path: str | os.PathLike[str], *, pin: bool = False) -> Session:
        """Continue a session that `session.save` wrote; see `AsyncBridge.load_session`."""
        return Session(self, self.run(self._async.load_session(path, pin=pin)))


@checks_keywords
class Session(SessionRecord, _Wrapper[AsyncSession]):
    """`AsyncSession`, blocking. Get one from `Bridge.session()`."""

    def __init__(self, bridge: Bridge, session: AsyncSession) -> None:
        self._bridge, self._loop = bridge, bridge._loop
        self._async, self._state = session, session._state

    complete = _blocking(AsyncSession.complete)
    check = _blocking(AsyncSession.check)
    resume = _blocking(AsyncSession.resume)

    def generate(
        self,
        prompt: PromptOrInputs | StreamingInput | Chunks,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Generator[Delta, None, None]:
        """Stream one turn, or a turn for each `StreamingInput` of an iterable."""

        def stream(
            source: PromptOrInputs | StreamingInput | Chunks,
        ) -> Generator[Delta, None, None]:
            deltas = self._async.generate(source, params, max_length=max_length, truncate=truncate)
            return self._bridge.iterate(deltas)

        def pull(chunks: Iterable[object]) -> Generator[Delta, None, None]:
            # This runs on the caller's thread, where a generator may block or call the bridge.
            iterator = iter(chunks)
            try:
                for index, chunk in enumerate(iterator):
                    yield from stream(check_chunk(chunk, index))
            finally:
                if hasattr(iterator, "close"):
                    iterator.close()

        return pull(prompt) if _runs_callers_code(prompt) else stream(prompt)

    def interrupt(self) -> None:
        """End the running turn, and keep its ids so far. Any thread may call this."""

        async def interrupt() -> None:
            self._async.interrupt()

        self._loop.run(interrupt())

    def fork(self, turns: int | None = None) -> Session:
        """A branch of this session; see `AsyncSession.fork`."""
        return Session(self._bridge, self._async.fork(turns))

    def close(self) -> None:
        """Abort an open turn, and free what the engine keeps. The session's record stays."""
        if self._bridge._close.alive:
            self._loop.run(self._async.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _runs_callers_code(value: object) -> TypeGuard[Iterable[StreamingInput]]:
    """Whether taking the next chunk from a value runs blocking code of the caller's."""
    return is_chunks(value) and not isinstance(value, Sequence | AsyncIterable)
