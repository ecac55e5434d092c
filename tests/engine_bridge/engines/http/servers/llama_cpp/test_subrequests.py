"""How a reply from llama.cpp is split into subrequests, as seen by a mock server."""

from promptwire import SamplingParams
from support.mock_server import continuation

PROMPT = [504, 3575, 282]
FIVE = SamplingParams(max_tokens=5)
RIGHT = continuation(PROMPT, 5)


async def omitting(exchange):
    """Leaves out the second id, as llama.cpp does with one that ends inside a character."""
    await exchange.begin()
    first, _, *rest = exchange.events()
    for event in (first, *rest):
        await exchange.event(event)
    await exchange.end()


async def test_omitted_ids_are_fetched_by_running_the_subrequest_again_with_its_seed(
    serve, connect
):
    server = await serve("llamacpp", omitting)
    assert (await (await connect(server)).complete(PROMPT, FIVE)).token_ids == RIGHT
    first, again, rest = (one.body for one in server.seen if one.path == "/completion")
    assert (again["seed"], again["prompt"], again["n_predict"]) == (first["seed"], PROMPT, 3)
    assert rest["prompt"] == PROMPT + RIGHT[:3] and rest["seed"] != first["seed"]


async def test_a_second_run_that_differs_from_the_delivered_ids_is_not_used(serve, connect):
    async def drifted(exchange):
        del server.routes["/completion"]
        await exchange.answer({"tokens": [7, 8, 9]})

    server = await serve("llamacpp", omitting, routes={"/completion": drifted})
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


async def test_a_long_reply_from_llama_cpp_is_whole_across_its_subrequests(serve, connect):
    server = await serve("llamacpp")
    result = await (await connect(server)).complete(PROMPT, SamplingParams(max_tokens=300))
    assert result.token_ids == continuation(PROMPT, 300)
    assert [body["n_predict"] for body in server.streams] == [128, 128, 44]
