"""`loglikelihood` on engines that have no method for it, against a forward pass."""

import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

from promptwire import AsyncBridge, ContextLengthError, InputError

LIMIT = 64
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


class Without:
    """The embedded engine, with less declared."""

    def __init__(self, engine, parameter):
        own = engine.capabilities
        features, parameters = own.features - {"loglikelihood"}, own.parameters - {parameter}
        self.capabilities = dataclasses.replace(own, features=features, parameters=parameters)
        self.generate = engine.generate

    async def aclose(self):
        pass


@pytest.fixture(scope="module")
def model(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model)


@pytest.fixture(scope="module", params=["", "allowed_token_ids"], ids=["forcing", "prompt alone"])
async def bridge(request, tiny_model):
    async with AsyncBridge(tiny_model, engine="transformers", max_model_len=LIMIT) as real:
        engine = Without(real._lifecycle.runner.engine, request.param)
        async with AsyncBridge(real.preprocessor, engine=engine) as bridge:
            yield bridge


def expected(model, context, continuation):
    with torch.no_grad():
        logits = model(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
    logprob = logits.log_softmax(-1).gather(1, torch.tensor(continuation)[:, None]).sum()
    return pytest.approx(logprob.item(), abs=1e-3), logits.argmax(-1).tolist() == continuation


@pytest.mark.parametrize(
    "context", ["The capital is", [5, 6, 7], CHAT], ids=["text", "ids", "chat"]
)
async def test_each_continuation_gets_the_models_likelihood(
    bridge, model, reference_tokenizer, context
):
    ids = bridge.preprocessor.token_ids(context)
    greedy = model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    lists = [greedy, greedy[:1], [*greedy[:2], 9], reference_tokenizer.encode(" New York")]
    results = await bridge.loglikelihood(context, [*lists[:-1], " New York"])
    assert [(r.logprob, r.is_greedy) for r in results] == [
        expected(model, ids, own) for own in lists
    ]
    assert [result.is_greedy for result in results] == [True, True, False, False]


async def test_a_long_context_is_refused_or_cut_to_what_can_be_scored(bridge, model):
    context, limit = (
        list(range(50, 50 + LIMIT)),
        LIMIT - ("allowed_token_ids" not in bridge.capabilities.parameters),
    )
    with pytest.raises(ContextLengthError, match=f"66 tokens, but at most {limit}"):
        await bridge.loglikelihood(context, [[7, 8]])
    [result] = await bridge.loglikelihood(context, [[7, 8]], truncate="left")
    assert (result.logprob, result.is_greedy) == expected(model, context[2 - limit :], [7, 8])


@pytest.mark.parametrize(
    ("continuations", "message"),
    [("abc", "must be a list"), (["a", ""], r"\[1\] has no tokens"), ([[10**6]], "is 1000000")],
)
async def test_a_bad_continuation_is_named(bridge, continuations, message):
    with pytest.raises(InputError, match=message):
        await bridge.loglikelihood("a", continuations)
