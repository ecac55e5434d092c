import json
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import click
import pytest
from click.testing import CliRunner
from pydantic_settings import SettingsConfigDict

from promptwire import InputError, SamplingParams, UnsupportedError
from promptwire.profiles import Generation, ModelProfile, find_profile
from support import models


class NewsDigest(ModelProfile):
    default_id: str = "acme/small"
    model_ids: Sequence[str] = ("acme/small", "acme/large")
    style: Literal["short", "long"] = "short"
    label: str = "news"
    topics: Sequence[str] = ()
    cite: bool = False
    generation: Generation = Generation(max_new_tokens=64, num_beams=2)


@pytest.fixture(autouse=True)
def no_profile_variables(monkeypatch):
    for name in os.environ:
        if name.startswith(("PROMPTWIRE_", "OPENLLM_")):
            monkeypatch.delenv(name)


def define(name, **settings):
    annotations = {"default_id": str, "model_ids": Sequence[str]}
    body = {"default_id": "a/b", "model_ids": ("a/b",)} | settings
    body = {key: value for key, value in body.items() if value is not None}
    annotations = {key: annotations.get(key, type(body[key])) for key in body if key != "name_type"}
    return type(
        name, (ModelProfile,), {"__annotations__": annotations, "__module__": __name__} | body
    )


@pytest.mark.parametrize(
    ("class_name", "name_type", "name"),
    [
        ("FlanT5Config", "dasherize", "flan-t5"),
        ("DollyV2Profile", "dasherize", "dolly-v2"),
        ("GPTNeo", "dasherize", "gpt-neo"),
        ("StableLM", "lowercase", "stablelm"),
    ],
)
def test_the_name_comes_from_the_class(class_name, name_type, name):
    assert define(class_name, name_type=name_type).profile_name == name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"default_id": None}, "must give default_id a default"),
        ({"model_ids": None}, "must give model_ids a default"),
        ({"default_id": "c/d"}, "default_id must be one of its model_ids"),
        ({"temperature": 0.5}, "temperature is a generation field"),
        ({"config": "x"}, "named config"),
    ],
)
def test_a_wrong_class_fails_where_it_is_defined(settings, message):
    with pytest.raises(InputError, match=message):
        define("Wrong", **settings)


def test_each_source_wins_over_those_below_it(monkeypatch, tmp_path):
    file = tmp_path / "digest.yaml"
    file.write_text("generation:\n  max_new_tokens: 1\n")

    def value(**arguments):
        profile = NewsDigest.from_file(file, **arguments)
        assert profile.generation.num_beams == 2
        return profile.generation.max_new_tokens

    assert NewsDigest().generation.max_new_tokens == 64
    assert value() == 1
    for expected, (variable, text) in enumerate(
        [
            ("OPENLLM_NEWS_DIGEST_CONFIG", '{"generation_config": {"max_new_tokens": 2}}'),
            ("PROMPTWIRE_NEWS_DIGEST_CONFIG", '{"max_new_tokens": 3}'),
            ("OPENLLM_NEWS_DIGEST_GENERATION_MAX_NEW_TOKENS", "4"),
            ("PROMPTWIRE_NEWS_DIGEST_GENERATION_MAX_NEW_TOKENS", "5"),
        ],
        start=2,
    ):
        monkeypatch.setenv(variable, text)
        assert value() == expected
    assert value(max_new_tokens=6) == 6
    assert value(generation=Generation(max_new_tokens=7)) == 7


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        ("LABEL", "123", "label", "123"),
        ("LABEL", "[draft]", "label", "[draft]"),
        ("LABEL", "", "label", "news"),
        ("TOPICS", "art, sport", "topics", ["art", "sport"]),
        ("TOPICS", '["a,b"]', "topics", ["a,b"]),
        ("CITE", "yes", "cite", True),
        ("TIMEOUT", "1.5", "timeout", 1.5),
        ("MODEL_ID", "my/fine-tune", "model_id", "my/fine-tune"),
        ("GENERATION_SUPPRESS_TOKENS", "7", "suppress_tokens", [7]),
        ("GENERATION_EOS_TOKEN_ID", "1,2", "eos_token_id", [1, 2]),
        ("GENERATION_BAD_WORDS_IDS", "[[1, 2]]", "bad_words_ids", [[1, 2]]),
        ("GENERATION_EARLY_STOPPING", "never", "early_stopping", "never"),
        ("GENERATION_NUM_BEAMS", "none", "num_beams", None),
    ],
)
def test_a_variable_is_read_as_its_fields_type(monkeypatch, variable, text, name, value):
    monkeypatch.setenv(f"PROMPTWIRE_NEWS_DIGEST_{variable}", text)
    assert NewsDigest().to_dict(flat=True)[name] == value


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("GENERATION_TOP_P", "2", "top_p in PROMPTWIRE_NEWS_DIGEST_GENERATION_TOP_P is str '2'"),
        ("STYLE", "medium", "it should be 'short' or 'long'"),
        ("GENERATION_TEMPRATURE", "1", "mean 'PROMPTWIRE_NEWS_DIGEST_GENERATION_TEMPERATURE'"),
        ("TEMPERATURE", "1", "PROMPTWIRE_NEWS_DIGEST_TEMPERATURE is set, but names no setting"),
        ("CONFIG", "{", "PROMPTWIRE_NEWS_DIGEST_CONFIG is not valid JSON"),
        ("CONFIG", '{"stile": "long"}', "unknown setting 'stile' in .*; did you mean 'style'"),
    ],
)
def test_a_wrong_variable_is_named(monkeypatch, variable, text, message):
    monkeypatch.setenv(f"PROMPTWIRE_NEWS_DIGEST_{variable}", text)
    with pytest.raises(InputError, match=message):
        NewsDigest()


def test_a_longer_named_profiles_variables_are_left_to_it(monkeypatch):
    monkeypatch.setenv("PROMPTWIRE_NEWS_DIGEST_V2_GENERATION_NUM_BEAMS", "9")
    assert NewsDigest().generation.num_beams == 2


def test_a_dotenv_file_gives_variables_too(tmp_path):
    (tmp_path / ".env").write_text("PROMPTWIRE_NEWS_DIGEST_STYLE=long\nOTHER=1\n")
    assert NewsDigest(_env_file=tmp_path / ".env").style == "long"


def test_a_required_field_of_the_users_is_asked_for():
    class Keyed(NewsDigest):
        region: str

    with pytest.raises(InputError, match="Keyed needs a value for region"):
        Keyed()


def test_a_profile_comes_back_from_each_dump(monkeypatch):
    profile = NewsDigest(style="long", num_beams=None, top_p=0.5, extras={"team": ["a", 1]})
    monkeypatch.setenv("PROMPTWIRE_NEWS_DIGEST_GENERATION_TOP_K", "3")
    assert profile.to_dict()["generation"] == {
        "max_new_tokens": 64,
        "top_p": 0.5,
        "num_beams": None,
    }
    assert profile.to_dict(flat=True)["top_p"] == 0.5
    for copy in (
        NewsDigest.from_dict(profile.to_dict()),
        NewsDigest.from_dict(profile.to_dict(flat=True)),
        NewsDigest.from_json(profile.to_json()),
        pickle.loads(pickle.dumps(profile)),
    ):
        assert copy.to_dict() == profile.to_dict()
        assert copy.generation.top_k is None


def test_the_first_stored_format_still_opens_and_a_later_one_is_refused():
    text = (Path(__file__).parents[2] / "data" / "profile-v1.json").read_text()
    profile = find_profile("flan-t5").from_json(text)
    assert (profile.model_id, profile.timeout) == ("google/flan-t5-base", 30)
    assert profile.sampling_params() == SamplingParams(
        max_tokens=32, temperature=0, extra_args={"num_beams": 3, "suppress_tokens": [5, 6]}
    )
    with pytest.raises(UnsupportedError, match="reads version 1"):
        NewsDigest.from_json('{"format_version": 2}')


def test_unknown_settings_are_kept_only_where_the_class_says_so():
    class Open(NewsDigest):
        model_config = SettingsConfigDict(extra="allow")

    assert Open.from_json(Open(owner="me").to_json()).owner == "me"
    with pytest.raises(InputError, match="unknown setting 'owner'"):
        NewsDigest(owner="me")


def test_flags_win_over_variables_and_leave_the_others_alone(monkeypatch):
    @click.command()
    @click.option("--own")
    @NewsDigest.click_options
    def command(own, profile):
        click.echo(json.dumps(profile.to_dict(flat=True) | {"own": own}))

    monkeypatch.setenv("PROMPTWIRE_NEWS_DIGEST_STYLE", "long")
    monkeypatch.setenv("PROMPTWIRE_NEWS_DIGEST_CITE", "true")
    monkeypatch.setenv("PROMPTWIRE_NEWS_DIGEST_GENERATION_USE_CACHE", "true")
    flags = ["--own", "x", "--no-cite", "--top-k", "5", "--suppress-tokens", "1,2"]
    values = json.loads(CliRunner().invoke(command, flags).output)
    expected = {"own": "x", "cite": False, "top_k": 5, "suppress_tokens": [1, 2]}
    expected |= {"style": "long", "use_cache": True, "num_beams": 2}
    assert {name: values[name] for name in expected} == expected

    refused = CliRunner().invoke(command, ["--top-k", "many"])
    assert refused.exit_code == 2
    assert "top_k in the flags is str 'many'" in refused.output
    assert "[default: 64]" in CliRunner().invoke(command, ["--help"]).output


def test_a_missing_gpu_fails_before_the_model_is_looked_for(monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    profile = NewsDigest(requires_gpu=True)
    with pytest.raises(UnsupportedError, match="this machine has no GPU"):
        profile.bridge()
    for device in ("cpu", "cpu:0", torch.device("cpu")):
        with pytest.raises(UnsupportedError, match="cannot run on the CPU"):
            profile.bridge_options(device=device)
    assert profile.bridge_options(engine="http://127.0.0.1:1")["engine"] == "http://127.0.0.1:1"


def test_a_missing_requirement_is_named_with_its_install_command():
    needs = ["click>=8", "click<1", "no-such-package", "pywin32; sys_platform == 'none'"]
    with pytest.raises(UnsupportedError, match="run: pip install 'click<1' no-such-package$"):
        NewsDigest(requirements=needs).bridge()


def test_settings_become_the_bridges_options():
    options = NewsDigest(timeout=9, trust_remote_code=True).bridge_options(dtype="float32")
    assert options == {
        "sampling_params": SamplingParams(
            max_tokens=64, temperature=0, extra_args={"num_beams": 2}
        ),
        "trust_remote_code": True,
        "timeout": 9,
        "dtype": "float32",
    }


def test_a_share_of_the_gpus_goes_to_vllm_and_is_refused_elsewhere():
    spread = NewsDigest(workers_per_resource=0.25).bridge_options(engine_options={"seed": 1})
    assert spread["engine"] == "vllm"
    assert spread["engine_options"] == {"tensor_parallel_size": 4, "seed": 1}
    shared = NewsDigest(workers_per_resource=2)
    assert shared.bridge_options()["engine_options"] == {"gpu_memory_utilization": 0.45}
    with pytest.raises(UnsupportedError, match="workers_per_resource"):
        shared.bridge_options(engine="transformers")
    with pytest.raises(InputError, match="workers_per_resource .* whole number"):
        NewsDigest(workers_per_resource=0.4)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("smollm2", models.SMOLLM),
        ("smolvlm", models.SMOLVLM),
        ("flan-t5", models.T5),
        ("whisper", models.WHISPER),
        ("minilm", models.CROSS_ENCODER),
        ("gemma", "google/gemma-2-2b"),
    ],
)
def test_a_shipped_profile_names_its_model_and_suits_every_engine(name, model):
    profile = find_profile(name)()
    assert profile.model_id == model
    assert not profile.bridge_options()["sampling_params"].extra_args


def test_a_users_profile_is_found_by_file_or_module(tmp_path, monkeypatch):
    (tmp_path / "my_profiles.py").write_text(
        "from promptwire.profiles import FlanT5\nclass Mine(FlanT5):\n    tone: str = 'dry'\n"
    )
    (tmp_path / "broken.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    assert find_profile("my_profiles.py:Mine")().tone == "dry"
    assert find_profile("my_profiles:Mine").profile_name == "mine"
    for name, message in [
        ("my_profiles.py:Mien", "did you mean 'Mine'"),
        ("broken.py:Mine", "ZeroDivisionError"),
        ("absent:Mine", "No module named 'absent'"),
        ("gema", "did you mean 'gemma'"),
    ]:
        with pytest.raises(InputError, match=message):
            find_profile(name)
