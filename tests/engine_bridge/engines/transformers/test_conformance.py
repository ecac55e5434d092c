"""The suites that every engine must pass: on tiny models, and as slow tests on real ones."""

import pytest
import torch
import transformers as hf

from promptwire import Bridge, SamplingParams
from promptwire.testing import conformance
from support import models
from support.architectures import ENCODER_DECODERS


def open_model(name):
    return Bridge(name, engine="transformers", dtype="float32")


def save_tiny(folder, auto_class, name, **sizes):
    """A random model with the architecture and tokenizer of `name`."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto_class.from_config(hf.AutoConfig.from_pretrained(name, **sizes)).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="class")
def bridge(request, tmp_path_factory):
    name = request.cls.model
    if tiny := getattr(request.cls, "tiny", None):
        auto_class, sizes = tiny
        name = save_tiny(tmp_path_factory.mktemp("tiny"), auto_class, name, **sizes)
    with open_model(name) as bridge:
        yield bridge


@pytest.mark.slow
def test_smollm2_gives_the_reply_of_generate(reference_tokenizer):
    model = hf.AutoModelForCausalLM.from_pretrained(models.SMOLLM, dtype=torch.float32)
    inputs = reference_tokenizer("The capital of France is", return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, -4:].tolist()
    with open_model(models.SMOLLM) as bridge:
        params = SamplingParams(temperature=0, max_tokens=4)
        result = bridge.complete("The capital of France is", params)
    assert result.token_ids == expected
    assert result.text.startswith(" Paris")


class TestTinyLlama(conformance.EngineConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def bridge(tiny_model):
        with open_model(tiny_model) as bridge:
            yield bridge


class TestTinyT5(conformance.EncoderDecoderConformance):
    model = models.T5
    tiny = (
        hf.AutoModelForSeq2SeqLM,
        ENCODER_DECODERS["t5"] | {"num_decoder_layers": 2, "initializer_factor": 1.0},
    )


class TestTinyCrossEncoder(conformance.ScoreConformance):
    model = models.CROSS_ENCODER
    tiny = (
        hf.AutoModelForSequenceClassification,
        {
            "hidden_size": 24,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "initializer_range": 0.4,
        },
    )


@pytest.mark.slow
class TestSmolLM2(conformance.EngineConformance):
    model = models.SMOLLM


@pytest.mark.slow
class TestFlanT5(conformance.EncoderDecoderConformance):
    model = models.T5

    def test_it_translates_from_a_singleton_prompt_and_from_a_pair(self, bridge):
        text = "translate English to German: The house is wonderful."
        prompts = [text, {"encoder_prompt": text, "decoder_prompt": "Das Haus"}]
        whole, rest = bridge.complete_batch(prompts, SamplingParams(temperature=0, max_tokens=12))
        assert whole.text.strip().startswith("Das Haus ist ")
        assert whole.text.strip() == "Das Haus" + rest.text


@pytest.mark.slow
class TestCrossEncoder(conformance.ScoreConformance):
    model = models.CROSS_ENCODER
