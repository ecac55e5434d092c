import functools

import pytest

from support.chat_templates import trl_templates
from support.reply_sweep import OWN_TEMPLATES, Model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """A model for one of trl's templates or of our own, by name, or for a template's source."""
    templates = trl_templates() | OWN_TEMPLATES

    @functools.lru_cache(maxsize=12)  # Each tokenizer has about 40 MB of caches.
    def build(template, special=True, **variables):
        folder = tmp_path_factory.mktemp("model")
        return Model(
            templates.get(template, template), folder, special=special, variables=variables
        )

    return build
