"""What is sent, in the cases that a real server cannot be brought to show."""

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


async def withholding(exchange):
    """Leaves out the second id, as llama.cpp does with one that ends inside a character."""
    await exchange.begin()
    first, _, *rest = exchange.events()
    for event in (first, *rest):
        await exchange.event(event)
    await exchange.end()


async def test_withheld_ids_are_fetched_by_running_the_leg_again_with_its_seed(serve, connect):
    server = await serve("llamacpp", withholding)
    assert (await (await connect(server)).complete(PROMPT, FIVE)).token_ids == RIGHT
    first, again, rest = (one.body for one in server.seen if one.path == "/completion")
    assert (again["seed"], again["prompt"], again["n_predict"]) == (first["seed"], PROMPT, 3)
    assert rest["prompt"] == PROMPT + RIGHT[:3] and rest["seed"] != first["seed"]


async def test_a_second_run_that_parts_from_the_delivered_ids_is_not_used(serve, connect):
    async def drifted(exchange):
        del server.routes["/completion"]
        await exchange.answer({"tokens": [7, 8, 9]})

    server = await serve("llamacpp", withholding, routes={"/completion": drifted})
    assert (await (await connect(server)).complete(PROMPT, FIVE)).token_ids == RIGHT


async def test_a_bad_words_last_id_is_banned_only_after_its_first_ids(serve, connect, pre):
    first, last = pre.token_ids("Lisbon")[:-1], pre.token_ids("Lisbon")[-1]

    async def begins_the_word(exchange):
        await exchange.begin()
        for token, event in zip(first, exchange.events(), strict=False):
            await exchange.event(event | {"tokens": [token]})
        await exchange.until_closed()

    server = await serve("llamacpp", begins_the_word)
    await (await connect(server)).complete(PROMPT, FIVE.replace(bad_words=["Lisbon"]))
    assert [[last, False] in body["logit_bias"] for body in server.streams] == [False, True, False]
    assert server.streams[1]["prompt"] == PROMPT + first


async def test_a_long_reply_from_llama_cpp_is_whole_across_its_legs(serve, connect):
    server = await serve("llamacpp")
    result = await (await connect(server)).complete(PROMPT, SamplingParams(max_tokens=300))
    assert result.token_ids == continuation(PROMPT, 300)
    assert [body["n_predict"] for body in server.streams] == [128, 128, 44]
