"""The conformance suite fails on an engine that is wrong in one way.

That it passes on the real engines is tested with each of them.
"""

import dataclasses

import pytest

from promptwire import Bridge, SamplingParams
from promptwire.engine_bridge._engines.transformers.engine import TransformersEngine
from promptwire.testing.conformance import EngineConformance
from promptwire.testing.conformance._reference import load_reference
from support.models import SMOLLM

pytestmark = pytest.mark.slow

SUITE = EngineConformance()


@pytest.fixture(scope="module")
def bridge():
    with Bridge(SMOLLM, engine="transformers", dtype="float32") as bridge:
        yield bridge


@pytest.fixture(scope="module")
def reference():
    return load_reference(SMOLLM)


@pytest.fixture
def spoil(monkeypatch):
    """Changes each request on its way to the engine."""
    generate = TransformersEngine.generate
    return lambda change: monkeypatch.setattr(
        TransformersEngine, "generate", lambda engine, request: generate(engine, change(request))
    )


def with_params(**fields):
    return lambda request: dataclasses.replace(request, params=request.params.replace(**fields))


def without(name):
    return with_params(**{name: getattr(SamplingParams(), name)})


GREEDY_FAULTS = {
    "logit_bias": without("logit_bias"),
    "bad_words": lambda request: dataclasses.replace(request, bad_words_ids=()),
    "bad_words_of_two_tokens": lambda request: dataclasses.replace(
        request, bad_words_ids=tuple(ids[:1] for ids in request.bad_words_ids)
    ),
    "min_tokens": without("min_tokens"),
    "repetition_penalty": without("repetition_penalty"),
    "presence_penalty": without("presence_penalty"),
    "frequency_penalty": without("frequency_penalty"),
    "presence_counts_once": with_params(presence_penalty=0, frequency_penalty=2),
    "frequency_counts_each": with_params(presence_penalty=2, frequency_penalty=0),
    "bias_before_penalty": without("repetition_penalty"),
}
SAMPLED_FAULTS = {
    "cold": without("temperature"),
    "hot": with_params(top_k=50),
    "top_k": with_params(top_k=4),
    "top_p": with_params(top_p=0.6),
    "min_p": with_params(min_p=0.15),
}


@pytest.mark.parametrize("case", GREEDY_FAULTS)
def test_a_parameter_that_is_dropped_or_misread_fails(bridge, reference, spoil, case):
    spoil(GREEDY_FAULTS[case])
    with pytest.raises(AssertionError, match="the best id was"):
        SUITE.test_a_parameter_changes_the_greedy_reply_as_defined(bridge, reference, case)


@pytest.mark.parametrize("case", SAMPLED_FAULTS)
def test_sampling_from_another_distribution_fails(bridge, reference, spoil, case):
    spoil(SAMPLED_FAULTS[case])
    with pytest.raises(AssertionError):
        SUITE.test_samples_come_from_the_defined_distribution(bridge, reference, case)


def test_a_dropped_seed_fails(bridge, spoil):
    spoil(without("seed"))
    with pytest.raises(AssertionError):
        SUITE.test_a_seed_gives_the_same_reply_alone_and_among_others(bridge)


def test_a_session_that_loses_a_token_fails(bridge, reference, spoil):
    def lose_one(request):
        ids = request.inputs["prompt_token_ids"]
        inputs = {"type": "token", "prompt_token_ids": ids[:5] + ids[6:]}
        return dataclasses.replace(request, inputs=inputs)

    spoil(lose_one)
    with pytest.raises(AssertionError):
        SUITE.test_forks_do_not_see_each_other(bridge, reference)
