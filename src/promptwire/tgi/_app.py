"""TGI's routes."""

import asyncio
import hmac
import importlib.metadata
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import cached_property
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs._values import check_name
from promptwire.tgi._health import Health
from promptwire.tgi._http import (
    EventStream,
    Refusal,
    as_refusal,
    json_response,
    read_bytes,
    unless_hung_up,
)
from promptwire.tgi._limits import RequestLimits
from promptwire.tgi._metrics import Metrics
from promptwire.tgi._offsets import OffsetTokenizer
from promptwire.tgi._request import read_body, read_request
from promptwire.tgi._service import Service
from promptwire.tgi._shapes import GenerateResponse, StreamResponse


class Routes:
    """One server's state, and its `app`."""

    def __init__(
        self,
        bridge: AsyncBridge,
        limits: RequestLimits,
        adapters: Mapping[str, str],
        api_key: str | None,
    ) -> None:
        self._bridge = bridge
        self._limits = limits
        self._adapters = dict(adapters)
        self._api_key = None if api_key is None else check_name(api_key, "the API key").encode()
        self._running = 0
        self._health = Health(bridge)
        self._metrics = Metrics()
        self._metrics.running.set_function(lambda: self._running)

        self.app = FastAPI(
            lifespan=self._lifespan,
            openapi_url=None,
            exception_handlers={HTTPException: _no_such_route},
        )
        for method, path, endpoint in (
            ("POST", "/", self._generate_either),
            ("POST", "/generate", self._generate),
            ("POST", "/generate_stream", self._generate_stream),
            ("POST", "/tokenize", self._tokenize),
            ("GET", "/info", self._info),
            ("GET", "/health", self._is_healthy),
            ("GET", "/metrics", self._scrape),
        ):
            self.app.add_api_route(path, endpoint, methods=[method])

    async def start(self) -> None:
        """Start the bridge, and fail now on a default or an adapter that it would refuse."""
        service = await self._started()
        for adapter_id in (None, *self._adapters):
            sample = {"inputs": "a", "parameters": {"adapter_id": adapter_id}}
            job = await service.prepare(read_request(sample, self._limits))
            await self._bridge.complete(
                job.inputs, job.sequences[0].replace(max_tokens=1, min_tokens=0)
            )

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        async with aclosing(self._bridge):
            await self.start()
            yield

    async def _started(self) -> Service:
        # An app that is mounted in another gets no lifespan events.
        await self._bridge.start()
        return self._service

    @cached_property
    def _service(self) -> Service:
        return Service(self._bridge, self._limits, self._adapters, self._health.saw_token)

    @cached_property
    def _offsets(self) -> OffsetTokenizer:
        return OffsetTokenizer(self._service.tokenizer)

    async def _generate_either(self, request: Request) -> Response:
        return await self._answer(request, stream=None)

    async def _generate(self, request: Request) -> Response:
        return await self._answer(request, stream=False)

    async def _generate_stream(self, request: Request) -> Response:
        return await self._answer(request, stream=True)

    async def _answer(self, request: Request, *, stream: bool | None) -> Response:
        self._metrics.requests.inc()
        try:
            body = await self._body(request)
            if stream or (stream is None and body.get("stream") is True):
                return EventStream(self._events(body), self._failed)
            response = await unless_hung_up(request.receive, self._whole(body))
        except Exception as error:
            return self._failed(error).response()
        return json_response([response] if stream is None else response)

    async def _whole(self, body: Mapping[str, Any]) -> GenerateResponse:
        start = time.monotonic()
        with self._slot():
            service = await self._started()
            job = await service.prepare(read_request(body, self._limits, stream=False))
            response, count = await service.complete(job)
        self._metrics.record_success(time.monotonic() - start, job.input_length, count)
        return response

    async def _events(self, body: Mapping[str, Any]) -> AsyncGenerator[StreamResponse, None]:
        start = time.monotonic()
        with self._slot():
            service = await self._started()
            job = await service.prepare(read_request(body, self._limits, stream=True))
            async with aclosing(service.stream(job)) as events:
                async for last in events:
                    if last["generated_text"] is None:
                        yield last
        # The slot is free before a client that has the last event can send its next request.
        self._metrics.record_success(time.monotonic() - start, job.input_length, last["index"])
        yield last

    async def _tokenize(self, request: Request) -> Response:
        try:
            asked = read_request(await self._body(request), self._limits)
            if not hasattr((await self._started()).tokenizer.reference, "backend_tokenizer"):
                raise Refusal(404, "no fast tokenizer", "No fast tokenizer available")
            with self._slot():
                return await asyncio.to_thread(
                    lambda: json_response(
                        self._offsets.tokens(asked.inputs, asked.parameters.truncate)
                    )
                )
        except Exception as error:
            return as_refusal(error).response()

    async def _info(self) -> Response:
        service = await self._started()
        task = "text2text-generation" if service.model.is_encoder_decoder else "text-generation"
        return json_response(
            {
                "model_id": service.model.name,
                "model_sha": None,
                "model_pipeline_tag": task,
                "max_concurrent_requests": self._limits.max_concurrent_requests,
                "max_best_of": self._limits.max_best_of,
                "max_stop_sequences": self._limits.max_stop_sequences,
                "max_input_tokens": service.max_input_tokens,
                "max_total_tokens": service.max_total_tokens,
                "validation_workers": 1,
                "max_client_batch_size": 1,
                "router": "promptwire",
                "version": importlib.metadata.version("promptwire"),
                "sha": None,
                "docker_label": None,
            }
        )

    async def _is_healthy(self) -> Response:
        if await self._health.is_good():
            return Response()
        return Refusal(503, "healthcheck", "unhealthy").response()

    async def _scrape(self) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def _body(self, request: Request) -> Mapping[str, Any]:
        if self._api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            # Starlette reads a header's bytes as Latin-1.
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key)
            if not (matches and scheme.lower() == "bearer"):
                raise Refusal(401, "unauthorized", "Send the API key as Authorization: Bearer KEY")
        return read_body(await read_bytes(request, self._limits.payload_limit))

    @contextmanager
    def _slot(self) -> Iterator[None]:
        if self._running >= self._limits.max_concurrent_requests:
            raise Refusal(429, "overloaded", "Model is overloaded")
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def _failed(self, error: Exception) -> Refusal:
        refusal = as_refusal(error)
        self._metrics.failures.labels(refusal.kind).inc()
        if refusal.kind == "generation":
            self._health.saw_failure()
        return refusal


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    return Refusal(error.status_code, "route", error.detail).response(error.headers)
