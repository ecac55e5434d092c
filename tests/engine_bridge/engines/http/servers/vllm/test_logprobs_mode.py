"""Each `--logprobs-mode` is told from the others, whatever the range of the model's logits."""

import pytest
import torch

from promptwire import AsyncBridge, EngineError, SamplingParams, UnsupportedError


@pytest.fixture
def serve_in_mode(serve):
    async def start(mode, scale=4, offset=0):
        async def complete(exchange):
            body = exchange.body
            if body.get("logprobs", 99) > 20:
                return await server.usual(exchange)
            random = torch.Generator().manual_seed(0)
            raw = offset + scale * torch.randn(body["max_tokens"], 49152, generator=random)
            processed = raw.clone()
            for token, bias in body.get("logit_bias", {}).items():
                processed[:, int(token)] += bias
            values = processed if mode.startswith("processed") else raw
            values = values.log_softmax(-1) if mode.endswith("logprobs") else values
            ids = processed.argmax(-1).tolist()
            rows = [
                {i: row[i].item() for i in [token, *row.topk(body["logprobs"]).indices.tolist()]}
                for token, row in zip(ids, values, strict=True)
            ]
            choice = {"token_ids": ids, "logprobs": {"top_logprobs": rows}}
            return await exchange.answer({"choices": [choice]})

        server = await serve(routes={"/v1/completions": complete})
        return server

    return start


@pytest.mark.parametrize("scale", [0, 4, 10])
@pytest.mark.parametrize("mode", ["raw", "processed"])
async def test_logprobs_are_declared_in_their_mode(serve_in_mode, connect, mode, scale):
    bridge = await connect(await serve_in_mode(f"{mode}_logprobs", scale))
    assert bridge.capabilities.logprobs_mode == mode
    assert "prompt_logprobs" in bridge.capabilities.parameters


@pytest.mark.parametrize("offset", [0, -17, -100], ids=["positive", "near zero", "as GPT-2's"])
@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
async def test_logits_are_never_reported_as_logprobs(serve_in_mode, connect, pre, mode, offset):
    server = await serve_in_mode(mode, offset=offset)
    bridge = await connect(server)
    for name in ("logprobs", "prompt_logprobs"):
        with pytest.raises(UnsupportedError, match=f"apply {name}; it gives logits.*{mode}"):
            await bridge.complete("Hi", SamplingParams(**{name: 0}))
    with pytest.raises(UnsupportedError, match="it gives logits"):
        await AsyncBridge(pre, engine=server.url, logprobs_mode="processed").start()


async def test_a_pool_has_one_mode(serve_in_mode, connect):
    with pytest.raises(EngineError, match="start them all in one mode"):
        await connect(*[await serve_in_mode(f"{mode}_logprobs") for mode in ("raw", "processed")])
