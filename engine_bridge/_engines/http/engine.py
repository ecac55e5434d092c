"""The engine over a pool of servers: the bound on concurrency, time-outs, retries and aborts."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Self

import httpx

from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.connect import Server, connect
from promptwire.engine_bridge._engines.http.faults import MalformedReplyError, ServerFault, back_off
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions, checked_urls
from promptwire.engine_bridge._engines.http.pool import Member, Pool
from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, InputError, UnsupportedError
from promptwire.inputs._system import Tensor
from promptwire.preprocess import pipeline_of

logger = logging.getLogger("promptwire")


class _Outputs(asyncio.Queue[EngineOutput | None]):
    """A request's outputs, then `None`. Its size is bounded by the request's `max_tokens`."""

    delivered = 0


class ServerEngine:
    """Each request is read by a task of its own, so that a slow reader holds no place in the
    bound on concurrency, and is not taken for a stalled server."""

    def __init__(
        self,
        pool: Pool,
        model: LocalModel,
        options: ServerOptions,
        capabilities: Capabilities,
        concurrency: int,
    ) -> None:
        self._pool = pool
        self._model = model
        self._options = options
        self._capabilities = capabilities
        self._places = asyncio.Semaphore(options.max_concurrency or concurrency)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    @classmethod
    async def open(cls, urls: Sequence[str], setup: EngineSetup) -> Self:
        roots, options = checked_urls(urls), ServerOptions.from_setup(setup)
        info = setup.preprocessor.model
        if info.is_encoder_decoder or info.task != "generate":
            raise UnsupportedError(
                f"a server takes ids only for a decoder-only model that generates, and "
                f'{info.name!r} is not one; open it with engine="transformers"'
            )
        model = await asyncio.to_thread(LocalModel, pipeline_of(setup.preprocessor))
        clients = await asyncio.to_thread(_clients, roots, options)
        pool = Pool(clients, partial(connect, model=model, options=options))
        try:
            retries = 0
            while True:
                try:
                    return cls(pool, model, options, *await pool.open())
                except ServerFault as fault:
                    await _wait_or_give_up(options, retries, fault)
                    retries += 1
        except BaseException:
            await pool.aclose()
            raise

    @property
    def capabilities(self) -> Capabilities:
        return self._capabilities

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
            await _stop([task])

    async def embed(self, token_ids: Sequence[int]) -> Tensor:
        return await asyncio.to_thread(self._model.embed, token_ids)

    async def release(self, session_id: str) -> None:
        self._pool.release(session_id)

    async def aclose(self) -> None:
        self._closed = True
        try:
            await _stop(list(self._tasks))
        finally:
            await self._pool.aclose()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Else asyncio logs the failure of a request whose reader has left.

    async def _run(self, request: EngineRequest, outputs: _Outputs) -> None:
        tried: set[Member] = set()
        retries = 0
        async with self._places:
            while True:
                try:
                    return await self._try(request, outputs, tried)
                except ServerFault as fault:
                    if outputs.delivered:
                        raise _broken(fault, outputs.delivered) from None
                    # Moving to a server not yet tried costs neither a retry nor a wait.
                    stays = fault.kind == "busy" and request.session_id is not None
                    if stays or not self._pool.has_other(tried):
                        await _wait_or_give_up(self._options, retries, fault)
                        retries += 1
                        tried.clear()
                except InputError as error:
                    if outputs.delivered:
                        raise _broken(error, outputs.delivered) from None
                    raise

    async def _try(self, request: EngineRequest, outputs: _Outputs, tried: set[Member]) -> None:
        member, server = await self._pool.choose(request.session_id, tried)
        tried.add(member)
        member.load += 1
        try:
            await self._read(server, member.client.url, request, outputs)
        except ServerFault as fault:
            if fault.kind == "gone":
                self._pool.mark_down(member, server, fault)
            raise
        finally:
            member.load -= 1

    async def _read(
        self, server: Server, url: str, request: EngineRequest, outputs: _Outputs
    ) -> None:
        seconds = self._options.timeout
        try:
            async with asyncio.timeout(seconds) as deadline:
                async with aclosing(server.generate(request)) as stream:
                    async for output in stream:
                        _check_ending(output, outputs.delivered, request, url)
                        outputs.delivered += len(output.token_ids)
                        outputs.put_nowait(output)
                        if output.finish_reason is not None:
                            return
                        deadline.reschedule(asyncio.get_running_loop().time() + seconds)
        except TimeoutError:
            raise ServerFault(f"{url} sent no token for {seconds:g} s (timeout)") from None
        except MalformedReplyError as error:
            raise ServerFault(f"a reply from {url} is malformed: {error}") from None
        raise ServerFault(f"{url} ended the stream before the end of the reply")


def _clients(urls: Sequence[str], options: ServerOptions) -> list[Client]:
    try:
        tls = httpx.create_ssl_context()
    except OSError as error:
        raise EngineError(f"the TLS certificates cannot be loaded: {error}") from error
    return [Client(url, options, tls) for url in urls]


def _check_ending(output: EngineOutput, before: int, request: EngineRequest, url: str) -> None:
    """A server's own settings can end a reply early, and it does not say so."""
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


def _broken(error: Exception, delivered: int) -> EngineError:
    return EngineError(f"the reply broke off after token {delivered}: {error}")


async def _wait_or_give_up(options: ServerOptions, retries: int, fault: ServerFault) -> None:
    if retries >= options.max_retries:
        raise EngineError(
            f"{fault} (tried {retries + 1} times)" if retries else str(fault)
        ) from None
    delay = back_off(options.retry_delay, retries, fault)
    logger.info("trying again in %.1f s: %s", delay, fault)
    await asyncio.sleep(delay)


async def _stop(tasks: Sequence[asyncio.Task[None]]) -> None:
    """Cancel, and wait for the connections to close. That goes on if the caller is cancelled."""
    if running := [task for task in tasks if not task.done()]:
        for task in running:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(running)
