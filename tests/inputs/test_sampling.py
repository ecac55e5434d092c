import dataclasses
import pickle

import pytest

from promptwire import (
    ContextLengthError,
    EngineError,
    InputError,
    Limits,
    PromptwireError,
    SamplingParams,
    StructuredOutputs,
    UnsupportedError,
)


def test_the_defaults_are_neutral():
    params = SamplingParams()
    assert (params.temperature, params.top_p, params.top_k, params.min_p) == (1, 1, 0, 0)
    assert (params.n, params.max_tokens, params.repetition_penalty) == (1, 256, 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 1}, "unknown sampling parameter 'temprature'; did you mean 'temperature'?"),
        ({"temperature": -1}, "temperature is -1.0, but must be at least 0 and finite"),
        ({"extra_args": {1: 2}}, "a key of extra_args must be a string"),
        ({"n": 0}, "n is 0, but must be at least 1"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"max_tokens": True}, "max_tokens must be an integer"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens is 5, but max_tokens is only 4"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"temperature": 10**400}, "temperature is inf"),
        ({"temperature": "1"}, "temperature must be a number"),
        ({"top_p": 0}, "top_p is 0.0, but must be above 0 and at most 1"),
        ({"top_k": -2}, "top_k is -2"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0.0"),
        ({"presence_penalty": 3}, "at most 2"),
        ({"stop": ["a", ""]}, "stop[1] must not be empty"),
        ({"stop_token_ids": [1, 2.0]}, "stop_token_ids[1] must be an integer"),
        ({"logit_bias": {-1: 1}}, "a key of logit_bias is -1"),
        ({"logit_bias": {4: float("inf")}}, "logit_bias[4] is inf"),
        ({"bad_words": "word"}, "bad_words must be a list of strings"),
        ({"logprobs": True}, "logprobs must be an integer"),
        ({"ignore_eos": 1}, "ignore_eos must be True or False"),
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"regexp": "a"}}, "did you mean 'regex'?"),
        ({"structured_outputs": {"json": "{"}}, "is not JSON"),
        ({"structured_outputs": {"json": "[" * 100_000}}, "structured_outputs.json"),
        ({"structured_outputs": {"choice": "ab"}}, "must be a list of strings"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(fields, message):
    with pytest.raises(InputError) as raised:
        SamplingParams(**fields)
    assert message in str(raised.value)


@pytest.mark.parametrize("token", [True, 2.0, "2", (2,), -1])
def test_a_stop_id_or_a_biased_id_must_be_an_id(token):
    with pytest.raises(InputError, match=r"stop_token_ids\[1\] (must be an integer|is -1)"):
        SamplingParams(stop_token_ids=[5, token])
    with pytest.raises(InputError, match="a key of logit_bias (must be an integer|is -1)"):
        SamplingParams(logit_bias={token: 1})


def test_parameters_are_frozen_and_share_nothing_with_their_arguments():
    stop, bias, extra = ["a"], {1: 2.0}, {"suppress_tokens": [3]}
    params = SamplingParams(stop=stop, logit_bias=bias, extra_args=extra)
    stop.clear(), bias.clear(), extra["suppress_tokens"].clear()
    assert (params.stop, params.logit_bias) == (("a",), {1: 2.0})
    assert params.extra_args == {"suppress_tokens": [3]}
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.n = 2
    with pytest.raises(TypeError):
        params.logit_bias[1] = 0


def test_replace_checks_like_a_new_one():
    assert SamplingParams(seed=1).replace(n=2) == SamplingParams(seed=1, n=2)
    with pytest.raises(InputError, match="top_p"):
        SamplingParams().replace(top_p=2)


def test_parameters_pickle_and_hash():
    params = SamplingParams(
        stop="a", logit_bias={1: 2}, structured_outputs=StructuredOutputs(json={"type": "null"})
    )
    assert {params: "found"}[pickle.loads(pickle.dumps(params))] == "found"


@pytest.mark.parametrize(
    "error",
    [InputError("a"), UnsupportedError("a"), EngineError("a"), ContextLengthError("a", 9, 8)],
)
def test_errors_pickle(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "a", vars(error))
    assert isinstance(copy, PromptwireError)
    assert isinstance(copy, ValueError) == isinstance(error, InputError)


def test_a_limit_must_be_a_positive_number():
    with pytest.raises(InputError, match="limits.max_nesting"):
        Limits(max_nesting=0)
