"""The public calls. Neither loads FastAPI until a server is asked for."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, Any, overload

from promptwire.engine_bridge import AsyncBridge, Bridge
from promptwire.inputs import InputError
from promptwire.inputs._system import needs_extra
from promptwire.inputs._values import describe
from promptwire.tgi._limits import RequestLimits
from promptwire.tgi._request import read_request
from promptwire.tgi._service import Service
from promptwire.tgi._shapes import GenerateResponse, StreamResponse

if TYPE_CHECKING:
    from fastapi import FastAPI


@overload
def text_generation(
    bridge: Bridge,
    request: Mapping[str, Any],
    *,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
) -> GenerateResponse | Generator[StreamResponse, None, None]: ...
@overload
def text_generation(
    bridge: AsyncBridge,
    request: Mapping[str, Any],
    *,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
) -> Coroutine[Any, Any, GenerateResponse | AsyncGenerator[StreamResponse, None]]: ...
def text_generation(
    bridge: Bridge | AsyncBridge,
    request: Mapping[str, Any],
    *,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
) -> object:
    """Answer a TGI request with no server. With an `AsyncBridge`, await the call.

    `request` is TGI's JSON as a dict, or a `huggingface_hub.TextGenerationInput`. The answer is
    TGI's response, or with `"stream": True` a generator of its events. `adapters` maps each
    `adapter_id` that a request may name to a LoRA adapter. Failures raise promptwire's errors.
    """
    if isinstance(bridge, AsyncBridge):
        return _answer(bridge, request, limits or RequestLimits(), adapters or {})
    if not isinstance(bridge, Bridge):
        raise InputError(f"bridge must be a Bridge or an AsyncBridge, not {describe(bridge)}")
    answer = bridge.run(
        _answer(bridge.async_bridge, request, limits or RequestLimits(), adapters or {})
    )
    return bridge.iterate(answer) if isinstance(answer, AsyncGenerator) else answer


def create_app(
    bridge: AsyncBridge,
    *,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
    api_key: str | None = None,
) -> FastAPI:
    """TGI's routes as an ASGI app. It starts the bridge when needed, and closes it at shutdown."""
    if not isinstance(bridge, AsyncBridge):
        raise InputError(f"bridge must be an AsyncBridge, not {describe(bridge)}")
    with needs_extra("serve", "The TGI server"):
        from promptwire.tgi._app import Routes

    return Routes(bridge, limits or RequestLimits(), adapters or {}, api_key).app


async def _answer(
    bridge: AsyncBridge, value: object, limits: RequestLimits, adapters: Mapping[str, str]
) -> GenerateResponse | AsyncGenerator[StreamResponse, None]:
    request = read_request(value, limits)
    await bridge.start()
    service = Service(bridge, limits, adapters)
    job = await service.prepare(request)
    if request.stream:
        return service.stream(job)
    response, _ = await service.complete(job)
    return response
