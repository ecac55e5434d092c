"""TGI's routes."""

import asyncio
import importlib.metadata
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import cached_property, partial
from typing import TypeAlias

from fastapi import Request, Response

from promptwire.server import read_chat_request, without_truncation_advice
from promptwire.server._http import EventStream, HttpError, Server, json_response, unless_hung_up
from promptwire.tgi._offsets import OffsetTokenizer, chat_tokens
from promptwire.tgi._request import read_request
from promptwire.tgi._service import Service
from promptwire.tgi._shapes import GenerateResponse, StreamResponse

_Tokenize: TypeAlias = Callable[[object], object]


class Routes:
    """The handlers of TGI's routes. Creating it adds them to the server."""

    def __init__(self, server: Server, adapters: Mapping[str, str]) -> None:
        self._server = server
        self._limits = server.limits
        self._adapters = dict(adapters)
        self._tokenizing = ThreadPoolExecutor(1, "promptwire-tokenize")
        server.startup_checks.append(self._check_defaults)
        for path, stream in (("/", None), ("/generate", False), ("/generate_stream", True)):
            server.app.add_api_route(path, partial(self._generate, stream), methods=["POST"])
        for path, tokenize in (
            ("/tokenize", self._text_tokens),
            ("/chat_tokenize", self._chat_tokens),
        ):
            server.app.add_api_route(path, partial(self._tokenize, tokenize), methods=["POST"])
        server.app.add_api_route("/info", self._info)

    async def _check_defaults(self) -> None:
        """Generate one token with each adapter, so that bad settings fail at startup."""
        for adapter_id in (None, *self._adapters):
            sample = {"inputs": "a", "parameters": {"adapter_id": adapter_id}}
            call = await self._service.prepare(read_request(sample, self._limits))
            params = call.sequences[0].replace(max_tokens=1, min_tokens=0)
            await self._server.bridge.complete(call.inputs, params)

    async def _started_service(self) -> Service:
        # An app that is mounted in another gets no lifespan events.
        await self._server.bridge.start()
        return self._service

    @cached_property
    def _service(self) -> Service:
        server = self._server
        return Service(server.bridge, self._limits, self._adapters, server.health.saw_token)

    @cached_property
    def _offsets(self) -> OffsetTokenizer:
        return OffsetTokenizer(self._service.tokenizer, self._service.token_limits.max_input_tokens)

    async def _generate(self, stream: bool | None, request: Request) -> Response:
        """`stream` is None on the route `/`, where the body decides."""
        self._server.metrics.requests.inc()
        try:
            body = await self._server.read_body(request)
            if stream or (stream is None and body.get("stream") is True):
                return EventStream(self._events(request, body), self._error_event)
            response = await unless_hung_up(request.receive, self._complete(request, body))
        except Exception as error:
            return self._server.record_failure(error).response()
        return json_response([response] if stream is None else response)

    def _error_event(self, error: Exception) -> object:
        return self._server.record_failure(error).body

    async def _complete(self, request: Request, body: object) -> GenerateResponse:
        start = time.monotonic()
        with self._server.slot():
            service = await self._started_service()
            async with self._server.preparing(request):
                call = await service.prepare(read_request(body, self._limits, stream=False))
            response, count = await service.complete(call)
        self._server.metrics.record_success(start, call.input_length, count)
        return response

    async def _events(self, request: Request, body: object) -> AsyncGenerator[StreamResponse, None]:
        start = time.monotonic()
        with self._server.slot():
            service = await self._started_service()
            async with self._server.preparing(request):
                call = await service.prepare(read_request(body, self._limits, stream=True))
            async with aclosing(service.stream(call)) as events:
                async for last in events:
                    if last["generated_text"] is None:
                        yield last
        # The last event is sent after the slot is freed, so that the client's next request fits.
        self._server.metrics.record_success(start, call.input_length, last["index"])
        yield last

    async def _tokenize(self, tokenize: _Tokenize, request: Request) -> Response:
        try:
            body = await self._server.read_body(request)
            await self._server.bridge.start()
            with self._server.slot():
                return await unless_hung_up(request.receive, self._in_turn(tokenize, body))
        except Exception as error:
            return HttpError.from_exception(error).response()

    async def _in_turn(self, tokenize: _Tokenize, body: object) -> Response:
        # One thread does them all, which bounds their memory and leaves generation its threads.
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._tokenizing, lambda: json_response(tokenize(body)))

    def _text_tokens(self, body: object) -> object:
        asked = read_request(body, self._limits)
        if not hasattr(self._service.tokenizer.reference, "backend_tokenizer"):
            raise HttpError(404, "no fast tokenizer", "No fast tokenizer available")
        return self._offsets.tokens(asked.inputs, asked.parameters.truncate)

    def _chat_tokens(self, body: object) -> object:
        preprocessor, service = self._server.bridge.preprocessor, self._service
        (chat,) = read_chat_request(body, None, preprocessor.limits).prompts
        with without_truncation_advice():
            ids = preprocessor.token_ids(chat, max_length=service.token_limits.max_input_tokens)
        return chat_tokens(service.tokenizer, ids)

    async def _info(self) -> Response:
        service = await self._started_service()
        task = "text2text-generation" if service.model.is_encoder_decoder else "text-generation"
        info = {
            "model_id": service.model.name,
            "model_sha": None,
            "model_pipeline_tag": task,
            "max_concurrent_requests": self._limits.max_concurrent_requests,
            "max_best_of": self._limits.max_best_of,
            "max_stop_sequences": self._limits.max_stop_sequences,
            "max_input_tokens": service.token_limits.max_input_tokens,
            "max_total_tokens": service.token_limits.max_total_tokens,
            "validation_workers": 1,
            "max_client_batch_size": 1,
            "router": "promptwire",
            "version": importlib.metadata.version("promptwire"),
            "sha": None,
            "docker_label": None,
        }
        return json_response(info)
