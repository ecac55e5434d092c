import functools

import pytest

from support.chat_templates import byte_tokenizer, preprocessor_for, trl_templates


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """A preprocessor for one of trl's templates, by name, or for a template's source."""
    templates = trl_templates()

    @functools.lru_cache(maxsize=12)  # Each tokenizer has about 40 MB of caches.
    def build(template, special=True):
        tokenizer = byte_tokenizer(templates.get(template, template), special=special)
        return preprocessor_for(tokenizer, tmp_path_factory.mktemp("model"))

    return build
