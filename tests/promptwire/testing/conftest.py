import functools

import pytest

from promptwire import InputPreprocessor
from support.models import SMOLLM, T5, WHISPER
from support.tiny_media import save_tiny_llava


@pytest.fixture(scope="package")
def load(tmp_path_factory):
    """Loads a preprocessor by a short name, once for each set of options."""
    models = {"smollm": SMOLLM, "t5": T5, "whisper": WHISPER}
    models["llava"] = save_tiny_llava(tmp_path_factory.mktemp("llava"))

    @functools.cache
    def load(name, **options):
        return InputPreprocessor.from_pretrained(models[name], **options)

    return load


SLOW_MODELS = [pytest.param(name, marks=pytest.mark.slow) for name in ("smollm", "t5", "whisper")]


@pytest.fixture(params=["llava", *SLOW_MODELS], scope="package")
def model_name(request):
    return request.param
