"""A TGI server on a scripted engine, and a check of JSON against huggingface_hub's TGI types."""

import asyncio
import dataclasses
import json
import types
import typing
from contextlib import asynccontextmanager

import httpx
import uvicorn

from promptwire import AsyncBridge
from promptwire.server._http import bound_socket
from promptwire.testing import ScriptedEngine, ScriptedReply
from promptwire.tgi import create_app

HELLO = {"inputs": "Hello"}
STALL = ScriptedReply("Hi", stall_after=0)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def serve_script(pre, *replies, **options):
    """A client and the engine, which gives `replies` in turn and then always " there"."""
    # The first request is the server's own, at its start.
    script = iter(["Hi", *replies])
    engine = ScriptedEngine(lambda _: next(script, " there"))
    app = create_app(AsyncBridge(pre, engine=engine), **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with bound_socket("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        running = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started or running.done())
        try:
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
                yield client, engine
        finally:
            server.should_exit = True
            await running
    assert engine.closed


def conforms(value, kind, path="response"):
    """Raise unless `value` has every required field of `kind`, no other, and the right types."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if value is not None:
            conforms(value, members[0], path)
    elif origin is typing.Literal:
        assert value in members, path
    elif origin is list:
        assert isinstance(value, list), path
        for i, item in enumerate(value):
            conforms(item, members[0], f"{path}[{i}]")
    elif dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        assert value.keys() <= hints.keys(), path
        for name, hint in hints.items():
            # TGI itself has no logprob for a prompt's first token.
            if not (name == "logprob" and path.endswith("prefill[0]")):
                conforms(value.get(name), hint, f"{path}.{name}")
    else:
        assert type(value) is kind, path
    return value


def events(response):
    """The data of each event in an httpx response that has been read."""
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream")
    assert response.text.endswith("\n\n")
    return [json.loads(event.removeprefix("data:")) for event in response.text.split("\n\n")[:-1]]
