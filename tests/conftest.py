import os

import pytest
from hypothesis import HealthCheck, settings

from support.models import SMOLLM
from support.tiny import save_tiny_llama

_shared = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", max_examples=60, derandomize=True, **_shared)
settings.register_profile("long", max_examples=3000, derandomize=False, **_shared)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def pre():
    """SmolLM2's preprocessor."""
    from promptwire import InputPreprocessor

    return InputPreprocessor.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def reference_tokenizer():
    """SmolLM2's tokenizer, as transformers loads it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))
