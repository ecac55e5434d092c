import pytest

from promptwire import InputPreprocessor
from support.models import BART, CROSS_ENCODER, T5
from support.tokenizer_families import reference


@pytest.fixture(scope="session")
def t5():
    return InputPreprocessor.from_pretrained(T5, tokenizer=reference("t5"))


@pytest.fixture(scope="session")
def bart():
    return InputPreprocessor.from_pretrained(BART, tokenizer=reference("bart"))


@pytest.fixture(scope="session")
def bert():
    return InputPreprocessor.from_pretrained(CROSS_ENCODER)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Makes a preprocessor from a config, with a small tokenizer that adds a BOS token."""

    def preprocessor(config, family="llama2", **options):
        folder = tmp_path_factory.mktemp("config")
        config.save_pretrained(folder)
        return InputPreprocessor.from_pretrained(folder, tokenizer=reference(family), **options)

    return preprocessor


@pytest.fixture(scope="session")
def llama(build):
    from transformers import LlamaConfig

    return build(LlamaConfig(vocab_size=2000, hidden_size=32, max_position_embeddings=64))
