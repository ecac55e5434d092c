"""The conformance suites on the embedded engine, with transformers on the CPU as the reference."""

import pytest
import random_models
from half_precision import InBfloat16, TextInBfloat16

from promptwire import Bridge
from promptwire.testing import conformance


@pytest.fixture(scope="class")
def bridge(request, device, tmp_path_factory):
    suite = request.cls
    with Bridge(
        suite.save_model(tmp_path_factory.mktemp("model")),
        engine="transformers",
        device=device,
        dtype=getattr(suite, "dtype", "float32"),
        logprobs_mode=getattr(suite, "mode", "raw"),
    ) as bridge:
        yield bridge


class TestText(conformance.EngineConformance):
    save_model = random_models.save_llama


class TestTextWithProcessedLogprobs(TestText):
    mode = "processed"


class TestTextInBfloat16(TextInBfloat16, TestText):
    pass


class TestEncoderDecoder(conformance.EncoderDecoderConformance):
    save_model = random_models.save_t5


class TestEncoderDecoderInBfloat16(InBfloat16, TestEncoderDecoder):
    pass


class TestImages(conformance.VisionConformance):
    save_model = random_models.save_llava


class TestImagesInBfloat16(InBfloat16, TestImages):
    pass
