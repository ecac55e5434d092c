"""What is sent to vLLM's server, in the cases that are easier to see on a mock."""

import pytest

from promptwire import InputError, SamplingParams, UnsupportedError
from support.mock_server import continuation, send, status

PROMPT = [504, 3575, 282]
FIVE = SamplingParams(max_tokens=5)
RIGHT = continuation(PROMPT, 5)


async def test_an_adapter_is_asked_for_by_its_served_name_once_it_is_loaded(serve, connect):
    server = await serve()
    bridge, params = await connect(server), FIVE.replace(lora_adapter="pirate")
    with pytest.raises(InputError, match="serves no adapter"):
        await bridge.complete(PROMPT, params)
    server.other_cards.append({"id": "pirate", "parent": server.card["id"]})
    await bridge.complete(PROMPT, params)
    assert [body["model"] for body in server.streams] == ["pirate"]


async def test_an_unloaded_adapter_fails_only_its_request(serve, connect):
    async def unloaded(exchange):
        server.other_cards.clear()
        await status(404, "no such model")(exchange)

    server = await serve("vllm", unloaded)
    server.other_cards.append({"id": "pirate", "parent": server.card["id"]})
    bridge = await connect(server)
    with pytest.raises(InputError, match="serves no adapter"):
        await bridge.complete(PROMPT, FIVE.replace(lora_adapter="pirate"))
    await assert_still_up(bridge, server)


@pytest.mark.parametrize("after", [0, 2])
async def test_a_grammar_that_fails_on_the_server_fails_only_its_request(serve, connect, after):
    failure = {"error": {"message": "Internal server error", "code": 500}}
    server = await serve("vllm", send(failure, after))
    bridge = await connect(server)
    with pytest.raises(InputError, match="could not compile or follow"):
        await bridge.complete(PROMPT, FIVE.replace(structured_outputs={"regex": "a+"}))
    assert len(server.streams) == 1
    await assert_still_up(bridge, server)


async def assert_still_up(bridge, server):
    """A server that had been marked down would be checked again before its next request."""
    server.seen.clear()
    assert (await bridge.complete(PROMPT, FIVE)).token_ids == RIGHT
    assert len(server.seen) == 1


async def test_a_grammar_past_the_limits_is_not_sent(serve, connect):
    server = await serve()
    schema = {"type": "array", "minItems": 1_000_000_000}
    with pytest.raises(InputError, match="structured_outputs"):
        await (await connect(server)).complete(
            PROMPT, FIVE.replace(structured_outputs={"json": schema})
        )
    assert not server.streams


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"temperature": 2.5}, "takes only 0, or 0.01 to 2"),
        ({"temperature": 0.001}, "takes only 0, or 0.01 to 2"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "ids in logit_bias is 1025"),
        ({"stop_token_ids": range(200)}, "stop ids is 200"),
        ({"bad_words": ["a " * 600 + "a"]}, "tokens in bad_words is 1202"),
        ({"logprobs": 21}, "at most 20"),
        ({"bad_words": ["Lisbon airport"]}, "cannot ban ' Lisbon airport'"),
    ],
)
async def test_what_vllm_would_change_or_die_of_is_not_sent(serve, connect, params, message):
    server = await serve()
    with pytest.raises(UnsupportedError, match=message):
        await (await connect(server)).complete(PROMPT, FIVE.replace(**params))
    assert not server.streams


async def test_a_flag_that_is_off_is_not_declared(serve, connect):
    bridge = await connect(await serve())
    assert bridge.capabilities.features == {"cache_salt", "embed"}
