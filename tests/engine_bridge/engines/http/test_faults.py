"""One server that fails in each way that a network or a server can."""

import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from promptwire import EngineError, InputError, SamplingParams
from promptwire.engine_bridge._engines.http import client as _client
from promptwire.engine_bridge._engines.http import retries as _retries
from promptwire.engine_bridge._engines.http.errors import RetryableError
from promptwire.engine_bridge._engines.http.retries import back_off
from support.cpu_time import cpu_time
from support.mock_server import continuation, cut, ordinary, send, stall, status, until

PROMPT = [504, 3575, 282]
FIVE = SamplingParams(max_tokens=5)
RIGHT = continuation(PROMPT, 5)
IN_BAND = {"error": {"message": "out of memory", "code": 500}}


async def hang_up(exchange):
    pass


async def gibberish(exchange):
    await exchange.raw(b"\x00\x01 not HTTP\r\n\r\n")


EARLY_FAULTS = {
    "429": status(429),
    "500": status(500),
    "502 from a proxy": lambda exchange: exchange.answer(b"<html>Bad Gateway</html>", 502),
    "503": status(503),
    "no answer": hang_up,
    "not HTTP": gibberish,
    "cut": cut(after=0),
    "empty stream": send(None),
    "error event": send(IN_BAND),
    "error body in a 200": lambda exchange: exchange.answer(IN_BAND),
    "page in a 200": lambda exchange: exchange.answer(b"<html>Sign in</html>"),
}


async def read_all(bridge, ids):
    async for delta in bridge.generate(PROMPT, FIVE):
        ids += delta.token_ids


@pytest.fixture
def waits(monkeypatch):
    """The waits that the engine would have made."""
    asked = []
    monkeypatch.setattr(_retries, "back_off", lambda *given: asked.append(back_off(*given)) or 0)
    return asked


@pytest.mark.parametrize("fault", EARLY_FAULTS.values(), ids=EARLY_FAULTS)
async def test_a_fault_before_the_first_token_is_retried(serve, connect, kind, fault):
    server = await serve(kind, fault, fault)
    result = await (await connect(server)).complete(PROMPT, FIVE)
    assert (result.token_ids, len(server.streams)) == (RIGHT, 3)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (cut(after=2), "connection to .* failed"),
        (send(None, after=2), "ended the stream before the end"),
        (send(IN_BAND, after=2), "error 500: out of memory"),
        (send({"error": {"message": "no", "code": 400}}, after=2), "error 400: no"),
        (send({"error": "plain words"}, after=2), "plain words"),
        (send(b"data: {broken\n\n", after=2), "malformed: it is not JSON"),
        (send(b'data: {"choices": [', after=2), "ended the stream before the end"),
    ],
)
async def test_a_fault_after_a_token_is_an_engine_error_and_no_retry(
    serve, connect, kind, fault, cause
):
    server = await serve(kind, fault)
    bridge, ids = await connect(server), []
    with pytest.raises(EngineError, match=f"broke off after token 2: .*{cause}") as caught:
        await read_all(bridge, ids)
    assert type(caught.value) is EngineError
    assert (ids, len(server.streams)) == (RIGHT[:2], 1)
    assert (await bridge.complete(PROMPT, FIVE)).token_ids == RIGHT


async def test_retries_back_off_and_end(serve, connect, waits):
    server = await serve("vllm", *[status(500, "still broken")] * 9)
    bridge = await connect(server, max_retries=3, retry_delay=1)
    with pytest.raises(EngineError, match=r"error 500: still broken \(tried 4 times\)"):
        await bridge.complete(PROMPT, FIVE)
    assert len(server.streams) == 4
    assert all(least <= wait <= 1.5 * least for wait, least in zip(waits, (1, 2, 4), strict=True))


async def test_retry_after_is_obeyed_up_to_a_minute(serve, connect, waits):
    soon = format_datetime(datetime.now(UTC) + timedelta(seconds=50), usegmt=True)
    headers = ("7", soon, "9" * 400, "when pigs fly")
    server = await serve("vllm", *(status(429, retry_after=header) for header in headers))
    await (await connect(server, max_retries=4)).complete(PROMPT, FIVE)
    assert waits == [7, pytest.approx(35, abs=15), 60, 0]


def test_no_wait_is_longer_than_a_minute():
    assert back_off(0.5, 10_000, RetryableError("")) == 60


@pytest.mark.parametrize(
    ("code", "error", "advice"),
    [
        (400, InputError, ""),
        (413, InputError, ""),
        (401, EngineError, "check api_key"),
        (307, EngineError, "redirects are not followed"),
    ],
)
async def test_a_refusal_is_not_retried(serve, connect, code, error, advice):
    server = await serve("vllm", status(code, "the reason", location="/elsewhere"))
    with pytest.raises(error, match=f"error {code}: the reason.*{advice}"):
        await (await connect(server)).complete(PROMPT, FIVE)
    assert len(server.streams) == 1


async def test_a_stall_times_out_and_is_retried_only_before_a_token(serve, connect, kind):
    server = await serve(kind, stall(after=0), stall(after=2))
    bridge, ids = await connect(server, timeout=0.7), []
    with pytest.raises(EngineError, match=r"after token 2: .* sent no token for 0.7 s"):
        await read_all(bridge, ids)
    assert (ids, len(server.streams)) == (RIGHT[:2], 2)
    await until(lambda: server.open_streams == 0)


async def test_pings_do_not_keep_a_stalled_request_alive(serve, connect):
    async def pings(exchange):
        await exchange.begin()
        while True:
            await exchange.chunk(b': ping\n\ndata: {"choices": []}\n\n')
            await asyncio.sleep(0.01)

    bridge = await connect(await serve("vllm", pings), timeout=0.3, max_retries=0)
    with pytest.raises(EngineError, match="sent no token"):
        await bridge.complete(PROMPT, FIVE)


async def test_the_time_out_is_for_each_token_and_not_for_the_reply(serve, connect):
    async def steady(exchange):
        await exchange.begin()
        for event in exchange.events():
            await asyncio.sleep(0.02)
            await exchange.event(event)
        await exchange.end()

    bridge = await connect(await serve("vllm", steady), timeout=1)
    assert len((await bridge.complete(PROMPT, SamplingParams(max_tokens=70))).token_ids) == 70


async def test_an_endless_event_is_given_up_at_the_limit(serve, connect):
    async def endless(exchange):
        await exchange.begin()
        await exchange.chunk(b"data: ")
        while True:
            await exchange.chunk(b"x" * 2**16)

    server = await serve("vllm", endless)
    with pytest.raises(EngineError, match=f"larger than {_client.MAX_REPLY_BYTES:,} bytes"):
        await (await connect(server, max_retries=0)).complete(PROMPT, FIVE)
    await until(lambda: server.open_streams == 0)


async def test_an_endless_stream_of_small_events_is_given_up_at_the_limit(
    serve, connect, monkeypatch
):
    async def endless(exchange):
        await exchange.begin()
        while True:
            await exchange.chunk(b'data: {"choices": []}\n\n: ping\n' * 100)
            await asyncio.sleep(0)

    monkeypatch.setattr(_client, "MAX_REPLY_BYTES", 10_000)
    with pytest.raises(EngineError, match="the stream is larger than 40,480 bytes"):
        await (await connect(await serve("vllm", endless), max_retries=0)).complete(PROMPT, FIVE)


async def test_a_body_that_is_announced_as_too_large_is_not_waited_for(serve, connect):
    async def huge(exchange):
        await exchange.raw(b"HTTP/1.1 200 OK\r\ncontent-length: 99999999999\r\n\r\n")
        await exchange.until_closed()

    with pytest.raises(EngineError, match="larger than 33,554,432 bytes"):
        await connect(await serve(routes={"/v1/models": huge}))


async def test_ten_times_the_reply_takes_about_ten_times_the_work(serve, connect, kind):
    bridge = await connect(await serve(kind, max_model_len=8192))
    seconds = {300: [], 3000: []}
    for tokens in [300, 3000] * 3:
        with cpu_time(seconds[tokens]):
            await bridge.complete(PROMPT, SamplingParams(max_tokens=tokens, logprobs=0))
    assert min(seconds[3000]) < 30 * min(seconds[300])


def vllm_event(**choice):
    logprobs = {"top_logprobs": [{"token_id:5": -1.0}]}
    return {
        "choices": [{"token_ids": [5], "prompt_token_ids": PROMPT, "logprobs": logprobs} | choice]
    }


def llama_event(**fields):
    return {"tokens": [5], "stop": False, "tokens_predicted": 1, "tokens_evaluated": 3} | fields


@pytest.mark.parametrize(
    ("kind", "event"),
    [
        ("vllm", [1, 2]),
        ("vllm", b"data: " + b"[" * 100_000 + b"\n\n"),
        ("vllm", {"choices": "none"}),
        ("vllm", {"choices": [7]}),
        ("vllm", vllm_event(token_ids=None)),
        ("vllm", vllm_event(token_ids=[49152])),
        ("vllm", vllm_event(token_ids=[-1])),
        ("vllm", vllm_event(token_ids=[True])),
        ("vllm", vllm_event(token_ids=[5] * 6, logprobs={"top_logprobs": [{"5": -1}] * 6})),
        ("vllm", vllm_event(prompt_token_ids=[1, *PROMPT])),
        ("vllm", vllm_event(logprobs=None)),
        ("vllm", vllm_event(logprobs={"top_logprobs": [{"token_id:6": -1.0}]})),
        ("vllm", vllm_event(logprobs={"top_logprobs": [{"token_id:5": float("nan")}]})),
        ("vllm", vllm_event(logprobs={"top_logprobs": [{"token_id:5": 10**400}]})),
        ("llamacpp", llama_event(tokens=[2**40])),
        ("llamacpp", llama_event(tokens=[5, 5], tokens_predicted=2)),
        ("llamacpp", llama_event(tokens_predicted=99)),
        ("llamacpp", llama_event(tokens=[], stop=True, tokens_predicted=0)),
        ("llamacpp", llama_event(tokens_evaluated=4)),
        ("llamacpp", llama_event(completion_probabilities=[None])),
    ],
    ids=lambda value: str(value)[-50:],
)
async def test_a_malformed_event_is_an_engine_error(serve, connect, kind, event):
    bridge = await connect(await serve(kind, send(event)), max_retries=0)
    with pytest.raises(EngineError, match="malformed"):
        await bridge.complete(PROMPT, FIVE.replace(logprobs=0))


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("length", "cut the reply at 1 of 5 tokens"),
        ("stop", "ended the reply at id 5, by a stop rule of its own"),
        ("abort", "gave up on the request"),
    ],
)
async def test_a_reply_that_the_server_ends_early_does_not_pass_as_whole(
    serve, connect, reason, message
):
    server = await serve("vllm", send(vllm_event(finish_reason=reason)))
    with pytest.raises(EngineError, match=message):
        await (await connect(server, max_retries=0)).complete(PROMPT, FIVE)


async def test_leaving_early_closes_the_connection(serve, connect, kind):
    server = await serve(kind, stall(after=1))
    stream = (await connect(server)).generate(PROMPT, FIVE)
    await anext(stream)
    assert server.open_streams == 1
    await stream.aclose()
    await until(lambda: server.open_streams == 0)


async def test_cancelling_closes_the_connection_and_frees_its_slot(serve, connect, kind):
    server = await serve(kind, stall(after=0))
    bridge = await connect(server, max_concurrency=1)
    task = asyncio.create_task(bridge.complete(PROMPT, FIVE))
    await until(lambda: server.open_streams == 1)
    task.cancel()
    await until(lambda: server.open_streams == 0)
    assert (await bridge.complete(PROMPT, FIVE)).token_ids == RIGHT


async def test_closing_fails_the_running_and_the_waiting_requests(serve, connect):
    before = asyncio.all_tasks()
    server = await serve("vllm", stall(after=1))
    bridge = await connect(server, max_concurrency=1)
    both = asyncio.gather(*(bridge.complete(PROMPT, FIVE) for _ in "ab"), return_exceptions=True)
    await until(lambda: server.open_streams == 1)
    await bridge.aclose()
    assert [type(error) for error in await both] == [EngineError, EngineError]
    await until(lambda: asyncio.all_tasks() <= before)


@pytest.mark.parametrize(
    ("kind", "options", "bound"),
    [("vllm", {"max_concurrency": 3}, 3), ("llamacpp", {}, 2)],
    ids=["as set", "llama.cpp's slots"],
)
async def test_no_more_requests_run_at_once_than_the_bound(serve, connect, kind, options, bound):
    go = asyncio.Event()

    async def held(exchange):
        await go.wait()
        await ordinary(exchange)

    server = await serve(kind, *[held] * 8)
    bridge = await connect(server, **options)
    batch = asyncio.ensure_future(bridge.complete_batch([PROMPT] * 8, FIVE))
    await until(lambda: server.open_streams >= bound)
    await asyncio.sleep(0.1)
    assert server.open_streams == bound
    go.set()
    assert [result.token_ids for result in await batch] == [RIGHT] * 8


async def test_a_reader_that_pauses_holds_no_slot(serve, connect):
    bridge = await connect(await serve(), max_concurrency=1)
    paused = bridge.generate(PROMPT, FIVE)
    ids = (await anext(paused)).token_ids
    assert (await bridge.complete(PROMPT, FIVE)).token_ids == RIGHT
    assert ids + [token async for delta in paused for token in delta.token_ids] == RIGHT
