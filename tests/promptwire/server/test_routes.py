"""OpenAI's routes, through the `openai` package and huggingface_hub's chat client."""

import asyncio
import json
import signal

import httpx
import openai
import pytest
from huggingface_hub import InferenceClient
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from promptwire import AsyncBridge, Bridge, EngineError, InputError
from promptwire.server import RequestLimits, serve
from promptwire.testing import ScriptedEngine, ScriptedReply
from support.chat_templates import user
from support.openai_server import TOOLS, call_text, client_for, serve_openai, thinking
from support.scripted import until

# The `openai` package marks its method for /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
HI = [user("Hi")]
STALL = ScriptedReply("Hi there", stall_after=1)
either_way = pytest.mark.parametrize("record", [False, True])


@either_way
async def test_a_chat_has_the_templates_ids(pre, reference_tokenizer, record):
    ids = reference_tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    reply = reference_tokenizer.encode("Hello there<|im_end|>")
    extra = {"return_token_ids": True, "cache_salt": "tenant"}
    async with serve_openai(pre, "Hello there", record=record) as server:
        whole = await server.chat(HI, n=2, seed=5, user="u", logprobs=True, extra_body=extra)
        options = {"stream_options": {"include_usage": True}, "extra_body": extra}
        chunks = [chunk async for chunk in await server.chat(HI, n=2, stream=True, **options)]
    ChatCompletion.model_validate(whole.to_dict())
    assert {request.params.seed for request in server.engine.requests[:2]} == {5, 6}
    assert {request.inputs["cache_salt"] for request in server.engine.requests} == {"tenant"}
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == ids
    assert whole.usage == chunks[-1].usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), 2 * len(reply))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    for index, choice in enumerate(whole.choices):
        own = [part for chunk in chunks for part in chunk.choices if part.index == index]
        assert (
            choice.message.content == "".join(p.delta.content or "" for p in own) == "Hello there"
        )
        assert choice.token_ids == [i for part in own[1:] for i in part.token_ids] == reply
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["stop"]
        assert [e.token for e in choice.logprobs.content] == ["Hello", " there", "<|im_end|>"]


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
async def test_reasoning_and_calls_are_alike_whole_and_streamed(qwen, parallel, count):
    reply = thinking("Two sums.", call_text(a=1, b=2) + "\n" + call_text(a=3, b=4))
    fields = {"model": "any", "messages": HI, "tools": TOOLS, "parallel_tool_calls": parallel}
    async with serve_openai(qwen, reply) as server:
        whole = await server.client.chat.completions.create(**fields)
        async with server.client.chat.completions.stream(**fields) as stream:
            streamed = await stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        message = choice.message
        assert (choice.finish_reason, message.content or None) == ("tool_calls", None)
        assert message.reasoning_content == message.reasoning == "Two sums."
        arguments = [json.loads(call.function.arguments) for call in message.tool_calls]
        assert arguments == [{"a": 1, "b": 2}, {"a": 3, "b": 4}][:count]
        assert len({call.id for call in message.tool_calls}) == count


async def test_a_streamed_completion_equals_a_whole_one(pre):
    fields = {"model": "any", "prompt": ["One", "Uno"], "echo": True, "logprobs": 1}
    async with serve_openai(pre, " two three") as server:
        whole = await server.client.completions.create(**fields)
        chunks = [c async for c in await server.client.completions.create(**fields, stream=True)]
    assert [choice.text for choice in whole.choices] == ["One two three", "Uno two three"]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        for name, values in choice.logprobs:
            assert [value for part in own for value in getattr(part.logprobs, name)] == values


@either_way
@pytest.mark.parametrize("stream", [False, True])
async def test_a_bad_request_gets_openais_error_and_fails_alone(pre, stream, record):
    limits = RequestLimits(max_input_tokens=50, max_total_tokens=60)
    replies = [EngineError("out of memory"), "Fine"]
    async with serve_openai(pre, replies, limits=limits, record=record) as server:
        for fields, message, code in (
            ({"temperature": -1}, "temperature", None),
            ({"n": 129}, "129 choices", None),
            ({"stop": list("abcde")}, "5 stop sequences", None),
            ({"logprobs": True, "top_logprobs": 6}, "max_top_n_tokens is 5", None),
            ({"messages": [user("a b " * 20)]}, "at most 50", "context_length_exceeded"),
            ({"messages": [user("1" * 9000)]}, "shorten it$", "context_length_exceeded"),
            ({"max_tokens": 40}, "max_tokens is 40", "context_length_exceeded"),
        ):
            with pytest.raises(openai.BadRequestError, match=message) as caught:
                await server.chat(**{"messages": HI, "stream": stream} | fields)
            assert (caught.value.type, caught.value.code) == ("invalid_request_error", code)
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            await server.chat(HI, stream=stream)
        answer = await server.chat(HI)
    assert answer.choices[0].message.content == "Fine"
    assert answer.usage.prompt_tokens + server.engine.requests[-1].max_tokens == 60


async def test_a_failure_in_a_stream_is_its_last_event(pre):
    async with serve_openai(
        pre, [ScriptedReply("Hi there you", fail_after=2, delay=0.05)]
    ) as server:
        stream = await server.chat(HI, stream=True)
        with pytest.raises(openai.APIError) as caught:
            [chunk async for chunk in stream]
    assert caught.value.body["type"] == "server_error"


async def test_echoed_logprobs_are_bounded(pre):
    async with serve_openai(pre, "Hi") as server:
        with pytest.raises(openai.BadRequestError, match="768,000 logprobs"):
            await server.client.completions.create(
                model="any", prompt=[5] * 1000, n=128, echo=True, logprobs=5, max_tokens=0
            )
    assert not server.engine.requests


async def test_the_key_the_slots_and_the_metrics_cover_these_routes(pre):
    limits = RequestLimits(max_concurrent_requests=1)
    async with (
        serve_openai(pre, [STALL], api_key="sesame", limits=limits) as server,
        client_for(server.url, "wrong") as stranger,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        for request in stranger.models.list(), stranger.completions.create(model="a", prompt="a"):
            with pytest.raises(openai.AuthenticationError) as caught:
                await request
            assert caught.value.code == "invalid_api_key"
        stream = await server.chat(HI, stream=True)
        with pytest.raises(openai.RateLimitError):
            await server.chat(HI)
        await stream.close()
        await until(lambda: server.engine.aborted)
        with pytest.raises(openai.NotFoundError) as caught:
            await server.client.embeddings.create(model="a", input="a")
        assert caught.value.type == "invalid_request_error"
        metrics = (await http.get(server.url.removesuffix("v1") + "metrics")).text
    assert "tgi_request_count 3.0" in metrics


async def test_a_model_is_a_configured_adapter_and_never_a_path(pre):
    async with serve_openai(pre, "Hi", adapters={"polite": "folder"}) as server:
        names = [model.id async for model in server.client.models.list()]
        assert names == [pre.model.name, "polite"]
        assert (await server.client.models.retrieve(names[0])).id == names[0]
        assert [(await server.chat(HI, model=name)).model for name in names] == names
        with pytest.raises(openai.BadRequestError, match="unknown model 'folder'"):
            await server.chat(HI, model="folder")
    assert [request.params.lora_adapter for request in server.engine.requests] == [None, "folder"]


def test_huggingface_hubs_client_talks_to_a_blocking_bridge(qwen):
    engine = ScriptedEngine([call_text(a=1, b=2), "Hello", "{}", "Still open"])
    handler = signal.getsignal(signal.SIGINT)
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
    with Bridge(qwen, engine=engine) as bridge:
        with serve(bridge) as server, InferenceClient(base_url=server.url, api_key="a") as client:
            assert signal.getsignal(signal.SIGINT) is handler
            (call,) = client.chat_completion(HI, tools=TOOLS).choices[0].message.tool_calls
            chunks = client.chat_completion(HI, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello"
            client.chat_completion(HI, response_format=schema)
        assert json.loads(call.function.arguments) == {"a": 1, "b": 2}
        assert json.loads(engine.requests[2].params.structured_outputs.json) == {"type": "object"}
        assert bridge.complete("Hi").text == "Still open"


def test_closing_the_bridge_first_ends_the_server_quietly(pre):
    with Bridge(pre, engine=ScriptedEngine("Hi")) as bridge, serve(bridge, record=True) as server:
        bridge.close()
    assert server.trajectories() == []


async def test_leaving_the_block_aborts_what_still_runs(pre):
    engine = ScriptedEngine([STALL, "Still open"])
    async with (
        AsyncBridge(pre, engine=engine) as bridge,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        with pytest.raises(InputError, match="async with"), serve(bridge):
            pass
        async with serve(bridge) as server:
            request = http.post(f"{server.url}/completions", json={"prompt": "a"}, timeout=60)
            waiting = asyncio.create_task(request)
            await until(lambda: engine.active)
        with pytest.raises(httpx.TransportError):
            await waiting
        assert not engine.active
        assert (await bridge.complete("Hi")).text == "Still open"
