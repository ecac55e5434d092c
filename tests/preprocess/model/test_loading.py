import copy
import json
import pickle

import pytest
import transformers
from huggingface_hub import errors

from promptwire import InputError, InputPreprocessor
from promptwire.preprocess import pipeline_of
from support.tokenizer_families import reference

load = InputPreprocessor.from_pretrained


def facts(pre):
    model = pre.model
    return model.vocab_size, model.hidden_size, model.max_model_len, model.task


def test_a_models_facts_come_from_its_configs(pre, t5, bart, bert):
    assert facts(pre) == (49152, 576, 8192, "generate")
    assert facts(t5) == (32128, 512, 512, "generate")
    assert facts(bart) == (50264, 1024, 1024, "generate")
    assert facts(bert) == (30522, 384, 512, "score")
    assert (pre.model.eos_token_ids, t5.model.eos_token_ids) == ((2,), (1,))


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ("OPTConfig", {"word_embed_proj_dim": 512}, (50272, 512, 2048, "generate")),
        ("GPT2Config", {}, (50257, 768, 1024, "generate")),
        ("BloomConfig", {}, (250880, 64, 2048, "generate")),
        ("BertConfig", {"architectures": ["BertForMaskedLM"]}, (30522, 768, 512, "none")),
        ("LlavaConfig", {}, (32000, 4096, 2048, "generate")),
        (
            "LlamaConfig",
            {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
            (32000, 4096, 8192, "generate"),
        ),
    ],
)
def test_each_architectures_own_names_are_read(build, config, options, expected):
    assert facts(build(getattr(transformers, config)(**options))) == expected


def test_robertas_two_unusable_positions_are_not_counted(build):
    classes = ["RobertaForSequenceClassification"]
    config = transformers.RobertaConfig(max_position_embeddings=514, architectures=classes)
    assert build(config, "bert").model.max_model_len == 512


def test_max_model_len_may_be_raised_only_where_positions_are_relative(build, llama, t5):
    assert build(llama.model.config, max_model_len=10).model.max_model_len == 10
    assert build(t5.model.config, max_model_len=4096).model.max_model_len == 4096
    with pytest.raises(InputError, match="max_model_len is 65, but this model has 64"):
        build(llama.model.config, max_model_len=65)


def test_a_loaded_model_gives_its_own_table_and_dtype(llama):
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    model.resize_token_embeddings(2000, mean_resizing=False)
    with pytest.raises(InputError, match="pass tokenizer="):
        load(model)
    pre = load(model, tokenizer=llama.tokenizer)
    assert (*facts(pre), pre.model.dtype) == (2000, 8, 1024, "generate", "bfloat16")
    assert pipeline_of(pre).loaded_model is model
    assert pipeline_of(pickle.loads(pickle.dumps(pre))).loaded_model is None


def test_a_preprocessor_pickles_with_its_options(build, llama):
    template = "{{ messages[0].content }}!"
    pre = build(llama.model.config, max_model_len=9, chat_template=template)
    unpickled = pickle.loads(pickle.dumps(pre))
    assert unpickled.model.max_model_len == 9
    chat = {"messages": [{"role": "user", "content": "a"}]}
    assert unpickled.token_ids(chat) == reference("llama2").encode("a!", add_special_tokens=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "flaot32"}, "did you mean 'float32'"),
        ({"max_model_len": 0}, "max_model_len"),
        ({"limits": {}}, "limits must be a Limits"),
        ({"tokenizer": 3}, "tokenizer must be"),
        ({"trust_remote_code": "no"}, "trust_remote_code"),
        ({"media_cache_bytes": -1}, "media_cache_bytes"),
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
    ],
)
def test_a_wrong_option_is_refused_at_once(llama, options, message):
    with pytest.raises(InputError, match=message):
        load(llama.model.name, **{"tokenizer": llama.tokenizer} | options)


def test_a_wrong_folder_is_explained(tmp_path):
    def refused(model, message):
        with pytest.raises(InputError, match=message):
            load(model)

    config = tmp_path / "config.json"
    refused(None, "model must be a hub name")
    refused("not a name", "neither a folder nor a valid hub name")
    refused(tmp_path / "absent", "does not exist")
    refused(tmp_path, "has no config.json")
    config.write_text("{")
    refused(config, "is a file")
    refused(tmp_path, "not a valid JSON")
    config.write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    refused(tmp_path, "trust_remote_code=True")
    config.write_text(json.dumps({"model_type": "gpt2"}))
    refused(tmp_path, "has no tokenizer files")


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [
        (errors.GatedRepoError, 403, "ask for access at https://huggingface.co/an/other.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, 404, "no folder or hub model has that name"),
        (errors.RevisionNotFoundError, 404, "no revision 'v9'"),
        (errors.LocalEntryNotFoundError, None, "hub cannot be reached"),
    ],
)
def test_a_hub_failure_says_what_to_do(monkeypatch, kind, status, message):
    def fail(*args, **kwargs):
        error = kind.__new__(kind)
        error.response = type("Response", (), {"status_code": status})
        raise error

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", fail)
    with pytest.raises(InputError, match=message):
        load("an/other", revision="v9")


def test_copies_of_a_unigram_tokenizer_break_ties_as_the_original_does(t5):
    text = " ".join(f"{sign * count}x" for sign in "_.!-01a=" for count in range(1, 60))
    expected = t5.tokenizer.encode(text, verbose=False)
    for pre in (t5, pickle.loads(pickle.dumps(t5)), copy.copy(t5)):
        assert pipeline_of(pre).tokenizer.encode(text) == expected


@pytest.mark.parametrize("model_type", ["qwen2", "llama", "gemma", "bert", "camembert", "t5"])
def test_tokenizer_settings_without_a_vocabulary_are_refused(tmp_path, model_type):
    from transformers import AutoConfig, AutoTokenizer

    AutoConfig.for_model(model_type, decoder_start_token_id=0).save_pretrained(tmp_path)
    added = {str(200 + i): {"content": f"<tool_{i}>", "special": False} for i in range(20)}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    with pytest.raises(InputError, match="no tokenizer files|cannot load the tokenizer"):
        InputPreprocessor.from_pretrained(tmp_path)
    if model_type == "qwen2":
        with pytest.raises(InputError, match="the tokenizer has no vocabulary"):
            InputPreprocessor.from_pretrained(
                tmp_path, tokenizer=AutoTokenizer.from_pretrained(tmp_path)
            )
