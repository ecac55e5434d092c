"""Even a random model follows the schema, regex or choices that it is given."""

import json
import re

import pytest

from promptwire import InputError, SamplingParams
from support.architectures import EOS, build, generated, greedy, open_bridge, random_ids

PROMPT = random_ids(10)


async def replies(bridge, n=6, **constraint):
    params = SamplingParams(
        n=n, seed=0, temperature=3, max_tokens=300, structured_outputs=constraint
    )
    outputs = (await bridge.complete(PROMPT, params)).outputs
    assert {(output.finish_reason, output.token_ids[-1]) for output in outputs} == {("stop", EOS)}
    return [output.text for output in outputs]


async def test_a_reply_is_valid_under_its_schema(bridge):
    fields = {"age": {"type": "integer", "minimum": 3, "maximum": 90}, "pet": {"enum": ["é", 1]}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    for text in await replies(bridge, json=schema | {"type": "object"}):
        value = json.loads(text)
        assert value.keys() == fields.keys()
        assert 3 <= value["age"] <= 90
        assert value["pet"] in ("é", 1)


@pytest.mark.parametrize("model_type", ["llama", "mamba", "bart"])
async def test_a_reply_matches_its_regex(model_type):
    async with open_bridge(build(model_type)) as bridge:
        texts = await replies(bridge, regex=r"[a-c]{2,4}/[0-9]")
    assert all(re.fullmatch(r"[a-c]{2,4}/[0-9]", text) for text in texts)


@pytest.mark.parametrize("choice", ['a.b|c "d" \\', "two\nlines", "日本 🙂", "</s>", "%json {}"])
async def test_a_choice_is_plain_text(bridge, choice):
    assert await replies(bridge, n=1, choice=[choice]) == [choice]


async def test_a_choice_may_be_the_start_of_another(bridge):
    assert set(await replies(bridge, n=30, choice=["no", "none"])) == {"no", "none"}


async def test_a_constraint_applies_only_to_its_own_request(bridge, llama):
    params = [greedy(9, structured_outputs={"choice": ["yes"]}), greedy(9)]
    bound, free = await bridge.complete_batch([PROMPT] * 2, params)
    assert (bound.text, free.token_ids) == ("yes", generated(llama, PROMPT, 9))


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "nonsense"}},
        {"json": {"type": "integer", "minimum": 5, "maximum": 1}},
        {"json": {"$ref": "#/missing"}},
        {"regex": "(unclosed"},
        {"regex": r"(a)\1"},
    ],
)
async def test_a_bad_constraint_is_an_input_error(bridge, constraint):
    with pytest.raises(
        InputError, match=f"structured_outputs.{next(iter(constraint))} cannot be used"
    ):
        await replies(bridge, **constraint)
