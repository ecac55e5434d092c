"""An API key goes to the server, and nowhere else."""

import json
import logging
import pickle
import traceback
from urllib.parse import quote

import pytest

from promptwire import InputError, PromptwireError, SamplingParams
from support.mock_server import send, status

CORE = "Zq81xWv7"
KEY = f'sk-{CORE}/a"b'
ONE = SamplingParams(max_tokens=1)


def everything_about(error):
    """What a traceback, a pickle or a walk along the chain would show."""
    shown = ["".join(traceback.format_exception(error)), repr(pickle.dumps(error))]
    while error is not None:
        shown += [repr(error), repr(vars(error))]
        error = error.__cause__ or error.__context__
    return "\n".join(shown)


async def test_the_key_and_headers_go_with_every_request(serve, connect, kind):
    server = await serve(kind)
    bridge = await connect(server, api_key=f"{KEY}\n", headers={"X-Team": "blue"})
    await bridge.complete("Hi", ONE)
    sent = {(one.headers["authorization"], one.headers["x-team"]) for one in server.seen}
    assert sent == {(f"Bearer {KEY}", "blue")}


async def test_the_key_comes_from_the_environment_unless_it_is_given(serve, connect, monkeypatch):
    server = await serve()
    await connect(server)
    assert "authorization" not in server.seen[-1].headers
    monkeypatch.setenv("PROMPTWIRE_API_KEY", "outer")
    await connect(server)
    assert server.seen[-1].headers["authorization"] == "Bearer outer"
    await connect(server, api_key="inner")
    assert server.seen[-1].headers["authorization"] == "Bearer inner"


ECHOES = {
    "401": status(401, f"bad key {KEY}"),
    "400": status(400, f"headers: {{'authorization': {f'Bearer {KEY}'!r}}}"),
    "500": status(500, f"bad key {quote(KEY, safe='')}"),
    "in a stream": send({"error": {"message": KEY}}),
    "in a page": lambda exchange: exchange.answer(f"<p>{json.dumps(KEY)}".encode(), 502),
    "where the quote is cut": status(500, "x" * 488 + KEY),
    "as a finish reason": lambda exchange: send(
        {"choices": [{"prompt_token_ids": exchange.body["prompt"], "finish_reason": KEY}]}
    )(exchange),
}


@pytest.mark.parametrize("given", [{"api_key": KEY}, {"headers": {"Authorization": f"Key {KEY}"}}])
@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
async def test_a_key_that_the_server_echoes_reaches_no_error_or_log(
    serve, connect, caplog, echo, given
):
    caplog.set_level(logging.DEBUG)
    bridge = await connect(await serve("vllm", echo, echo), max_retries=1, **given)
    with pytest.raises(PromptwireError, match=r"\[hidden\]") as caught:
        await bridge.complete("Hi", ONE)
    assert caplog.records
    assert CORE not in everything_about(caught.value) + caplog.text + repr(bridge)


async def test_an_error_of_the_http_library_does_not_show_the_key(serve, connect):
    server = await serve("vllm", lambda exchange: exchange.raw(f"{KEY}\r\n\r\n".encode()))
    with pytest.raises(PromptwireError, match="RemoteProtocolError") as caught:
        await (await connect(server, api_key=KEY, max_retries=0)).complete("Hi", ONE)
    assert CORE not in everything_about(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": f"{CORE}\r\nX-Other: 1"},
        {"api_key": f"{CORE}é"},
        {"api_key": CORE.encode()},
        {"headers": f"Authorization: {CORE}"},
        {"headers": {f"Authorization: {CORE}": ""}},
        {"headers": {"X-Key": f"{CORE}\nX-Other: 1"}},
    ],
)
async def test_a_key_that_cannot_be_sent_is_refused_without_being_quoted(serve, connect, options):
    server = await serve()
    with pytest.raises(InputError) as caught:
        await connect(server, **options)
    assert CORE not in everything_about(caught.value)
    assert not server.seen


@pytest.mark.parametrize(
    "form", ["http://me:{key}@{host}", "http://{host}?key={key}", "{key}@{host}"]
)
async def test_a_url_with_credentials_is_refused_without_being_quoted(serve, connect, form):
    server = await serve()
    with pytest.raises(InputError) as caught:
        await connect(form.format(key=CORE, host=f"127.0.0.1:{server.port}"))
    assert CORE not in everything_about(caught.value)
    assert not server.seen


async def test_a_servers_words_are_one_short_printable_line(serve, connect):
    server = await serve("vllm", status(400, "a\r\nb\x1b[2J" + "c" * 10_000))
    with pytest.raises(InputError, match=r"a b\\x1b\[2Jccc") as caught:
        await (await connect(server)).complete("Hi", ONE)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 700
