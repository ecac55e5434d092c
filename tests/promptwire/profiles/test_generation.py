import pytest

from promptwire import InputError, SamplingParams, UnsupportedError
from promptwire.profiles import FlanT5, MiniLM

# It has no generation defaults of its own.
Plain = MiniLM


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({}, {"temperature": 0}),
        ({"do_sample": True}, {}),
        ({"temperature": 1}, {}),
        ({"top_k": 5, "top_p": 0.5}, {"top_k": 5, "top_p": 0.5}),
        ({"typical_p": 0.5}, {"extra_args": {"typical_p": 0.5}}),
        ({"num_return_sequences": 3}, {"n": 3}),
        ({"do_sample": False, "temperature": 1}, {"temperature": 0}),
        (
            {"max_new_tokens": 9, "min_new_tokens": 2, "repetition_penalty": 1.5},
            {"max_tokens": 9, "min_tokens": 2, "repetition_penalty": 1.5, "temperature": 0},
        ),
        ({"eos_token_id": 0}, {"stop_token_ids": [0], "ignore_eos": True, "temperature": 0}),
        (
            {"num_beams": 1, "use_cache": True, "typical_p": 1, "num_beam_groups": 1},
            {"temperature": 0},
        ),
        ({"use_cache": False}, {"temperature": 0, "extra_args": {"use_cache": False}}),
        ({"length_penalty": 0}, {"temperature": 0, "extra_args": {"length_penalty": 0}}),
    ],
)
def test_transformers_names_become_sampling_params(fields, params):
    assert Plain(**fields).sampling_params() == SamplingParams(**params)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("penalty_alpha", 0.6),
        ("num_beam_groups", 2),
        ("diversity_penalty", 1.0),
        ("force_words_ids", [[1]]),
        ("constraints", [{"token_ids": [1]}]),
        ("forced_decoder_ids", [[1, 2]]),
    ],
)
def test_what_transformers_dropped_is_refused_with_that_reason(name, value):
    with pytest.raises(UnsupportedError, match=f"{name} cannot be used: transformers 5 dropped"):
        Plain(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("output_attentions", True),
        ("output_hidden_states", True),
        ("output_scores", True),
        ("pad_token_id", 0),
        ("bos_token_id", 1),
    ],
)
def test_what_only_generate_can_use_converts_but_is_refused_for_a_bridge(name, value):
    profile = Plain(**{name: value})
    assert getattr(profile.to_generation_config(), name) == value
    with pytest.raises(UnsupportedError, match=name):
        profile.bridge()


def test_a_sampling_field_is_not_ignored_beside_do_sample_false():
    with pytest.raises(InputError, match="top_p shapes sampling, but do_sample is false"):
        Plain(do_sample=False, top_p=0.9)


def test_a_sampling_config_does_not_fall_back_to_transformers_top_k():
    config = Plain(temperature=0.7).to_generation_config()
    assert (config.do_sample, config.temperature, config.top_k) == (True, 0.7, 0)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "early_stopping": True},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.3, "forced_eos_token_id": 2},
        {"suppress_tokens": list(range(100, 30000)), "min_new_tokens": 3, "use_cache": False},
        {"eos_token_id": list(range(0, 49152, 3))},
    ],
    ids=lambda fields: next(iter(fields), "greedy"),
)
def test_a_profiles_bridge_gives_the_ids_of_model_generate(tiny_model, fields):
    from transformers import AutoModelForCausalLM

    profile = FlanT5(model_id=tiny_model, max_new_tokens=8, **fields)
    with profile.bridge(engine="transformers", dtype="float32") as bridge:
        result = bridge.complete("The capital of France is")
        prompt = bridge.preprocessor.tokenizer("The capital of France is", return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    expected = model.generate(**prompt, generation_config=profile.to_generation_config())
    assert [output.token_ids for output in result.outputs] == expected[:, 5:].tolist()
