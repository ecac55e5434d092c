"""The shape of a prompt, text and ids, through the preprocessor."""

import copy
import pickle

import numpy as np
import pytest
import torch

from promptwire import ContextLengthError, InputError, Limits
from promptwire.preprocess import pipeline_of


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt": "a", "cache_slat": "s"}, "did you mean 'cache_salt'"),
        ({"prompt": "a", "multimodal_data": {}}, "did you mean 'multi_modal_data'"),
        (None, "not None"),
        (b"a", "not bytes"),
        (3, "not int"),
        ({}, "no content"),
        ("", "has no tokens"),
        ("\x04", "has no tokens"),
        ([], "is empty"),
        ({"prompt": "a", "decoder_prompt": "b"}, "decoder_prompt cannot go with prompt"),
        ({"prompt": "a", "multi_modal_uuids": {"image": ["u"]}}, "uuid"),
        ({"encoder_prompt": "a", "decoder_prompt": "b"}, "decoder-only"),
        ({"encoder_prompt": "a"}, "decoder-only"),
        ({"prompt": "a", "cache_salt": ""}, "cache_salt must not be empty"),
        ({"prompt": "a", "cache_salt": 1}, "cache_salt must be a string"),
        ([1, True], r"prompt_token_ids\[1\]"),
        ([1, 2.0], r"prompt_token_ids\[1\]"),
        ([1, "2"], r"prompt_token_ids\[1\]"),
        ([1, [2]], r"prompt_token_ids\[1\]"),
        ([1, -1], r"prompt_token_ids\[1\]"),
        ([1, 2, 3, 49152], r"prompt_token_ids\[3\] is 49152, but .* from 0 to 49151"),
        ({"input_ids": [1]}, "prompt_token_ids"),
        ({"prompt_token_ids": [1, 2], "token_type_ids": [0]}, "token_type_ids has 1"),
        ("ab\ud800", "offset 2"),
        pytest.param("é" * 40_000 + "\udfff", r"U\+DFFF\) at offset 40000", id="late surrogate"),
    ],
)
def test_a_wrong_prompt_is_refused_with_its_cause(pre, prompt, message):
    with pytest.raises(InputError, match=message):
        pre.preprocess(prompt)
    with pytest.raises(InputError, match=r"prompts\[1\]"):
        pre.preprocess_batch(["fine", prompt])


@pytest.mark.parametrize(
    "method", ["preprocess", "preprocess_batch", "token_ids", "preprocess_pairs"]
)
def test_a_misspelt_option_suggests_the_near_name(pre, method):
    with pytest.raises(InputError, match="'max_lenght'; did you mean 'max_length'"):
        getattr(pre, method)("a", max_lenght=5)


def test_text_has_the_tokenizers_ids_and_no_other_key(pre, reference_tokenizer):
    expected = {"type": "token", "prompt_token_ids": reference_tokenizer.encode("a  1 2")}
    assert pre.preprocess("a  1 2") == expected
    none = dict.fromkeys(["cache_salt", "multi_modal_data", "mm_processor_kwargs"])
    assert pre.preprocess({"prompt": "a  1 2", **none}) == expected


@pytest.mark.parametrize(
    "ids",
    [(5, 6), range(5, 7), np.array([5, 6]), torch.tensor([5, 6]), [np.int64(5), np.int64(6)]],
)
def test_ids_of_any_kind_become_a_list_of_ints(pre, ids):
    for prompt in (ids, {"prompt_token_ids": ids, "prompt": "only a label"}):
        result = pre.token_ids(prompt)
        assert result == [5, 6]
        assert {type(token) for token in result} == {int}


@pytest.mark.parametrize(
    "prompt",
    [
        {"prompt": "a"},
        {"prompt_token_ids": [1]},
        {"prompt_embeds": torch.ones(1, 576)},
        {"messages": [{"role": "user", "content": "a"}]},
    ],
)
@pytest.mark.parametrize("options", [{}, {"max_length": 50, "truncate": "left"}])
def test_a_salt_is_kept_on_every_kind_of_prompt(pre, prompt, options):
    assert pre.preprocess({**prompt, "cache_salt": "s"}, **options)["cache_salt"] == "s"


def test_neither_side_sees_the_others_changes(pre):
    prompt = {"prompt_token_ids": [1, 2], "token_type_ids": [0, 1]}
    original = copy.deepcopy(prompt)
    first, second = pre.preprocess(prompt), pre.preprocess(prompt)
    first["prompt_token_ids"].append(9)
    first["token_type_ids"].append(9)
    assert prompt == original
    prompt["prompt_token_ids"].append(7)
    assert second == {"type": "token", **original}


def test_an_id_between_the_tokenizers_size_and_the_tables_is_accepted_and_has_no_text(t5):
    assert len(t5.tokenizer) <= 32110 < t5.model.vocab_size
    assert t5.token_ids([32110]) == [32110]
    assert t5.decode([32110]) == ""
    with pytest.raises(InputError, match=r"ids\[0\] is 32128"):
        t5.decode([32128])


def test_text_with_a_token_that_the_model_lacks_is_refused(bart):
    for call in (bart.preprocess, lambda text: bart.preprocess_batch([text])):
        with pytest.raises(InputError, match="'<mask>', whose id is 50264"):
            call("a <mask>")


def test_token_types_are_carried_and_must_be_in_the_models_table(bert):
    prompt = {"prompt_token_ids": [101, 5, 102], "token_type_ids": [0, 1, 1]}
    assert bert.preprocess(prompt) == {"type": "token", **prompt}
    with pytest.raises(InputError, match=r"token_type_ids\[2\] is 2"):
        bert.preprocess({**prompt, "token_type_ids": [0, 1, 2]})


def test_text_gets_one_bos_whether_or_not_it_starts_with_one(llama):
    assert llama.tokenizer.encode("<s>Hi")[:2] == [1, 1]
    assert llama.token_ids("<s>Hi") == llama.tokenizer.encode("<s>Hi")[1:]
    assert llama.token_ids("Hi") == llama.tokenizer.encode("Hi")
    assert llama.token_ids("Hi")[0] == 1
    assert llama.preprocess_batch(["<s>Hi"]) == [llama.preprocess("<s>Hi")]


def test_a_prompt_longer_than_the_context_is_refused_with_both_lengths(pre):
    assert len(pre.token_ids([1] * 8192)) == 8192
    with pytest.raises(ContextLengthError, match=r"8193 tokens.*8192") as caught:
        pre.preprocess([1] * 8193, max_length=10**6)
    assert (caught.value.length, caught.value.limit) == (8193, 8192)


def test_text_over_the_limit_is_refused_before_it_is_tokenized(pre, monkeypatch):
    monkeypatch.setattr(pipeline_of(pre), "tokenizer", None)
    with pytest.raises(InputError, match="max_text_chars"):
        pre.preprocess("a " * 50_000_000, truncate="left")


def test_limits_can_be_set(build, llama):
    strict = build(llama.model.config, limits=Limits(max_text_chars=3))
    for call in (strict.preprocess, lambda text: strict.preprocess_batch([text])):
        with pytest.raises(InputError, match="max_text_chars is 3"):
            call("four")


def test_processed_inputs_come_back_equal_and_are_checked_again(pre):
    inputs = pre.preprocess({"prompt": "a b c", "cache_salt": "s"}, max_length=2, truncate="left")
    again = pre.preprocess(pickle.loads(pickle.dumps(inputs)))
    assert again == inputs
    assert pre.preprocess(inputs)["prompt_token_ids"] is not inputs["prompt_token_ids"]
    assert pre.preprocess(inputs, max_length=1, truncate="left")["truncated_tokens"] == 2
    inputs["prompt_token_ids"].append(49152)
    with pytest.raises(InputError, match=r"prompt_token_ids\[2\]"):
        pre.preprocess(inputs)
