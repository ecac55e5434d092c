import pytest

from support.chat_templates import byte_tokenizer, preprocessor_for, trl_templates


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Qwen3's template, which drops earlier reasoning, on a tokenizer of single bytes."""
    tokenizer = byte_tokenizer(trl_templates()["qwen3"])
    tokenizer.eos_token = "<|im_end|>"
    return preprocessor_for(tokenizer, tmp_path_factory.mktemp("qwen"))
