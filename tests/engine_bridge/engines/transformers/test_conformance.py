"""The suites that every engine must pass, on real models."""

import pytest

from promptwire import Bridge, SamplingParams
from promptwire.testing import conformance
from support import models


@pytest.fixture(scope="class")
def bridge(request):
    with Bridge(request.cls.model, engine="transformers", dtype="float32") as bridge:
        yield bridge


class TestSmolLM2(conformance.EngineConformance):
    model = models.SMOLLM


class TestFlanT5(conformance.EncoderDecoderConformance):
    model = models.T5

    def test_it_translates_from_a_singleton_prompt_and_from_a_pair(self, bridge):
        text = "translate English to German: The house is wonderful."
        prompts = [text, {"encoder_prompt": text, "decoder_prompt": "Das Haus"}]
        whole, rest = bridge.complete_batch(prompts, SamplingParams(temperature=0, max_tokens=12))
        assert whole.text.strip().startswith("Das Haus ist ")
        assert whole.text.strip() == "Das Haus" + rest.text


class TestCrossEncoder(conformance.ScoreConformance):
    model = models.CROSS_ENCODER
