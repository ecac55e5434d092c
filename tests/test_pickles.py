"""Pickles that an earlier release wrote still load."""

import io
import pickle
from pathlib import Path

import pytest

import promptwire
from promptwire.testing import ScriptedReply
from promptwire.tgi import RequestLimits

DATA = Path(__file__).parent / "data"
NAMES = [line.split() for line in (DATA / "pickled-names.txt").read_text().splitlines()]


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_a_name_in_a_released_pickle_is_found(module, name):
    assert callable(pickle.Unpickler(io.BytesIO()).find_class(module, name))


def test_released_values_equal_new_ones():
    params = promptwire.SamplingParams(
        temperature=0, stop="\n", logit_bias={3: 1}, structured_outputs={"choice": ["a"]}
    )
    output = promptwire.Output(text="a", token_ids=[1], finish_reason="stop")
    inputs = {"type": "token", "prompt_token_ids": [1]}
    *values, error = pickle.loads((DATA / "values.pickle").read_bytes())
    assert values == [
        params,
        promptwire.Limits(max_token_ids=5),
        promptwire.StreamingInput("Hi", params),
        promptwire.Delta(text="a", token_ids=[1]),
        promptwire.Result(prompt_token_ids=[2], outputs=[output]),
        promptwire.Turn(
            start=0,
            reply_start=1,
            end=2,
            text="a",
            finish_reason="stop",
            stop_reason=None,
            logprobs=(-1.0,),
        ),
        promptwire.Capabilities(name="x"),
        promptwire.EngineOutput(token_ids=[1]),
        promptwire.EngineRequest(request_id="1", inputs=inputs, params=params, max_tokens=1),
        RequestLimits(),
        ScriptedReply("a"),
    ]
    assert (type(error), error.length, error.limit) == (promptwire.ContextLengthError, 9, 8)
    assert values[0].replace(max_tokens=3) == params.replace(max_tokens=3)
