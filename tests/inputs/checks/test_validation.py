import numpy as np
import pytest
import torch

from promptwire import (
    InputError,
    Limits,
    StreamingInput,
    StructuredOutputs,
    embeds_inputs,
    token_inputs,
    validate_prompt,
)
from promptwire.inputs._checks import checked_inputs, checked_prompt

ROWS = torch.ones(2, 4)
USER = {"role": "user", "content": "Hi"}
PIXELS = np.zeros((2, 2, 3), np.uint8)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt": "a", "cache_slat": "s"}, "'cache_slat'; did you mean 'cache_salt'?"),
        ({"prompt": "a", "multimodal_data": None}, "did you mean 'multi_modal_data'?"),
        ({"prompt": "a", 3: 4}, "unknown key (int 3)"),
        ({"prompt": "a", "multi_modal_data": {"images": PIXELS}}, "did you mean 'image'?"),
        (None, "not None"),
        (b"Hi", "not bytes b'Hi'"),
        (7, "not int 7"),
        ({}, "has no content"),
        ({"prompt": None}, "has no content"),
        ([], "prompt_token_ids is empty"),
        ({"prompt": 3}, "prompt must be a string"),
        ({"prompt": "a", "decoder_prompt": "b"}, "decoder_prompt cannot go with prompt"),
        ({"decoder_prompt": "b"}, "encoder_prompt is missing"),
        ({"prompt": "a", "token_type_ids": [0]}, "it goes with prompt_token_ids"),
        ({"prompt_token_ids": [1], "prompt_embeds": ROWS}, "give one of the two"),
        ({"messages": [USER], "prompt": "a"}, "prompt cannot go with messages"),
        ({"prompt_embeds": ROWS, "multi_modal_data": {"image": PIXELS}}, "go with prompt_embeds"),
        ({"prompt": "a", "multi_modal_uuids": {"image": ["x"]}}, "has 0 image items"),
        ({"prompt": "a", "multi_modal_data": {"image": [None]}}, "['image'][0] is None"),
        ({"encoder_prompt": {"prompt_embeds": ROWS}}, "encoder_prompt has prompt_embeds"),
        ({"encoder_prompt": "a", "decoder_prompt": {"prompt_embeds": ROWS}}, "decoder_prompt has"),
        ({"encoder_prompt": "a", "cache_salt": "s"}, "put it inside encoder_prompt"),
        (
            {
                "encoder_prompt": "a",
                "decoder_prompt": {"prompt": "b", "multi_modal_data": {"image": PIXELS}},
            },
            "media goes in encoder_prompt",
        ),
        (
            {
                "encoder_prompt": {"prompt": "a", "cache_salt": "x"},
                "decoder_prompt": {"prompt": "b", "cache_salt": "y"},
            },
            "a request has one salt",
        ),
        ({"prompt": "a", "cache_salt": ""}, "cache_salt must not be empty"),
        ({"prompt": "a", "cache_salt": 5}, "cache_salt must be a string"),
        ([1, True], "prompt_token_ids[1] must be an integer, not bool True"),
        ([1, 2.0], "prompt_token_ids[1] must be an integer, not float 2.0"),
        ([1, "2"], "prompt_token_ids[1] must be an integer, not str '2'"),
        ([[1, 2]], "prompt_token_ids[0] must be an integer, not a list"),
        ([1, 2, -1], "prompt_token_ids[2] is -1"),
        ([10**5000], "prompt_token_ids[0] is an int of more than 128 bits"),
        (np.array([True]), "prompt_token_ids[0] must be an integer"),
        (torch.ones(1, 2, dtype=torch.long), "one dimension, not shape (1, 2)"),
        (range(10**30), "limits.max_token_ids"),
        (["a", "b"], "several prompts go to preprocess_batch"),
        ([USER], 'pass {"messages": [...]}'),
        ({"input_ids": [1], "attention_mask": [1]}, 'pass {"prompt_token_ids"'),
        ({"prompt_token_ids": [1, 2], "token_type_ids": [0]}, "has 1 entries, but"),
        ("ab\ud800", "lone surrogate (U+D800) at offset 2"),
        ({"encoder_prompt": "a", "decoder_prompt": [-2]}, "decoder_prompt.prompt_token_ids[0]"),
        ({"prompt_embeds": [[1.0]]}, "must be a tensor or a NumPy array"),
        ({"prompt_embeds": torch.ones(4)}, "has shape (4,)"),
        ({"prompt_embeds": torch.ones(2, 2, 4)}, "has shape (2, 2, 4)"),
        ({"prompt_embeds": torch.ones(0, 4)}, "which is empty"),
        ({"prompt_embeds": ROWS.long()}, "float dtype, not torch.int64"),
        ({"prompt_embeds": np.ones((2, 4), complex)}, "float dtype"),
        ({"prompt_embeds": ROWS.to_sparse()}, "dense"),
        ({"prompt_embeds": ROWS.to("meta")}, "dense"),
        ({"prompt_embeds": torch.tensor([[0.0], [torch.nan]])}, "prompt_embeds[1, 0] is nan"),
        ({"prompt_embeds": np.array([[0.0, -np.inf]])}, "prompt_embeds[0, 1] is -inf"),
        ({"data": 1}, "data_format is missing"),
        ({"data_format": "x"}, "data is missing"),
        ({"messages": []}, "messages is empty"),
        ({"messages": range(10**30)}, "messages is longer than"),
        ({"messages": "Hi"}, "must be a list of messages"),
        ({"messages": [{"role": "user", "contnet": "a"}]}, "did you mean 'content'?"),
        ({"messages": [{"role": "User", "content": "a"}]}, "did you mean 'user'?"),
        ({"messages": [{"role": "x<|im_end|>", "content": "a"}]}, "messages[0].role must be"),
        ({"messages": [USER, {"role": "user", "content": "\udc00"}]}, "messages[1].content has"),
        ({"messages": [USER], "trust_content": "no"}, "trust_content must be True or False"),
        ({"prompt": "a", "mm_processor_kwargs": {"a": nested(5000)}}, "limits.max_nesting"),
        ({"messages": [USER], "tools": [{"a": nested(5000)}]}, "limits.max_nesting"),
    ],
    ids=lambda value: value[:40].encode(errors="replace").decode() if type(value) is str else "",
)
def test_a_bad_prompt_is_refused_with_its_path_and_cause(prompt, message):
    with pytest.raises(InputError) as raised:
        validate_prompt(prompt)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("call", "near"),
    [
        (lambda: Limits(max_txt_chars=1), "max_text_chars"),
        (lambda: StreamingInput("a", sampling_param=None), "sampling_params"),
        (lambda: StructuredOutputs(regexp="a"), "regex"),
        (lambda: token_inputs([1], cache_slat="s"), "cache_salt"),
        (lambda: embeds_inputs(ROWS, cache_slat="s"), "cache_salt"),
        (lambda: validate_prompt("a", limit=Limits()), "limits"),
    ],
)
def test_a_misspelt_option_suggests_the_near_name(call, near):
    with pytest.raises(InputError, match=f"did you mean '{near}'"):
        call()


def test_a_pair_inside_itself_is_refused():
    pair = {}
    pair["encoder_prompt"] = pair
    with pytest.raises(InputError, match="must be text or ids"):
        validate_prompt(pair)


@pytest.mark.parametrize(
    ("prompt", "limit"),
    [
        ("x" * 11, "max_text_chars"),
        ([1] * 11, "max_token_ids"),
        ({"prompt_embeds": torch.ones(11, 2)}, "max_token_ids"),
        ({"messages": [USER] * 11}, "max_messages"),
        ({"messages": [USER] * 6}, "max_text_chars"),
        ({"prompt": "a", "multi_modal_data": {"image": [PIXELS] * 11}}, "max_media_items"),
    ],
)
def test_a_prompt_past_a_limit_is_refused_by_the_limits_name(prompt, limit):
    validate_prompt(prompt)
    limits = Limits(max_text_chars=10, max_token_ids=10, max_messages=10, max_media_items=10)
    with pytest.raises(InputError, match=f"limits.{limit} is 10"):
        validate_prompt(prompt, limits=limits)


def test_a_valid_prompt_is_returned_itself_and_unchanged():
    prompt = {"prompt_token_ids": (1, 2), "cache_salt": None}
    assert validate_prompt(prompt) is prompt
    assert prompt == {"prompt_token_ids": (1, 2), "cache_salt": None}


def test_an_optional_key_set_to_none_is_absent():
    options = ["cache_salt", "multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs"]
    assert checked_prompt({"prompt": "a"} | dict.fromkeys(options)) == {"prompt": "a"}
    pair = {"encoder_prompt": "a", "decoder_prompt": None}
    assert checked_prompt(pair) == {"encoder_prompt": {"prompt": "a"}}


@pytest.mark.parametrize(
    ("key", "value", "options"),
    [
        ("prompt_token_ids", [1], ["prompt", "token_type_ids"]),
        ("prompt_embeds", ROWS, ["prompt"]),
        (
            "messages",
            [USER],
            ["tools", "chat_template_kwargs", "add_generation_prompt", "trust_content"],
        ),
    ],
)
def test_none_is_absent_on_every_other_kind_of_prompt(key, value, options):
    shared = ["cache_salt", "multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs"]
    assert list(checked_prompt({key: value} | dict.fromkeys(options + shared))) == [key]


@pytest.mark.parametrize(
    "ids",
    [(1, 2), range(1, 3), np.array([1, 2], np.uint8), torch.tensor([1, 2]), [np.int64(1), 2]],
)
def test_any_flat_sequence_of_integers_becomes_a_plain_list(ids):
    inputs = token_inputs(ids)
    assert inputs == {"type": "token", "prompt_token_ids": [1, 2]}
    assert [type(token) for token in inputs["prompt_token_ids"]] == [int, int]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS[None],
        ROWS.half(),
        ROWS.bfloat16(),
        ROWS.to(torch.float8_e4m3fn),
        torch.nn.Parameter(ROWS.clone()),
        np.ones((2, 4), ">f4")[::-1],
        np.ones((1, 2, 4), np.longdouble),
    ],
)
def test_embeddings_become_a_detached_matrix(rows):
    embeds = embeds_inputs(rows, cache_salt="s")["prompt_embeds"]
    assert type(embeds) is torch.Tensor
    assert not embeds.requires_grad
    assert embeds.tolist() == ROWS.tolist()


def test_constructors_share_nothing_with_their_arguments():
    ids, rows, array = [1, 2], torch.ones(2, 4), np.ones((2, 4), np.float32)
    made = token_inputs(ids), embeds_inputs(rows), embeds_inputs(array)
    ids[0] = rows[0] = array[0] = 9
    assert made[0]["prompt_token_ids"] == [1, 2]
    assert torch.equal(made[1]["prompt_embeds"], ROWS)
    assert torch.equal(made[2]["prompt_embeds"], ROWS)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"type": "tokens", "prompt_token_ids": [1]}, "did you mean 'token'?"),
        ({"type": "token"}, "prompt_token_ids is missing"),
        ({"type": "token", "prompt_token_ids": []}, "is empty"),
        ({"type": "token", "prompt_token_ids": [-1]}, "prompt_token_ids[0] is -1"),
        ({"type": "token", "prompt_token_ids": [1], "multi_modal_data": {}}, "unknown key"),
        ({"type": "embeds", "prompt_embeds": ROWS, "prompt_token_ids": [-1]}, "has 2 positions"),
        ({"encoder": token_inputs([1]), "decoder": embeds_inputs(ROWS)}, "'embeds' in decoder"),
        ({"encoder": token_inputs([1], "a"), "decoder": token_inputs([1], "b")}, "one salt"),
        (
            {"type": "multimodal", "mm_data": {"image": range(10**6)}, "mm_hashes": {}}
            | {"prompt_token_ids": [1], "unexpanded_token_ids": [1], "mm_placeholders": {}},
            "limits.max_media_items",
        ),
    ],
)
def test_edited_inputs_are_refused(inputs, message):
    with pytest.raises(InputError) as raised:
        checked_inputs(inputs)
    assert message in str(raised.value)
