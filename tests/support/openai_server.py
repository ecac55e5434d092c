"""OpenAI's routes on a scripted engine, and a model whose template has reasoning and tools."""

import json
from contextlib import asynccontextmanager

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from promptwire import AsyncBridge
from promptwire.server import serve
from promptwire.testing import ScriptedEngine

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Add two numbers.",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
            },
        },
    }
]


def call_text(**arguments):
    """A call to `add`, as Qwen3 writes it."""
    return f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': arguments})}\n</tool_call>"


def thinking(reasoning, rest):
    return f"<think>\n{reasoning}\n</think>\n\n{rest}"


def client_for(url, api_key="unused"):
    http = DefaultAsyncHttpxClient(trust_env=False)
    return AsyncOpenAI(base_url=url, api_key=api_key, max_retries=0, http_client=http)


@asynccontextmanager
async def serve_openai(pre, replies, **options):
    """The server, with its `client`, `bridge` and `engine`, and `chat(messages, **fields)`."""
    engine = ScriptedEngine(replies)
    async with (
        AsyncBridge(pre, engine=engine) as bridge,
        serve(bridge, **options) as server,
        client_for(server.url, options.get("api_key", "unused")) as client,
    ):

        async def chat(messages, **fields):
            return await client.chat.completions.create(
                **{"model": "any", "messages": messages} | fields
            )

        server.client, server.bridge, server.engine, server.chat = client, bridge, engine, chat
        yield server
