"""Each setting of a config is applied, refused by name, or listed as not applying."""

import json
from pathlib import Path

import pytest
import yaml

from promptwire import InputError, SamplingParams, UnsupportedError
from promptwire.evaluation._bridge import engine_options, locate_model
from promptwire.evaluation._config import config_of, read_config
from promptwire.evaluation._datasets import find_datasets, read_dataset

DATA = Path(__file__).parents[2] / "data" / "evaluation"


def settings_of(**tree):
    return config_of({"prompt_json_path": "*.json"} | tree).settings


def listed(settings):
    return sorted(place for places in settings.unused.values() for place in places)


def test_a_tensorrt_config_samples_by_the_tools_defaults():
    settings = settings_of(runner={"engine_dir": "m"})
    assert settings.params == SamplingParams(top_k=50, top_p=0.9)
    assert (settings.max_model_len, settings.max_tokens_cap, settings.unused) == (2048, None, {})


def test_every_tensorrt_setting_of_a_reply_is_applied():
    settings = settings_of(
        runner={
            "num_beams": 3,
            "end_id": 7,
            "stop_words": ["Q:"],
            "bad_words": ["no"],
            "lora_dir": "adapter",
            "lora_task_uids": [0],
        },
        generation_config={
            "do_sample": True,
            "num_return_sequences": 2,
            "top_p": 0,
            "top_k": "5",
            "temperature": ".5",
            "repetition_penalty": 1.1,
            "length_penalty": 2,
            "early_stopping": "yes",
            "presence_penalty": 0.1,
            "frequency_penalty": 0.2,
            "no_repeat_ngram_size": 2,
            "random_seed": 1,
        },
    )
    beams = {"num_beams": 3, "length_penalty": 2, "early_stopping": True}
    assert settings.params == SamplingParams(
        n=2,
        temperature=0.5,
        top_k=5,
        repetition_penalty=1.1,
        presence_penalty=0.1,
        frequency_penalty=0.2,
        seed=1,
        stop=["Q:"],
        bad_words=["no"],
        stop_token_ids=[7],
        ignore_eos=True,
        lora_adapter="adapter",
        extra_args=beams | {"no_repeat_ngram_size": 2},
    )
    assert engine_options(settings, "vllm") == {"enable_lora": True}


def test_beams_do_not_sample_unless_asked_to():
    assert settings_of(runner={"num_beams": 2}).params.temperature == 0


RUNNER = {
    "tp": 2,
    "pp": 1,
    "enable_chunked_context": False,
    "kv_cache_enable_block_reuse": False,
    "kv_cache_free_gpu_memory_fraction": 0.8,
    "max_tokens_in_paged_kv_cache": 100,
}


def test_runner_settings_become_vllms_own():
    settings = settings_of(runner=RUNNER)
    assert engine_options(settings, "vllm") == {
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 1,
        "enable_chunked_prefill": False,
        "enable_prefix_caching": False,
        "gpu_memory_utilization": 0.8,
        "block_size": 32,
        "num_gpu_blocks_override": 4,
    }
    assert not settings.unused


def test_runner_settings_that_an_engine_lacks_are_listed():
    settings = settings_of(runner=RUNNER)
    options = engine_options(settings, "transformers")
    assert options == {"prefix_cache_bytes": 0, "max_running_tokens": 100}
    lacking = ["enable_chunked_context", "kv_cache_free_gpu_memory_fraction", "tp"]
    assert listed(settings) == [f"runner.{name}" for name in lacking]
    settings = settings_of(runner=RUNNER)
    assert engine_options(settings, None) == {}
    assert len(listed(settings)) == len(RUNNER)


def test_what_has_no_effect_is_listed():
    settings = settings_of(
        runner={
            "medusa_choices": "[[0]]",
            "vocab_file": None,
            "max_seq_length": 9,
            "streaming": True,
        },
        generation_config={"do_sample": False, "top_k": 3, "length_penalty": 2},
        tokenizer={"padding_side": "right"},
        wandb={"launch": True},
    )
    assert listed(settings) == [
        "generation_config.length_penalty",
        "generation_config.top_k",
        "runner.max_seq_length (did you mean 'max_seq_len'?)",
        "runner.medusa_choices",
        "runner.streaming",
        "tokenizer.padding_side",
        "wandb.launch",
    ]


def test_a_config_of_the_vllm_module_is_read():
    settings = settings_of(
        model={"model": "m", "quantization": "fp8", "tensor_parallel_size": 2},
        tokenizer={"pretrained_model_name_or_path": "t", "trust_remote_code": True},
        generation_config={"temperature": 0.0, "top_k": -1, "max_tokens": 9, "best_of": None},
    )
    assert (settings.model, settings.tokenizer, settings.trust_remote_code) == ("m", "t", True)
    assert (settings.dtype, settings.max_model_len, settings.max_tokens_override) == (
        "bfloat16",
        4096,
        9,
    )
    assert settings.params == SamplingParams(temperature=0, max_tokens=9)
    assert engine_options(settings, "vllm") == {"quantization": "fp8", "tensor_parallel_size": 2}
    with pytest.raises(UnsupportedError, match="model.quantization cannot be applied"):
        engine_options(settings, "transformers")


def test_a_config_of_the_transformers_module_keeps_transformers_defaults():
    model = {"pretrained_model_name_or_path": "m", "torch_dtype": "float32", "device_map": "cpu"}
    greedy = settings_of(
        model=model, generation_config={"top_p": 0.5}, pipeline_kwargs={"batch_size": 8}
    )
    assert (greedy.params, greedy.dtype, greedy.device) == (
        SamplingParams(temperature=0),
        "float32",
        "cpu",
    )
    assert listed(greedy) == ["generation_config.top_p", "pipeline_kwargs.batch_size"]
    sampled = settings_of(model=model, generation_config={"do_sample": True, "typical_p": 0.5})
    assert sampled.params == SamplingParams(top_k=50, extra_args={"typical_p": 0.5})


def test_sampling_settings_beside_do_sample_false_are_listed():
    settings = settings_of(
        model={"pretrained_model_name_or_path": "m"},
        generation_config={"do_sample": False, "temperature": 0.7},
    )
    assert settings.params == SamplingParams(temperature=0)
    assert listed(settings) == ["generation_config.temperature"]


def test_a_whole_max_tokens_may_be_written_as_a_float():
    settings = settings_of(model={"model": "m"}, generation_config={"max_tokens": 9.0})
    assert settings.params.replace(max_tokens=settings.max_tokens_override).max_tokens == 9


@pytest.mark.parametrize(
    ("model", "name"),
    [("model", "min_tokens"), ("pretrained_model_name_or_path", "min_new_tokens")],
)
def test_a_long_minimum_is_left_for_each_datasets_length_to_bound(model, name):
    settings = settings_of(model={model: "m"}, generation_config={name: 300})
    assert settings.params.min_tokens == 300
    assert (settings.max_tokens_override, settings.max_tokens_cap) == (None, None)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"generation_confg": {}}, "did you mean 'generation_config'"),
        (
            {"generation_config": {"temprature": 1}},
            "in generation_config; did you mean 'temperature'",
        ),
        ({"generation_config": {"top_p": 1.5}}, "generation_config.top_p is float 1.5"),
        (
            {"generation_config": {"presence_penalty": 3}},
            "generation_config: presence_penalty is 3",
        ),
        ({"generation_config": {"lora_uids": ["0", "1"]}}, "generation_config.lora_uids must be"),
        ({"generation_config": {"lora_uids": ["0"]}}, "runner.lora_dir is missing"),
        ({"runner": {"tp": True}}, "runner.tp is bool True"),
        ({"runner": {"stop_words": ["a", ""]}}, r"runner.stop_words\[1\]"),
        ({"runner": []}, "runner is a list"),
        ({"runner": {"tp": 1}, "model": {"model": "m"}}, "not both"),
        ({"model": {"dtype": "float16"}}, "model.model is missing"),
        ({"model": {"model": "m", "reasoning_parser": "qwen3"}}, "model.reasoning_parser"),
        ({"model": {"model": "m"}, "generation_config": {"best_of": 4}}, "best_of"),
        ({"model": {"pretrained_model_name_or_path": "m", "load_in_4bit": True}}, "load_in_4bit"),
        ({"tokenize_kwargs": {"padding": True}}, "tokenize_kwargs.padding cannot be applied"),
        ({"prompt_json_path": []}, "prompt_json_path"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(tree, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        settings_of(**tree)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    text = (DATA / "tensorrt.yaml").read_text(encoding="utf-8")
    (tmp_path / "c.yaml").write_text(text, encoding=encoding, newline="\r\n")
    config = read_config(tmp_path / "c.yaml", {})
    assert config.tree == yaml.safe_load(text)
    assert config.settings.params.stop == ("###", "質問:")


def test_a_built_engine_gives_way_to_the_model_beside_it(tmp_path):
    (tmp_path / "rank0.engine").touch()
    notes = []
    settings = settings_of(runner={"engine_dir": str(tmp_path), "tokenizer_dir": "org/model"})
    assert locate_model(settings, None, notes.append) == settings.model == "org/model"
    assert "built TensorRT engine" in notes[0]
    with pytest.raises(UnsupportedError, match="built TensorRT engine"):
        locate_model(settings_of(runner={"engine_dir": str(tmp_path)}), None, notes.append)


def test_a_mistyped_folder_never_runs_another_model():
    settings = settings_of(runner={"engine_dir": "/no/such", "tokenizer_dir": "org/model"})
    with pytest.raises(InputError, match="runner.engine_dir is '/no/such', which is not a folder"):
        locate_model(settings, None, print)


def test_an_adapters_folder_runs_on_its_base_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    settings = settings_of(model={"pretrained_model_name_or_path": str(tmp_path)})
    locate_model(settings, None, print)
    assert (settings.model, settings.params.lora_adapter) == ("org/base", str(tmp_path))


GOOD = {"target_dataset": "a", "output_length": 4, "samples": [{"prompt": "Hi"}]}


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ([GOOD], "the file must be a dict"),
        ({"samples": []}, "target_dataset is missing"),
        (GOOD | {"target_dataset": "../a"}, "cannot be a file's name"),
        (GOOD | {"output_length": 0}, "output_length is 0"),
        (GOOD | {"output_length": 1.5}, "output_length must be an integer"),
        (GOOD | {"config": {"output_length_delta": -4}}, "output_length_delta is -4"),
        (GOOD | {"samples": [{"prompt": "Hi"}, {"text": "Hi"}]}, r"samples\[1\].prompt is missing"),
        (GOOD | {"samples": [{"prompt": None}]}, r"samples\[0\].prompt must be a string"),
    ],
)
def test_a_wrong_prompt_file_is_refused_by_place(tmp_path, tree, message):
    (tmp_path / "a.json").write_text(json.dumps(tree))
    with pytest.raises(InputError, match=f"a.json: .*{message}"):
        read_dataset(str(tmp_path / "a.json"))


@pytest.mark.parametrize("length", [4.0, "4"])
def test_a_whole_length_may_be_spelt_as_other_tools_write_it(tmp_path, length):
    (tmp_path / "a.json").write_text(json.dumps(GOOD | {"output_length": length}), "utf-8-sig")
    assert read_dataset(str(tmp_path / "a.json")).max_tokens == 4


def test_patterns_must_match_and_datasets_must_differ(tmp_path):
    (tmp_path / "[a].json").write_text(json.dumps(GOOD))
    every = str(tmp_path / "*.json")
    assert list(find_datasets([every, str(tmp_path / "[a].json")])) == ["a"]
    with pytest.raises(InputError, match="no file matches"):
        find_datasets([every, str(tmp_path / "*.yaml")])
    (tmp_path / "b.json").write_text(json.dumps(GOOD))
    with pytest.raises(InputError, match="both have the target_dataset 'a'"):
        find_datasets([every])


def test_the_tools_default_device_map_spreads_a_model_over_the_gpus():
    settings = settings_of(model={"pretrained_model_name_or_path": "m"})
    assert engine_options(settings, "transformers") == {"device_map": "auto"}
    assert engine_options(settings, "vllm") == {}
    assert "model.device_map" not in listed(settings)
