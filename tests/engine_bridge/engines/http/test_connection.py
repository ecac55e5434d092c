"""What is checked before the first request: the options, the URL and the server."""

import pytest

from promptwire import (
    AsyncBridge,
    ContextLengthError,
    EngineError,
    InputError,
    SamplingParams,
    UnsupportedError,
)
from promptwire.engine_bridge._engines.http.servers.identity import short_name
from support.mock_server import status
from support.models import CROSS_ENCODER, SMOLLM, T5


async def test_the_kind_of_server_is_told_apart(serve, connect):
    assert (await connect(await serve("vllm"))).capabilities.name == "vLLM server"
    assert (await connect(await serve("llamacpp"))).capabilities.name == "llama.cpp server"
    with pytest.raises(
        EngineError, match="is not the root of a vLLM or llama.cpp or SGLang server"
    ):
        await connect(await serve("someone else"))


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/", "\n"])
async def test_a_url_may_end_as_it_does_for_other_clients(serve, connect, ending):
    server = await serve()
    await connect(server.url + ending)
    assert server.seen[0].path == "/v1/models"


async def test_a_wrong_path_is_named(serve, connect):
    with pytest.raises(EngineError, match="/api is not the root.*404"):
        await connect((await serve()).url + "/api")


async def test_a_server_that_is_not_there_is_named(serve, connect):
    server = await serve()
    await server.kill()
    with pytest.raises(EngineError, match=f"connection to {server.url} failed") as caught:
        await connect(server)
    assert type(caught.value) is EngineError


async def test_a_server_that_never_answers_times_out(serve, connect):
    server = await serve(routes={"/v1/models": lambda exchange: exchange.until_closed()})
    with pytest.raises(EngineError, match=r"did not answer /v1/models in 0.1 s"):
        await connect(server, connect_timeout=0.1, max_retries=0)


async def test_a_server_that_is_still_loading_is_waited_for(serve, connect):
    async def loading(exchange):
        del server.routes["/v1/models"]
        await status(503, "Loading model")(exchange)

    server = await serve("llamacpp", routes={"/v1/models": loading})
    assert (await connect(server)).capabilities.max_model_len == 2048


async def test_the_servers_length_limit_holds_before_anything_is_sent(serve, connect, kind):
    server = await serve(kind, max_model_len=16)
    bridge = await connect(server)
    with pytest.raises(ContextLengthError, match="20 tokens.*holds 16"):
        await bridge.complete([5] * 20)
    assert not server.streams
    assert len((await bridge.complete([5] * 12)).token_ids) == 4


async def test_another_model_is_refused_unless_it_is_named(serve, connect, kind):
    server = await serve(kind, id="HuggingFaceTB/SmolLM2-135M")
    with pytest.raises(EngineError, match="serves 'HuggingFaceTB/SmolLM2-135M', not.*served_model"):
        await connect(server)
    with pytest.raises(EngineError, match="served_model_name is 'other'"):
        await connect(server, served_model_name="other")
    bridge = await connect(server, served_model_name="HuggingFaceTB/SmolLM2-135M")
    await bridge.complete("Hi", SamplingParams(max_tokens=1))
    assert server.streams[0]["model"] == "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize(
    ("served", "same"),
    [
        ("/models/smollm2-135m-instruct/", True),
        ("C:\\models\\SmolLM2-135M-Instruct.Q4_K_M.gguf", True),
        ("SmolLM2-135M-Instruct-BF16-00001-of-00002.gguf", True),
        ("someone/SmolLM2-135M-Instruct-GGUF:IQ4_XS", True),
        ("/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/12fd25f", True),
        ("SmolLM2-135M-F32.gguf", False),
        ("SmolLM2-360M-Instruct", False),
        ("me/SmolLM2-135M-Instruct-dpo", False),
    ],
)
def test_a_model_is_known_by_its_folder_and_its_gguf_file_too(served, same):
    assert (short_name(served) == short_name(SMOLLM)) is same


class Altered:
    """A tokenizer with two ids swapped."""

    def __init__(self, tokenizer, one, other):
        self._tokenizer, self._swap = tokenizer, {one: other, other: one}

    def encode(self, text, **options):
        return [self._swap.get(token, token) for token in self._tokenizer.encode(text, **options)]

    def decode(self, ids):
        return self._tokenizer.decode([self._swap.get(token, token) for token in ids])


@pytest.mark.parametrize("pair", [("<|im_start|>", "<|im_end|>"), ("Ġthe", "Ġof")])
async def test_a_tokenizer_that_differs_is_refused(serve, connect, kind, reference_tokenizer, pair):
    altered = Altered(reference_tokenizer, *reference_tokenizer.convert_tokens_to_ids(list(pair)))
    with pytest.raises(EngineError, match="the tokenizer at .* is not that of"):
        await connect(await serve(kind, tokenizer=altered))


async def test_llama_cpp_with_a_model_of_another_size_is_refused(serve, connect):
    with pytest.raises(EngineError, match="hidden size of 960.*has 576"):
        await connect(await serve("llamacpp", meta={"n_vocab": 49152, "n_embd": 960}))


async def test_a_gguf_file_with_more_padding_samples_none_of_it(serve, connect):
    server = await serve("llamacpp", meta={"n_vocab": 49154, "n_embd": 576})
    await (await connect(server)).complete("Hi", SamplingParams(max_tokens=1))
    assert server.streams[0]["logit_bias"] == [[49152, False], [49153, False]]


async def test_a_gguf_file_with_less_padding_is_asked_only_for_its_own_ids(serve, connect):
    server = await serve("llamacpp", meta={"n_vocab": 48500, "n_embd": 576})
    bridge = await connect(server)
    assert max(one.body.get("tokens", [0])[-1] for one in server.seen) < 48500
    with pytest.raises(InputError, match="ids run from 0 to 48499"):
        await bridge.complete("Hi", SamplingParams(allowed_token_ids=[49000]))


async def test_vllm_with_embeddings_is_refused_for_a_model_with_per_layer_ones(
    serve, connect, pre, monkeypatch
):
    async def takes_embeds(exchange):
        await (status(400) if "prompt_embeds" in exchange.body else server.usual)(exchange)

    monkeypatch.setattr(pre.model.config, "hidden_size_per_layer_input", 8, raising=False)
    assert "embed" not in (await connect(await serve())).capabilities.features
    server = await serve(routes={"/v1/completions": takes_embeds})
    with pytest.raises(EngineError, match="every layer.*without that flag"):
        await connect(server)


@pytest.mark.parametrize("model", [T5, CROSS_ENCODER])
async def test_a_model_that_no_route_takes_ids_for_is_refused(serve, model):
    server = await serve()
    with pytest.raises(UnsupportedError, match='decoder-only.*engine="transformers"'):
        await AsyncBridge(model, engine=server.url).start()
    assert not server.seen


@pytest.mark.parametrize("setting", [{"dtype": "float16"}, {"device": "cpu"}])
async def test_a_setting_that_only_the_server_can_make_is_refused(serve, pre, setting):
    with pytest.raises(UnsupportedError, match="is set where it starts"):
        await AsyncBridge(pre, engine=(await serve()).url, **setting).start()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timout": 1}, "did you mean 'timeout'"),
        ({"timeout": 0}, "above 0"),
        ({"timeout": float("nan")}, "timeout"),
        ({"max_concurrency": 0}, "at least 1"),
        ({"max_retries": True}, "must be an integer"),
        ({"headers": {"a b": "c"}}, "letters, digits and dashes"),
        ({"headers": {"Content-Length": "1"}}, "is set by promptwire"),
        ({"mm_processor_kwargs": "x"}, "must be a dict"),
    ],
)
async def test_a_bad_option_is_named(serve, connect, options, message):
    with pytest.raises(InputError, match=message):
        await connect(await serve(), **options)


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8000", "ftp://127.0.0.1", "http://", "http://127.0.0.1:99999", "http://[::1"]
)
async def test_a_bad_url_is_refused(connect, url):
    with pytest.raises(InputError, match="the engine's URL must"):
        await connect(url)


async def test_one_server_given_twice_is_refused(serve, connect):
    server = await serve()
    with pytest.raises(InputError, match=r"engine\[1\] is the same server as engine\[0\]"):
        await connect(server, server.url + "/v1")
