"""Properties of promptwire itself, tested with its own strategies."""

import pickle
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptwire import Bridge, InputError, from_json, to_json
from promptwire.testing import ScriptedEngine
from promptwire.testing import strategies as pw
from support.equality import comparable

FEW = settings(max_examples=settings().max_examples // 4)

NAMES = """
    prompt prompt_token_ids token_type_ids prompt_embeds encoder_prompt decoder_prompt data
    data_format messages tools role content type text image audio video image_url url cache_salt
    multi_modal_data multi_modal_uuids mm_processor_kwargs chat_template_kwargs encoder decoder
    trust_content tool_calls size
"""
KEYS = st.sampled_from(NAMES.split())
WORDS = st.sampled_from(["user", "token", "embeds", "multimodal", "openai-chat", "<image>", ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=4)
ANYTHING = st.recursive(
    SCALARS | KEYS | WORDS | pw.images(max_side=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@st.composite
def damaged(draw, value):
    """A value with one part, at any depth, replaced, added or taken away."""
    if isinstance(value, dict) and value and draw(st.integers(0, 9)):
        key = draw(st.sampled_from(list(value)) | KEYS)
        if key in value and not draw(st.integers(0, 4)):
            return {other: item for other, item in value.items() if other != key}
        return value | {key: draw(damaged(value.get(key)))}
    if isinstance(value, list) and value and draw(st.integers(0, 4)):
        i = draw(st.integers(0, len(value) - 1))
        return [*value[:i], draw(damaged(value[i])), *value[i + 1 :]]
    return draw(ANYTHING)


@pytest.mark.filterwarnings("ignore")
@given(data=st.data())
def test_any_value_gives_inputs_or_an_input_error(load, model_name, data):
    pre = load(model_name)
    valid = pw.prompts(preprocessor=pre)
    near = (valid | valid.map(pre.preprocess)).flatmap(damaged)
    value = data.draw(near | pw.prompts() | ANYTHING)
    with suppress(InputError):
        inputs = pre.preprocess(value)
        assert comparable(pre.preprocess(inputs)) == comparable(inputs)


@FEW
@given(data=st.data())
def test_every_route_gives_the_same_inputs_and_changes_no_argument(load, model_name, data):
    pre, uncached = load(model_name), load(model_name, media_cache_bytes=0)
    prompts = data.draw(st.lists(pw.prompts(preprocessor=pre), min_size=1, max_size=3))
    before = comparable(prompts)

    inputs = [uncached.preprocess(prompt) for prompt in prompts]
    routes = {
        "cached": [pre.preprocess(prompt) for prompt in prompts],
        "batch": pre.preprocess_batch(prompts),
        "given back": pre.preprocess_batch(inputs),
        "prompt as JSON": [pre.preprocess(from_json(to_json(prompt))) for prompt in prompts],
        "inputs as JSON": [from_json(to_json(one)) for one in inputs],
        "pickled": pickle.loads(pickle.dumps(inputs)),
    }
    for route, result in routes.items():
        assert comparable(result) == comparable(inputs), route
    assert comparable(prompts) == before


@given(prompt=pw.text_prompts())
def test_text_gives_the_references_ids_or_has_none(pre, reference_tokenizer, prompt):
    if expected := reference_tokenizer.encode(prompt["prompt"]):
        assert pre.token_ids(prompt) == expected
    else:
        with pytest.raises(InputError, match="no tokens"):
            pre.token_ids(prompt)


@given(params=pw.sampling_params())
def test_parameters_survive_json_and_pickle(params):
    assert from_json(to_json(params)) == pickle.loads(pickle.dumps(params)) == params


@given(data=st.data(), reply=pw.text_prompts(), chunk_size=st.integers(1, 5))
def test_joined_deltas_equal_the_whole_text(pre, reference_tokenizer, data, reply, chunk_size):
    params = data.draw(pw.sampling_params(preprocessor=pre))
    with Bridge(pre, engine=ScriptedEngine(reply["prompt"], chunk_size=chunk_size)) as bridge:
        result, deltas = bridge.complete("Hi", params), list(bridge.generate("Hi", params))

    assert len(result.outputs) == params.n
    for output in result.outputs:
        assert "".join(d.text for d in deltas if d.index == output.index) == output.text
        by_string = isinstance(output.stop_reason, str)
        hidden = output.finish_reason == "stop" and not params.include_stop_str_in_output
        ids = output.token_ids[:-1] if hidden and not by_string else output.token_ids
        whole = reference_tokenizer.decode(ids, skip_special_tokens=params.skip_special_tokens)
        if by_string:
            assert whole.startswith(output.text + output.stop_reason * hidden)
        else:
            assert output.text == whole
