"""What is sent to vLLM's server, in the cases that are easier to see on a mock."""

import pytest

from promptwire import InputError, SamplingParams, UnsupportedError
from support.mock_server import continuation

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
