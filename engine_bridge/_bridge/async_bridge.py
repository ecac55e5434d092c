"""`AsyncBridge`: prompts in, text out, on any engine."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Self, Unpack, cast

from promptwire.engine_bridge._bridge.lifecycle import Lifecycle
from promptwire.engine_bridge._bridge.options import BridgeOptions, Model, Settings
from promptwire.engine_bridge._protocol import (
    Capabilities,
    EmbeddingEngine,
    Feature,
    Likelihood,
    ScoringEngine,
)
from promptwire.engine_bridge._request import (
    Awaited,
    EngineControl,
    PromptOrInputs,
    Runner,
    check_continuations,
    loglikelihood,
    raises_when_awaited,
    require,
)
from promptwire.engine_bridge._results import Delta, Result
from promptwire.engine_bridge._session import (
    AsyncSession,
    Chunks,
    OnOverflow,
    SessionOptions,
    Transcript,
    TurnCalls,
    check_session,
    is_chunks,
    load_session,
    warn_if_no_logprobs,
)
from promptwire.engine_bridge._weights import WeightSource
from promptwire.inputs import (
    EngineError,
    InputError,
    ProcessorInputs,
    SamplingParams,
    StreamingInput,
    TokenIds,
    UnsupportedError,
)
from promptwire.inputs._system import Tensor
from promptwire.inputs._system.concurrency import all_or_none, off_loop
from promptwire.inputs._values import (
    check_ids,
    check_name,
    check_text,
    check_vocabulary,
    checks_keywords,
    describe,
)
from promptwire.preprocess import InputPreprocessor
from promptwire.preprocess._prepare import Side

# Enough to keep any engine's batch full, without a task for each of a million prompts.
_BATCH_IN_FLIGHT = 1024


@checks_keywords
class AsyncBridge:
    """Runs prompts on an engine. It starts at `async with` or at first use.

    Each method copies its arguments when it is called, and raises when it is awaited.

    Args:
        model: A hub name, a folder, a loaded model, or an `InputPreprocessor`.
        engine: `"auto"`, an engine's name, a server's URL, a list of URLs, or an `Engine`, which
            the bridge then owns and closes.
        dtype: `"auto"`, `"float32"`, `"float16"` or `"bfloat16"`.
        device: Where the embedded engine runs. By default it takes CUDA, then MPS, then the CPU.
        engine_options: Passed to the engine, which applies each or refuses it by name.
        sampling_params: Used for a call that has none of its own.
        timeout: Seconds that one request may take before it is aborted.
        logprobs_mode: `"raw"` gives the logprobs of the model's own distribution, and
            `"processed"` those of the distribution that was sampled from.
        **options: Any other option is one of `InputPreprocessor.from_pretrained`.

    Raises:
        InputError: An option is unknown or has a wrong value.
    """

    def __init__(self, model: Model, **options: Unpack[BridgeOptions]) -> None:
        self._lifecycle = Lifecycle(Settings(model, options))
        self._checker = self._lifecycle.checker

    @property
    def preprocessor(self) -> InputPreprocessor:
        """The bridge's preprocessor. Before the bridge has started, reading this loads it."""
        return self._lifecycle.preprocessor()

    @property
    def options(self) -> BridgeOptions:
        """A copy of the options that the bridge was given. They may hold a server's key."""
        return self._lifecycle.settings.given.copy()

    @property
    def sampling_params(self) -> SamplingParams | None:
        """The parameters for a call that has none, if the bridge was given any."""
        return self._lifecycle.settings.sampling_params

    @property
    def capabilities(self) -> Capabilities:
        """What the engine can do with this model. The bridge must have started."""
        return self._started().capabilities

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its reply may have together, on this engine."""
        return self._started().planner.context_limit

    @property
    def policy_version(self) -> str | None:
        """The version of the current weights, or `None` before any `update_weights`."""
        runner = self._lifecycle.runner
        return None if runner is None else runner.control.version

    async def start(self) -> None:
        """Load the preprocessor and open the engine, unless that is done."""
        await self._lifecycle.start()

    async def aclose(self) -> None:
        """Abort the open requests, and shut the engine down."""
        await self._lifecycle.aclose()

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @raises_when_awaited
    def complete(
        self,
        prompt: PromptOrInputs | StreamingInput,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Awaited[Result]:
        """The whole reply to a prompt.

        Args:
            prompt: Any prompt, or inputs that a preprocessor has made.
            params: How to sample. The default is the bridge's `sampling_params`.
            max_length: The most tokens that the prompt may have.
            truncate: The side to cut from a prompt that is too long. Without it, such a prompt
                is refused.

        Raises:
            InputError: The prompt or a parameter is wrong. A `ContextLengthError` says that the
                prompt does not fit.
            UnsupportedError: The engine cannot do what was asked.
            EngineError: The engine failed, the timeout passed, or the bridge is closed.
        """
        call = self._checker.check(prompt, params, max_length, truncate)

        async def run() -> Result:
            runner = await self._lifecycle.start()
            [plan] = await runner.preprocess_and_plan(call)
            stream = await runner.stream(plan)
            return await runner.result(stream.plan, await stream.read_all())

        return run()

    def generate(
        self,
        prompt: PromptOrInputs | StreamingInput | Chunks,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Stream the reply to a prompt, or run a session over an iterable of `StreamingInput`.

        The arguments and errors are those of `complete`. Closing the stream, or cancelling its
        reader, aborts the request.
        """
        calls = TurnCalls(self._lifecycle, prompt, params, max_length, truncate)
        if is_chunks(prompt):
            session = AsyncSession(self._lifecycle, Transcript.empty(), SessionOptions())
            return session._generate(calls, then_close=True)

        async def run() -> AsyncGenerator[Delta, None]:
            call = await anext(calls)
            runner = await self._lifecycle.start()
            [plan] = await runner.preprocess_and_plan(call, streaming=True)
            async with await runner.stream(plan) as stream:
                async for delta in stream:
                    yield delta

        return run()

    @raises_when_awaited
    def complete_batch(
        self,
        prompts: Iterable[PromptOrInputs],
        params: SamplingParams | Sequence[SamplingParams | None] | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Awaited[list[Result]]:
        """The replies to many prompts, in order.

        The arguments and errors are those of `complete`, and `params` may have an item for each
        prompt. Every prompt is checked before any is sent, and one failure aborts the rest.
        """
        calls = self._checker.check_batch(prompts, params, max_length, truncate)
        results: dict[int, Result] = {}

        async def run() -> list[Result]:
            runner = await self._lifecycle.start()
            plans = enumerate(await runner.preprocess_and_plan(*calls))

            async def take_plans() -> None:
                for index, plan in plans:
                    stream = await runner.stream(plan)
                    results[index] = await runner.result(stream.plan, await stream.read_all())

            await all_or_none(take_plans() for _ in calls[:_BATCH_IN_FLIGHT])
            return [results[index] for index in range(len(calls))]

        return run()

    @raises_when_awaited
    def preprocess(
        self, prompt: PromptOrInputs, *, max_length: int | None = None, truncate: Side | None = None
    ) -> Awaited[ProcessorInputs]:
        """What `bridge.preprocessor.preprocess` gives, without blocking the event loop."""
        checked = self._checker.check(prompt, None, max_length, truncate).prompt

        def run() -> ProcessorInputs:
            pipeline = self._lifecycle.pipeline()
            return pipeline.prepare(checked, max_length=max_length, truncate=truncate).inputs

        return off_loop(run)

    @raises_when_awaited
    def check(
        self,
        prompt: PromptOrInputs,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Awaited[ProcessorInputs]:
        """Make the checks that `complete` makes, send nothing, and return the engine's inputs."""
        call = self._checker.check(prompt, params, max_length, truncate)

        async def run() -> ProcessorInputs:
            runner = await self._lifecycle.start()
            [plan] = await runner.preprocess_and_plan(call)
            return plan.inputs

        return run()

    @raises_when_awaited
    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Awaited[list[float]]:
        """A cross encoder's raw logit for the query with each document.

        `max_length` and `truncate` apply to each pair.

        Raises:
            InputError: An argument is no text, or a pair is too long.
            UnsupportedError: The model is no cross encoder, or the engine cannot score.
        """
        if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
            raise InputError(f"documents must be a list of strings, not {describe(documents)}")
        copied = list(documents)

        async def run() -> list[float]:
            runner = await self._lifecycle.start()
            model = runner.pipeline.model
            if model.task != "score":
                raise UnsupportedError(
                    f"{model.name or 'this model'} is no cross encoder, so it cannot score"
                )
            require(runner.capabilities, "score")
            pair = self.preprocessor.preprocess_pairs
            pairs = await off_loop(pair, query, copied, max_length=max_length, truncate=truncate)
            engine = cast(ScoringEngine, runner.engine)
            return await runner.call_engine(engine.score, pairs) if pairs else []

        return run()

    @raises_when_awaited
    def embed(self, ids_or_text: str | TokenIds) -> Awaited[Tensor]:
        """The model's input embeddings, `(length, hidden size)`, to use as `prompt_embeds`.

        Raises:
            InputError: There are no ids, or one is outside the vocabulary.
            UnsupportedError: The engine cannot embed.
        """
        given: str | list[int]
        if isinstance(ids_or_text, str):
            given = check_text(ids_or_text, "the text to embed", self._checker.limits)
        else:
            given = check_ids(ids_or_text, "ids", self._checker.limits)

        async def run() -> Tensor:
            runner = await self._lifecycle.start()
            require(runner.capabilities, "embed")
            ids = (
                await off_loop(self.preprocessor.token_ids, given)
                if isinstance(given, str)
                else given
            )
            if not ids:
                raise InputError("ids is empty; there is nothing to embed")
            check_vocabulary(ids, "ids", runner.pipeline.model.vocab_size)
            return await runner.call_engine(cast(EmbeddingEngine, runner.engine).embed, ids)

        return run()

    @raises_when_awaited
    def loglikelihood(
        self,
        context: PromptOrInputs,
        continuations: Iterable[str | TokenIds],
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Awaited[list[Likelihood]]:
        """How likely the model finds each continuation after a context.

        Args:
            context: Any prompt. For a chat, the continuations begin the assistant's reply.
            continuations: Texts or lists of ids. A text is tokenized by itself, as a session's
                chunk is, so it needs its own leading space.
            max_length: The most tokens that the context may have.
            truncate: The side to cut from a context that leaves no room for a continuation.

        Raises:
            InputError: A continuation is empty, or does not fit with the context.
            UnsupportedError: The engine gives no logprobs for a prompt.
        """
        call = self._checker.check(context, None, max_length, truncate)
        copied = check_continuations(continuations, self._checker.limits)

        async def run() -> list[Likelihood]:
            return await loglikelihood(await self._lifecycle.start(), call, copied)

        return run()

    async def update_weights(self, source: WeightSource, version: str | None = None) -> None:
        """Give the engine new weights. Running requests wait, and then continue on them.

        The source is read until this returns, and must not change meanwhile. Cancelling the call
        does not stop the update.

        Args:
            source: A module, which DDP, `torch.compile` or peft may wrap; `(name, tensor)` pairs,
                which may be only some of the weights; or a checkpoint's folder.
            version: The label that each id sampled from now on records. By default the updates
                are numbered, from `"1"`.

        Raises:
            InputError: A name or a shape is wrong. Nothing has changed.
            UnsupportedError: The engine cannot load this kind of source. Nothing has changed.
            EngineError: The update failed. If that was midway, the bridge refuses every request
                until an update succeeds.
        """
        label = None if version is None else check_name(version, "version")
        await (await self._control("update_weights")).update_weights(source, label)

    async def sleep(self) -> None:
        """Let the running requests end, then free the device's memory for a trainer.

        Until `wake`, a request raises `EngineError`. `update_weights` still works.
        """
        await (await self._control("sleep")).set_asleep(True)

    async def wake(self) -> None:
        """Take requests again after `sleep`. On a bridge that is awake, this does nothing."""
        await (await self._control("sleep")).set_asleep(False)

    async def reset_cache(self) -> None:
        """Let the running requests end, then empty the engine's prefix cache."""
        await (await self._control("reset_cache")).reset_cache()

    def session(
        self,
        cache_salt: str | None = None,
        *,
        pin: bool = False,
        seed: int | None = None,
        on_overflow: OnOverflow = "error",
    ) -> AsyncSession:
        """A new session.

        Args:
            cache_salt: Keeps the session's caches apart from those of every other salt.
            pin: Have the engine keep the session's KV cache between turns.
            seed: Gives each turn and each fork a seed of its own, so that they draw different
                noise and the whole tree of forks repeats. A turn's own seed is mixed in.
            on_overflow: What a turn does that would not fit: `"error"` raises
                `ContextLengthError`, and `"drop_oldest_turns"` starts a new segment.

        Raises:
            UnsupportedError: The model has an encoder, or the engine cannot pin.
        """
        if cache_salt is not None:
            cache_salt = check_name(cache_salt, "cache_salt")
        return self._session(Transcript.empty(cache_salt), SessionOptions(pin, seed, on_overflow))

    async def load_session(
        self, path: str | os.PathLike[str], *, pin: bool = False
    ) -> AsyncSession:
        """Continue a session that `session.save` wrote, on any engine with its tokenizer.

        Raises:
            InputError: The file is no saved session, or was saved with another tokenizer.
        """
        runner = await self._lifecycle.start()
        check_session(runner, pin=pin)
        with_tensors = runner.planner.with_tensors
        transcript, options = await off_loop(load_session, path, runner.pipeline, with_tensors)
        return self._session(transcript, dataclasses.replace(options, pin=pin))

    def _session(self, transcript: Transcript, options: SessionOptions) -> AsyncSession:
        session = AsyncSession(self._lifecycle, transcript, options)
        if (runner := self._lifecycle.runner) is None:
            session._state.warns_at_start = True
        else:
            check_session(runner, pin=options.pin)
            warn_if_no_logprobs(runner)
        return session

    async def _control(self, feature: Feature) -> EngineControl:
        runner = await self._lifecycle.start()
        require(runner.capabilities, feature)
        return runner.control

    def _started(self) -> Runner:
        if self._lifecycle.runner is None:
            raise EngineError("the bridge has not started; use `async with`, or await start()")
        return self._lifecycle.runner
