"""`AsyncBridge`: prompts in, text out, on any engine."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, Self, Unpack

from promptwire.engine_bridge._bridge.lifecycle import Launcher
from promptwire.engine_bridge._bridge.options import BridgeOptions, Model
from promptwire.engine_bridge._bridge.score_and_embed import embed, read_embed, read_pairs, score
from promptwire.engine_bridge._protocol import Capabilities
from promptwire.engine_bridge._request import (
    Call,
    CallReader,
    Chunks,
    Request,
    defer_error,
    with_language,
)
from promptwire.engine_bridge._results import Delta, Result
from promptwire.engine_bridge._session import (
    AsyncSession,
    SessionHost,
    Transcript,
    TurnCalls,
    check_session,
    is_chunks,
)
from promptwire.inputs import EngineError, ProcessorInputs, SamplingParams, StreamingInput, TokenIds
from promptwire.inputs._system import Tensor
from promptwire.inputs._system.concurrency import all_or_none, off_loop
from promptwire.inputs._values import check_bool, check_name, checks_keywords
from promptwire.preprocess import InputPreprocessor
from promptwire.preprocess._prepare import Context, Side

# Enough to keep any engine's batch full, without a task for each of a million prompts.
_BATCH_IN_FLIGHT = 1024


@checks_keywords
class AsyncBridge:
    """Runs prompts on an engine. It starts at `async with` or at first use.

    Each method copies what it is given when it is called, and raises when it is awaited.

    Args:
        model: A hub name, a folder, a loaded model, or an `InputPreprocessor`.
        engine: `"auto"`, `"transformers"`, `"vllm"`, a server's URL, a list of URLs, or an
            `Engine`, which the bridge then owns and closes.
        dtype: `"auto"`, `"float32"`, `"float16"` or `"bfloat16"`.
        device: Where the embedded engine runs. By default it takes CUDA, then MPS, then the CPU.
        engine_options: Passed to the engine, which applies each or refuses it by name.
        sampling_params: Used for a call that has none of its own.
        timeout: Seconds that one request may take before it is aborted.

    Any other option is one of `InputPreprocessor.from_pretrained`.
    """

    def __init__(self, model: Model, **options: Unpack[BridgeOptions]) -> None:
        self._options = options
        self._launcher = launcher = Launcher(model, options)
        self._reader = CallReader(launcher.limits, launcher.sampling_params or SamplingParams())
        self._host = SessionHost(self._reader, launcher.runtime, launcher.pipeline)

    @property
    def preprocessor(self) -> InputPreprocessor:
        """The bridge's preprocessor. Before the bridge has started, reading this loads it."""
        return self._launcher.preprocessor()

    @property
    def sampling_params(self) -> SamplingParams | None:
        """The parameters for a call that has none, if the bridge was given any."""
        return self._launcher.sampling_params

    @property
    def capabilities(self) -> Capabilities:
        """What the engine can do with this model."""
        if self._launcher.started is None:
            raise EngineError("the bridge has not started; use `async with`, or await start()")
        return self._launcher.started.capabilities

    @property
    def options(self) -> BridgeOptions:
        """A copy of the options that the bridge was given. They may hold a server's key."""
        return self._options.copy()

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its reply may have together, on this engine."""
        limit = self.preprocessor.model.max_decoder_len
        return min(limit, self.capabilities.max_model_len or limit)

    async def start(self) -> None:
        """Load the preprocessor and open the engine, unless that is done."""
        await self._launcher.runtime()

    async def aclose(self) -> None:
        """Abort the open requests, and shut the engine down."""
        await self._launcher.aclose()

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def generate(
        self,
        prompt: Request | StreamingInput | Chunks,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Stream the reply to a prompt, or run a session over an iterable of `StreamingInput`.

        Closing the stream, or cancelling its reader, aborts the request.
        """
        if is_chunks(prompt):
            session = AsyncSession(self._host, Transcript(Context()), pin=False)
            calls = TurnCalls(self._reader, prompt, params, max_length, truncate)
            return session._generate(calls, then_close=True)
        return self._generate(self._copy(prompt, params, max_length, truncate))

    def complete(
        self,
        prompt: Request | StreamingInput,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Coroutine[Any, Any, Result]:
        """The whole reply to a prompt."""
        return self._complete(self._copy(prompt, params, max_length, truncate))

    def complete_batch(
        self,
        prompts: Iterable[Request],
        params: SamplingParams | Sequence[SamplingParams | None] | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Coroutine[Any, Any, list[Result]]:
        """The replies to many prompts, in order. Every one is checked before any is sent."""
        read = partial(self._reader.read_batch, prompts, params, max_length, truncate)
        return self._complete_batch(defer_error(read))

    def preprocess(
        self, prompt: Request, *, max_length: int | None = None, truncate: Side | None = None
    ) -> Coroutine[Any, Any, ProcessorInputs]:
        """What `bridge.preprocessor.preprocess` gives, without blocking the event loop."""
        return self._preprocess(self._copy(prompt, None, max_length, truncate))

    def check(
        self,
        prompt: Request,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Coroutine[Any, Any, ProcessorInputs]:
        """Make the checks that `complete` makes, send nothing, and give the engine's inputs."""
        return self._check(self._copy(prompt, params, max_length, truncate))

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Coroutine[Any, Any, list[float]]:
        """A cross encoder's raw logit for the query with each document."""
        read = defer_error(partial(read_pairs, query, documents, max_length, truncate))
        return score(self._launcher, read)

    def embed(self, ids_or_text: str | TokenIds) -> Coroutine[Any, Any, Tensor]:
        """The model's input embeddings, `(length, hidden size)`, to use as `prompt_embeds`."""
        read = defer_error(partial(read_embed, ids_or_text, self._reader.limits))
        return embed(self._launcher, read)

    def session(self, cache_salt: str | None = None, *, pin: bool = False) -> AsyncSession:
        """A new session. With `pin`, the engine keeps its KV cache between turns for certain."""
        if cache_salt is not None:
            cache_salt = check_name(cache_salt, "cache_salt")
        return self._session(Transcript(Context(cache_salt=cache_salt)), pin)

    async def load_session(
        self, path: str | os.PathLike[str], *, pin: bool = False
    ) -> AsyncSession:
        """Go on with a session that `session.save` wrote, on any engine with its tokenizer."""
        from promptwire.engine_bridge._session import load_transcript

        runtime = await self._launcher.runtime()
        check_session(runtime, pin=pin)
        transcript = await asyncio.to_thread(
            load_transcript,
            path,
            runtime.pipeline,
            self._reader.limits,
            with_tensors=runtime.with_tensors,
        )
        return self._session(transcript, pin)

    def _session(self, transcript: Transcript, pin: bool) -> AsyncSession:
        check_bool(pin, "pin")
        if self._launcher.started is not None:
            check_session(self._launcher.started, pin=pin)
        return AsyncSession(self._host, transcript, pin=pin)

    def _copy(
        self, prompt: object, params: object, max_length: int | None, truncate: Side | None
    ) -> Callable[[], Call]:
        return defer_error(partial(self._reader.read, prompt, params, max_length, truncate))

    async def _generate(self, read: Callable[[], Call]) -> AsyncGenerator[Delta, None]:
        call = read()
        runtime = await self._launcher.runtime()
        plan = await runtime.prepare(partial(runtime.plan, call))
        async with runtime.stream(await with_language(runtime, plan)) as stream:
            async for delta in stream:
                yield delta

    async def _complete(self, read: Callable[[], Call]) -> Result:
        call = read()
        runtime = await self._launcher.runtime()
        return await runtime.complete(await runtime.prepare(partial(runtime.plan, call)))

    async def _complete_batch(self, read: Callable[[], list[Call]]) -> list[Result]:
        calls = read()
        runtime = await self._launcher.runtime()
        plans = enumerate(await runtime.prepare(lambda: [runtime.plan(call) for call in calls]))
        results: dict[int, Result] = {}

        async def work() -> None:
            for index, plan in plans:
                results[index] = await runtime.complete(plan)

        await all_or_none(work() for _ in calls[:_BATCH_IN_FLIGHT])
        return [results[index] for index in range(len(calls))]

    async def _preprocess(self, read: Callable[[], Call]) -> ProcessorInputs:
        call = read()
        prepared = await off_loop(
            lambda: self._launcher.pipeline().prepare(
                call.prompt, max_length=call.max_length, truncate=call.truncate
            )
        )
        return prepared.inputs

    async def _check(self, read: Callable[[], Call]) -> ProcessorInputs:
        call = read()
        runtime = await self._launcher.runtime()
        return (await runtime.prepare(partial(runtime.plan, call))).inputs
