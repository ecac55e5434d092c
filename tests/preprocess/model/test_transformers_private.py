"""The private names of transformers still exist, and a missing one is never passed over."""

import inspect
import warnings
from types import SimpleNamespace

import pytest
import transformers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers.utils import chat_template_utils, hub

from promptwire import UnsupportedError
from promptwire.preprocess._model import transformers_private as private

QWEN = SimpleNamespace(model_type="qwen3")


@pytest.fixture(autouse=True)
def fresh_lookups():
    private._find.cache_clear()
    yield
    private._find.cache_clear()


def test_the_installed_transformers_has_every_name():
    message = {"role": "user", "content": "a"}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "promptwire cannot use")
        assert isinstance(private.template_environment(), ImmutableSandboxedEnvironment)
        assert private.normalize_message(message) == message
        assert private.plain_template_data([message]) == [message]
        assert "fields" in private.builtin_response_template(object(), QWEN)
        assert private.image_token_counter(object()) is None


def test_a_missing_file_is_none(tmp_path):
    flags = {"_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"}
    assert flags <= inspect.signature(hub.cached_files).parameters.keys()
    assert private.optional_file(str(tmp_path), "absent.json", None) is None


@pytest.mark.parametrize(
    "name", ["_normalize_chat_messages", "_plain_template_data", "_alias_reasoning_fields"]
)
def test_a_missing_step_warns_unless_the_version_never_had_it(monkeypatch, name):
    monkeypatch.delattr(chat_template_utils, name, raising=False)
    monkeypatch.setattr("transformers.__version__", "5.19.0")
    with warnings.catch_warnings(action="error"):
        private.normalize_message({"role": "user"})
    private._find.cache_clear()
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    with pytest.warns(UserWarning, match="promptwire cannot use") as caught:
        private.normalize_message({"role": "user"})
    assert any(name in str(warning.message) for warning in caught)


def test_a_missing_environment_is_an_error(monkeypatch):
    monkeypatch.delattr(chat_template_utils, "_compile_jinja_template")
    with pytest.warns(UserWarning, match="_compile_jinja"), pytest.raises(UnsupportedError):
        private.template_environment()


def test_a_missing_table_of_response_templates_warns(monkeypatch):
    monkeypatch.delattr("transformers.cli.serving.utils.get_response_template")
    with pytest.warns(UserWarning, match="get_response_template"):
        assert private.builtin_response_template(object(), QWEN) is None


def test_a_missing_image_token_counter_warns(monkeypatch):
    monkeypatch.delattr(transformers.LlavaProcessor, "_get_num_multimodal_tokens")
    with pytest.warns(UserWarning, match="_get_num_multimodal_tokens"):
        assert private.image_token_counter(object()) is None
