"""OpenAI's routes."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import cached_property, partial

from fastapi import Request, Response

from promptwire.inputs import ContextLengthError
from promptwire.inputs._system.concurrency import all_or_none, off_loop
from promptwire.server._http import EventStream, HttpError, Server, json_response, unless_hung_up
from promptwire.server._openai import ChunkWriter, OpenAIRequest, error_body, response_body
from promptwire.server._recording import Recorder
from promptwire.server._service import Call, Service, prompt_ids
from promptwire.server._streams import merged

# OpenAI's statuses for an invalid request and for a failed engine, in place of TGI's.
_STATUSES = {422: 400, 424: 500}
_CODES = {"unauthorized": "invalid_api_key"}


class Routes:
    """The handlers of OpenAI's routes. Creating it adds them to the server."""

    def __init__(
        self, server: Server, adapters: Mapping[str, str], recorder: Recorder | None
    ) -> None:
        self._server, self._adapters, self._recorder = server, dict(adapters), recorder
        self._created = int(time.time())
        server.startup_checks.append(self._check_settings)
        for path, is_chat in (("/v1/chat/completions", True), ("/v1/completions", False)):
            server.app.add_api_route(path, partial(self._generate, is_chat), methods=["POST"])
        server.app.add_api_route("/v1/models", self._models)
        server.app.add_api_route("/v1/models/{name:path}", self._models)

    async def _check_settings(self) -> None:
        await self._started_service()
        if self._recorder is not None:
            await self._recorder.check_model()

    async def _started_service(self) -> Service:
        # An app that is mounted in another gets no lifespan events.
        await self._server.bridge.start()
        return self._service

    @cached_property
    def _service(self) -> Service:
        return Service(self._server.bridge, self._server.limits, self._adapters, self._recorder)

    async def _generate(self, is_chat: bool, request: Request) -> Response:
        self._server.metrics.requests.inc()
        try:
            body = await self._server.read_body(request)
            if body.get("stream") is not True:
                return await unless_hung_up(request.receive, self._complete(request, body, is_chat))
            events = self._events(request, body, is_chat)
            # The response starts after the first chunk, so that a refusal gets its own status.
            first = await unless_hung_up(request.receive, events.__anext__())
            return EventStream(events, self._error_event, first=[first], last="[DONE]")
        except Exception as error:
            return _error_response(self._server.record_failure(error), error)

    def _error_event(self, error: Exception) -> object:
        return _error_body(self._server.record_failure(error), error)

    @asynccontextmanager
    async def _admitted(
        self, http: Request, body: object, is_chat: bool
    ) -> AsyncIterator[tuple[OpenAIRequest, list[Call]]]:
        """Take a slot, and make every check of a request. Its calls run in the block."""
        async with AsyncExitStack() as stack:
            stack.enter_context(self._server.slot())
            service = await self._started_service()
            async with self._server.preparing(http):
                request = await service.read(body, is_chat=is_chat)
                calls = await stack.enter_async_context(service.calls(request, http.client))
            yield request, calls

    async def _complete(self, http: Request, body: object, is_chat: bool) -> Response:
        start, server = time.monotonic(), self._server
        async with self._admitted(http, body, is_chat) as (request, calls):
            results = await all_or_none(call.complete() for call in calls)
            server.health.saw_token()
            arguments = (
                request,
                results,
                server.bridge.preprocessor,
                self._service.model_of(request),
            )
            response = await off_loop(lambda: json_response(response_body(*arguments)))
        generated = sum(len(output.token_ids) for result in results for output in result.outputs)
        server.metrics.record_success(start, sum(map(len, prompt_ids(calls))), generated)
        return response

    async def _events(
        self, http: Request, body: object, is_chat: bool
    ) -> AsyncGenerator[object, None]:
        start, server = time.monotonic(), self._server
        async with self._admitted(http, body, is_chat) as (request, calls):
            ids, model = prompt_ids(calls), self._service.model_of(request)
            writer = ChunkWriter(request, ids, server.bridge.preprocessor, model)
            async with aclosing(merged([call.generate() for call in calls])) as deltas:
                async for prompt, delta in deltas:
                    server.health.saw_token()
                    for chunk in writer.chunks(prompt, delta):
                        yield chunk
        server.metrics.record_success(start, sum(map(len, ids)), writer.completion_tokens)
        if request.include_usage:
            yield writer.usage_chunk()

    async def _models(self, request: Request) -> Response:
        try:
            self._server.check_key(request)
            service = await self._started_service()
        except Exception as error:
            return _error_response(HttpError.from_exception(error), error)
        shared = {
            "object": "model",
            "created": self._created,
            "owned_by": "promptwire",
            "max_model_len": service.token_limits.max_total_tokens,
        }
        cards = {name: {"id": name, **shared} for name in service.models}
        if (name := request.path_params.get("name")) is None:
            return json_response({"object": "list", "data": list(cards.values())})
        if name in cards:
            return json_response(cards[name])
        message = f"there is no model {name[:200]!r}; /v1/models lists them"
        return json_response(error_body(404, message, "model_not_found"), 404)


def _error_body(failure: HttpError, cause: Exception) -> object:
    is_too_long = isinstance(cause, ContextLengthError)
    code = "context_length_exceeded" if is_too_long else _CODES.get(failure.kind)
    return error_body(_STATUSES.get(failure.status, failure.status), str(failure), code)


def _error_response(failure: HttpError, cause: Exception) -> Response:
    return json_response(_error_body(failure, cause), _STATUSES.get(failure.status, failure.status))
