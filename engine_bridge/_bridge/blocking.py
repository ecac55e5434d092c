"""`Bridge` and `Session`: the async classes, run on a loop of their own."""

from __future__ import annotations

import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Coroutine, Generator, Iterable, Sequence
from typing import Self, TypeGuard, TypeVar, Unpack

from promptwire.engine_bridge._bridge.async_bridge import AsyncBridge
from promptwire.engine_bridge._bridge.options import BridgeOptions, Model
from promptwire.engine_bridge._protocol import Capabilities
from promptwire.engine_bridge._request import Chunks, Request
from promptwire.engine_bridge._results import Delta, Result
from promptwire.engine_bridge._session import AsyncSession, Turn, check_chunk, is_chunks
from promptwire.inputs import (
    DecoderOnlyInputs,
    ProcessorInputs,
    SamplingParams,
    StreamingInput,
    TokenIds,
)
from promptwire.inputs._system import Tensor
from promptwire.inputs._system.concurrency import LoopThread
from promptwire.inputs._values import checks_keywords
from promptwire.preprocess import InputPreprocessor
from promptwire.preprocess._prepare import Side

_T = TypeVar("_T")


@checks_keywords
class Bridge:
    """`AsyncBridge`, blocking: the same options and methods. It starts when it is made.

    It works inside a notebook's running loop, and several threads may share one.
    """

    def __init__(self, model: Model, **options: Unpack[BridgeOptions]) -> None:
        self._async = AsyncBridge(model, **options)
        self._loop = LoopThread()
        # This also runs at exit, and when the bridge is dropped unclosed.
        self._close = weakref.finalize(self, self._loop.close, self._async.aclose)
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    @property
    def preprocessor(self) -> InputPreprocessor:
        return self._async.preprocessor

    @property
    def sampling_params(self) -> SamplingParams | None:
        return self._async.sampling_params

    @property
    def capabilities(self) -> Capabilities:
        return self._async.capabilities

    @property
    def options(self) -> BridgeOptions:
        return self._async.options

    @property
    def max_model_len(self) -> int:
        return self._async.max_model_len

    @property
    def async_bridge(self) -> AsyncBridge:
        """The `AsyncBridge` inside. Its coroutines must go through `run` or `iterate`."""
        return self._async

    def run(self, coroutine: Coroutine[object, None, _T]) -> _T:
        """Run a coroutine on the bridge's event loop and wait for it. Ctrl-C cancels it."""
        return self._loop.run(coroutine)

    def iterate(self, items: AsyncGenerator[_T, None]) -> Generator[_T, None, None]:
        """Read an async generator on the bridge's event loop. Closing the result closes it."""
        # This frame's `self` keeps the bridge open in `for delta in Bridge(...).generate(...)`.
        yield from self._loop.iterate(items)

    def start(self) -> None:
        self._loop.run(self._async.start())

    def close(self) -> None:
        """Abort the open requests, and shut the engine down."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(
        self,
        prompt: Request | StreamingInput | Chunks,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Generator[Delta, None, None]:
        """Stream the reply to a prompt, or run a session over an iterable of `StreamingInput`."""
        if _is_lazy(prompt):
            return self.session().generate(prompt, params, max_length=max_length, truncate=truncate)
        deltas = self._async.generate(prompt, params, max_length=max_length, truncate=truncate)
        return self._holding(self._loop.iterate(deltas))

    def complete(
        self,
        prompt: Request | StreamingInput,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Result:
        """The whole reply to a prompt."""
        return self._loop.run(
            self._async.complete(prompt, params, max_length=max_length, truncate=truncate)
        )

    def complete_batch(
        self,
        prompts: Iterable[Request],
        params: SamplingParams | Sequence[SamplingParams | None] | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> list[Result]:
        """The replies to many prompts, in order. Every one is checked before any is sent."""
        return self._loop.run(
            self._async.complete_batch(prompts, params, max_length=max_length, truncate=truncate)
        )

    def preprocess(
        self, prompt: Request, *, max_length: int | None = None, truncate: Side | None = None
    ) -> ProcessorInputs:
        """What `bridge.preprocessor.preprocess` gives."""
        return self.preprocessor.preprocess(prompt, max_length=max_length, truncate=truncate)

    def check(
        self,
        prompt: Request,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> ProcessorInputs:
        """Make the checks that `complete` makes, send nothing, and give the engine's inputs."""
        return self._loop.run(
            self._async.check(prompt, params, max_length=max_length, truncate=truncate)
        )

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> list[float]:
        """A cross encoder's raw logit for the query with each document."""
        return self._loop.run(
            self._async.score(query, documents, max_length=max_length, truncate=truncate)
        )

    def embed(self, ids_or_text: str | TokenIds) -> Tensor:
        """The model's input embeddings, `(length, hidden size)`, to use as `prompt_embeds`."""
        return self._loop.run(self._async.embed(ids_or_text))

    def session(self, cache_salt: str | None = None, *, pin: bool = False) -> Session:
        """A new session. With `pin`, the engine keeps its KV cache between turns for certain."""
        return Session(self, self._async.session(cache_salt, pin=pin))

    def load_session(self, path: str | os.PathLike[str], *, pin: bool = False) -> Session:
        """Go on with a session that `session.save` wrote, on any engine with its tokenizer."""
        return Session(self, self._loop.run(self._async.load_session(path, pin=pin)))

    def _holding(self, deltas: Generator[Delta, None, None]) -> Generator[Delta, None, None]:
        # The frame's `self` keeps the bridge open in `for delta in Bridge(...).generate(...)`.
        yield from deltas


@checks_keywords
class Session:
    """`AsyncSession`, blocking. Get one from `Bridge.session()`."""

    def __init__(self, bridge: Bridge, session: AsyncSession) -> None:
        self._bridge = bridge
        self._async = session

    def generate(
        self,
        prompt: Request | StreamingInput | Chunks,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Generator[Delta, None, None]:
        """Stream one turn, or a turn for each `StreamingInput` of an iterable."""

        def stream(source: Request | StreamingInput | Chunks) -> Generator[Delta, None, None]:
            deltas = self._async.generate(source, params, max_length=max_length, truncate=truncate)
            return self._bridge._holding(self._bridge._loop.iterate(deltas))

        def pull(chunks: Iterable[object]) -> Generator[Delta, None, None]:
            # On the caller's thread, where a generator may wait for input or call the bridge.
            iterator = iter(chunks)
            try:
                for index, chunk in enumerate(iterator):
                    yield from stream(check_chunk(chunk, index))
            finally:
                if hasattr(iterator, "close"):
                    iterator.close()

        return pull(prompt) if _is_lazy(prompt) else stream(prompt)

    def complete(
        self,
        prompt: Request | StreamingInput,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Result:
        """Run one turn, and give its whole reply."""
        return self._bridge._loop.run(
            self._async.complete(prompt, params, max_length=max_length, truncate=truncate)
        )

    @property
    def inputs(self) -> DecoderOnlyInputs | None:
        return self._async.inputs

    @property
    def token_ids(self) -> list[int]:
        return self._async.token_ids

    @property
    def sampled_mask(self) -> list[bool]:
        return self._async.sampled_mask

    @property
    def logprobs(self) -> list[float]:
        return self._async.logprobs

    @property
    def turns(self) -> list[Turn]:
        return self._async.turns

    @property
    def matches_template(self) -> bool:
        return self._async.matches_template

    def fork(self) -> Session:
        return Session(self._bridge, self._async.fork())

    def save(self, path: str | os.PathLike[str]) -> None:
        self._async.save(path)

    def close(self) -> None:
        """Abort an open turn, and free what the engine keeps. The session's record stays."""
        if self._bridge._close.alive:
            self._bridge._loop.run(self._async.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _is_lazy(value: object) -> TypeGuard[Iterable[StreamingInput]]:
    """Whether pulling a chunk from a value runs the caller's blocking code."""
    return is_chunks(value) and not isinstance(value, Sequence | AsyncIterable)
