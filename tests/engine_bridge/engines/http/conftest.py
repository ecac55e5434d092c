import functools
import gc
from contextlib import AsyncExitStack

import pytest

from promptwire import AsyncBridge
from support.mock_server import MockServer


@pytest.fixture(autouse=True)
def no_key_from_outside(monkeypatch):
    monkeypatch.delenv("PROMPTWIRE_API_KEY", raising=False)


@pytest.fixture(autouse=True)
def short_garbage_collections():
    """A collection of all that earlier tests have loaded can outlast a timeout in these tests."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def cached_ssl_context():
    import httpx

    return functools.cache(httpx.create_ssl_context)


@pytest.fixture(params=["vllm", "llamacpp"])
def kind(request):
    return request.param


@pytest.fixture
async def serve(reference_tokenizer):
    """Starts a mock server."""
    async with AsyncExitStack() as stack:

        async def start(kind="vllm", *script, tokenizer=reference_tokenizer, **options):
            server = await MockServer(tokenizer, kind, script=script, **options).start()
            stack.push_async_callback(server.kill)
            return server

        yield start


@pytest.fixture
async def connect(pre, serve, monkeypatch, cached_ssl_context):
    """Opens a bridge to servers, which retries without a wait."""
    # Loading the certificates for each bridge would be much of these tests' time.
    monkeypatch.setattr("httpx.create_ssl_context", cached_ssl_context)
    async with AsyncExitStack() as stack:

        async def open_bridge(*servers, **options):
            urls = [getattr(server, "url", server) for server in servers]
            bridge = AsyncBridge(pre, engine=urls, engine_options={"retry_delay": 0} | options)
            return await stack.enter_async_context(bridge)

        yield open_bridge
