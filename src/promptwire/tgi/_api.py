"""The public functions of the TGI protocol. FastAPI is imported only to create an app."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, overload

from promptwire.engine_bridge import AsyncBridge, Bridge
from promptwire.inputs import InputError
from promptwire.inputs._system import needs_extra
from promptwire.inputs._values import describe
from promptwire.server import RequestLimits, add_openai_routes
from promptwire.tgi._request import read_request
from promptwire.tgi._service import Service
from promptwire.tgi._shapes import GenerateResponse, StreamResponse

if TYPE_CHECKING:
    from fastapi import FastAPI

    from promptwire.server._http import Server


@overload
def text_generation(
    bridge: Bridge,
    request: Mapping[str, object],
    *,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
) -> GenerateResponse | Generator[StreamResponse, None, None]: ...
@overload
def text_generation(
    bridge: AsyncBridge,
    request: Mapping[str, object],
    *,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
) -> Coroutine[object, None, GenerateResponse | AsyncGenerator[StreamResponse, None]]: ...
def text_generation(
    bridge: Bridge | AsyncBridge,
    request: Mapping[str, object],
    *,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
) -> object:
    """Answer a TGI request with no server. With an `AsyncBridge`, await the call.

    Args:
        bridge: Runs the request.
        request: TGI's JSON as a dict, or a `huggingface_hub.TextGenerationInput`.
        limits: The limits on the request. The defaults are TGI's.
        adapters: Maps each `adapter_id` that the request may name to a LoRA adapter.

    Returns:
        TGI's response, or a generator of its events if the request has `"stream": True`.

    Raises:
        InputError: The request is invalid or exceeds a limit.
        UnsupportedError: The engine cannot apply one of its parameters.
        EngineError: The engine failed.
    """
    limits, adapters = limits or RequestLimits(), adapters or {}
    if isinstance(bridge, AsyncBridge):
        return _answer(bridge, request, limits, adapters)
    if not isinstance(bridge, Bridge):
        raise InputError(f"bridge must be a Bridge or an AsyncBridge, not {describe(bridge)}")
    answer = bridge.run(_answer(bridge.async_bridge, request, limits, adapters))
    return bridge.iterate(answer) if isinstance(answer, AsyncGenerator) else answer


def create_app(
    bridge: AsyncBridge,
    *,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
    api_key: str | None = None,
) -> FastAPI:
    """Create an ASGI app that serves TGI's routes and, as TGI does, OpenAI's.

    Args:
        bridge: Runs the requests. The app starts it when needed, and closes it at shutdown.
        limits: The limits on requests. The defaults are TGI's.
        adapters: Maps each `adapter_id` that a request may name to a LoRA adapter.
        api_key: If given, `/v1/models` and every POST route ask for it as a bearer token.

    Returns:
        A FastAPI app, to run with an ASGI server or to mount in another app.

    Raises:
        InputError: `bridge` is not an `AsyncBridge`, or `api_key` is empty.
        UnsupportedError: The `serve` extra is not installed.
    """
    if not isinstance(bridge, AsyncBridge):
        raise InputError(f"bridge must be an AsyncBridge, not {describe(bridge)}")
    with needs_extra("serve", "The TGI server"):
        from promptwire.server._http import Server

    server = Server(bridge, limits or RequestLimits(), api_key)
    add_routes(server, adapters or {})
    add_openai_routes(server, adapters or {})
    return server.app


def add_routes(server: Server, adapters: Mapping[str, str]) -> None:
    """Add TGI's routes to a server, which may have other protocols' routes too."""
    from promptwire.tgi._routes import Routes

    Routes(server, adapters)


async def _answer(
    bridge: AsyncBridge, value: object, limits: RequestLimits, adapters: Mapping[str, str]
) -> GenerateResponse | AsyncGenerator[StreamResponse, None]:
    request = read_request(value, limits)
    await bridge.start()
    service = Service(bridge, limits, adapters)
    call = await service.prepare(request)
    if request.stream:
        return service.stream(call)
    response, _ = await service.complete(call)
    return response
