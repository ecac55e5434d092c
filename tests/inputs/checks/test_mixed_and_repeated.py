import numpy as np
import pytest
import torch

from promptwire import InputError, from_json, to_json, validate_prompt
from promptwire.inputs._checks import checked_prompt

HELLO = {"role": "user", "content": "Hi"}
MIXED = {
    "prompt_embeds": torch.ones(3, 4),
    "prompt_token_ids": [5, 0, 7],
    "prompt_is_token_ids": [True, False, True],
}


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_a_mixed_prompt_has_the_embedding_id_where_its_mask_is_false(container):
    prompt = MIXED | {"prompt_is_token_ids": container([True, False, True])}
    checked = checked_prompt(checked_prompt(from_json(to_json(prompt))))
    assert checked["prompt_token_ids"] == [5, -1, 7]
    assert checked["prompt_is_token_ids"] == [True, False, True]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"prompt_is_token_ids": None}, "say which positions hold ids"),
        ({"prompt_token_ids": None}, "prompt_token_ids is missing"),
        ({"prompt_embeds": None}, "it goes with prompt_embeds"),
        ({"prompt_token_ids": [5, 6]}, "has 2 entries, but prompt_embeds has 3 rows"),
        ({"prompt_is_token_ids": [True]}, "has 1 entries, but prompt_embeds has 3 rows"),
        ({"prompt_is_token_ids": [1, 0, 1]}, r"prompt_is_token_ids\[0\] must be True or False"),
        ({"prompt_token_ids": [-1, 0, 7]}, r"prompt_token_ids\[0\] is -1"),
    ],
)
def test_a_mixed_prompt_whose_keys_disagree_is_refused(change, error):
    with pytest.raises(InputError, match=error):
        validate_prompt(MIXED | change)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"vidoe": {}}, "did you mean 'video'"), ({"video": 3}, "must be a dict")],
)
def test_media_io_kwargs_are_options_for_each_modality(options, error):
    with pytest.raises(InputError, match=error):
        validate_prompt({"prompt": "Hi", "media_io_kwargs": options})


@pytest.mark.parametrize(
    ("double", "depth"), [(lambda x: [x, x], 40), (lambda x: {"a": x, "b": (x,)}, 20)]
)
def test_a_value_that_doubles_at_each_level_is_refused_wherever_it_would_be_spelt_out(
    double, depth
):
    value = ["x"]
    for _ in range(depth):
        value = double(value)
    for extra in (
        {"chat_template_kwargs": {"documents": value}},
        {"mm_processor_kwargs": {"size": value}},
        {"tools": [{"parameters": value}]},
        {"messages": [HELLO | {"extra": value}]},
    ):
        with pytest.raises(InputError, match="refers to the same lists or dicts"):
            validate_prompt({"messages": [HELLO]} | extra)
    with pytest.raises(InputError, match="refers to the same lists or dicts|parts"):
        to_json({"data": value, "data_format": "any"})


def test_a_long_list_may_hold_one_dict_many_times():
    prompt = {"messages": [HELLO], "chat_template_kwargs": {"documents": [{"a": 1}] * 60_000}}
    assert len(checked_prompt(prompt)["chat_template_kwargs"]["documents"]) == 60_000
