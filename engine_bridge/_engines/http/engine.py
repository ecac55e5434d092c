"""The server engine: the concurrency limit, timeouts, retries and cancellation of requests."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Self

from promptwire.engine_bridge._engines.http.control import PoolControl
from promptwire.engine_bridge._engines.http.errors import MalformedReplyError, RetryableError
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions, checked_urls
from promptwire.engine_bridge._engines.http.pool import Member, Pool
from promptwire.engine_bridge._engines.http.retries import wait_or_give_up
from promptwire.engine_bridge._engines.http.servers import Server
from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.shared.grammar import check_grammar
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.engine_bridge._weights import Weights
from promptwire.inputs import EngineError, InputError, UnsupportedError
from promptwire.inputs._system import Tensor
from promptwire.preprocess import pipeline_of


class _Outputs(asyncio.Queue[EngineOutput | None]):
    """A queue of a request's outputs, then `None`. `max_tokens` bounds its size."""

    delivered = 0
    """How many ids have been put in. A request is retried only while this is 0."""

    def add(self, output: EngineOutput, version: str | None) -> None:
        """Record the version now, because the caller may read the ids after a later update."""
        self.delivered += len(output.token_ids)
        versions = [version] * len(output.token_ids)
        self.put_nowait(dataclasses.replace(output, policy_versions=versions))


class ServerEngine:
    """An `Engine` that sends each request to one server of a pool.

    Each reply is read by its own task. So a caller who reads slowly does not count towards the
    concurrency limit, and is not mistaken for a stalled server.
    """

    def __init__(self, pool: Pool, capabilities: Capabilities, concurrency: int) -> None:
        self.capabilities = capabilities
        self._pool = pool
        self._control = PoolControl(pool)
        self._slots = asyncio.Semaphore(pool.options.max_concurrency or concurrency)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    @classmethod
    async def open(cls, setup: EngineSetup) -> Self:
        roots, options = checked_urls(setup.urls), ServerOptions.from_setup(setup)
        info = setup.preprocessor.model
        if info.is_encoder_decoder or info.task != "generate":
            raise UnsupportedError(
                f"a server takes ids only for a decoder-only model that generates, and "
                f'{info.name!r} is not one; open it with engine="transformers"'
            )
        model = await asyncio.to_thread(
            LocalModel, pipeline_of(setup.preprocessor), setup.logprobs_mode
        )
        pool = await asyncio.to_thread(Pool, roots, model, options)
        try:
            return cls(pool, *await pool.open())
        except BaseException:
            await pool.aclose()
            raise

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        if self._closed:
            raise EngineError("the engine is closed")
        outputs = _Outputs()
        task = asyncio.create_task(self._run(request, outputs))
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        task.add_done_callback(lambda _: outputs.put_nowait(None))
        try:
            while (output := await outputs.get()) is not None:
                yield output
            if task.cancelled():
                raise EngineError("the engine was closed during the request")
            task.result()
        finally:
            await _cancel([task])

    async def embed(self, token_ids: Sequence[int]) -> Tensor:
        return await asyncio.to_thread(self._pool.model.embed, token_ids)

    async def check_weights(self, weights: Weights) -> None:
        await self._control.check_weights(weights)

    async def load_weights(self, weights: Weights, version: str) -> None:
        await self._control.load_weights(weights, version)

    async def sleep(self) -> None:
        await self._control.sleep()

    async def wake(self) -> None:
        await self._control.wake()

    async def reset_cache(self) -> None:
        await self._control.reset_cache()

    async def release(self, session_id: str) -> None:
        self._pool.release(session_id)

    async def aclose(self) -> None:
        self._closed = True
        try:
            await _cancel(list(self._tasks))
        finally:
            await self._pool.aclose()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Or asyncio would log the error if the caller has stopped reading.

    async def _run(self, request: EngineRequest, outputs: _Outputs) -> None:
        """Make attempts until one succeeds, or until the request can no longer be retried."""
        if (grammar := request.params.structured_outputs) is not None:
            await check_grammar(grammar, strict=False)
        tried: set[Member] = set()
        retries = 0
        async with self._slots:
            while True:
                try:
                    return await self._attempt(request, outputs, tried)
                except (RetryableError, InputError) as error:
                    # Once a server has begun a reply, only a grammar can still be at fault.
                    if isinstance(error, InputError) and (grammar or not outputs.delivered):
                        raise
                    if outputs.delivered or isinstance(error, InputError):
                        raise EngineError(
                            f"the reply broke off after token {outputs.delivered}: {error}"
                        ) from None
                    # A session waits for its busy server, which has its cache. Any other request
                    # moves to an untried server at once, and that does not count as a retry.
                    stays = error.kind == "busy" and request.session_id is not None
                    if stays or not self._pool.has_other(tried):
                        await wait_or_give_up(self._pool.options, retries, error)
                        retries += 1
                        tried.clear()

    async def _attempt(self, request: EngineRequest, outputs: _Outputs, tried: set[Member]) -> None:
        await self._control.pause.wait()
        member, server = await self._pool.choose(request.session_id, tried)
        tried.add(member)
        member.load += 1
        try:
            await self._read(member, server, request, outputs)
        except RetryableError as error:
            if error.kind == "down":
                self._pool.mark_down(member, server, error)
            raise
        finally:
            member.load -= 1

    async def _read(
        self, member: Member, server: Server, request: EngineRequest, outputs: _Outputs
    ) -> None:
        url, seconds = member.client.url, self._pool.options.timeout
        try:
            async with self._control.pause.timeout(seconds) as restart_timeout:
                await self._control.wait_until_ready(member, server)
                async with aclosing(server.generate(request)) as stream:
                    async for output in stream:
                        _check_ending(output, outputs.delivered, request, url)
                        outputs.add(output, member.version)
                        if output.finish_reason is not None:
                            return
                        restart_timeout()
        except TimeoutError:
            raise RetryableError(f"{url} sent no token for {seconds:g} s (timeout)") from None
        except MalformedReplyError as error:
            raise RetryableError(f"a reply from {url} is malformed: {error}") from None
        raise RetryableError(f"{url} ended the stream before the end of the reply")


def _check_ending(output: EngineOutput, before: int, request: EngineRequest, url: str) -> None:
    """Check that the reply ends where we asked. A server's settings can silently cut it short."""
    ids, stops = output.token_ids, request.params.stop_token_ids
    total = before + len(ids)
    if total > request.max_tokens:
        raise MalformedReplyError("it has more tokens than were asked for")
    if output.finish_reason == "length" and total < request.max_tokens:
        raise EngineError(
            f"{url} cut the reply at {total} of {request.max_tokens} tokens, by a limit of its "
            "own; lower max_tokens, or raise max_new_tokens in the server's generation config"
        )
    if output.finish_reason == "stop" and ids and ids[-1] not in stops:
        raise EngineError(f"{url} ended the reply at id {ids[-1]}, by a stop rule of its own")


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    """Cancel the tasks and wait for them. They finish closing even if the caller is cancelled."""
    if running := [task for task in tasks if not task.done()]:
        for task in running:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(running)
