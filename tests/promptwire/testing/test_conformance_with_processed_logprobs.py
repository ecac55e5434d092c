"""The suite also holds for processed logprobs."""

import pytest

from promptwire import Bridge
from promptwire.testing.conformance import EngineConformance

pytestmark = pytest.mark.slow


class TestProcessedLogprobs(EngineConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def bridge(tiny_model):
        options = {"dtype": "float32", "logprobs_mode": "processed"}
        with Bridge(tiny_model, engine="transformers", **options) as bridge:
            yield bridge
