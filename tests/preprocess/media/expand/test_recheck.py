import pickle

import pytest
import torch

from promptwire import InputError
from support.media_families import (
    IMAGES,
    assert_same_tensors,
    image_prompt,
    without_pixels,
)


def test_processed_inputs_pickle_and_are_never_expanded_twice(llava):
    prompt = image_prompt(*IMAGES, cache_salt="s", multi_modal_uuids={"image": ["a", None, "b"]})
    inputs = llava.preprocess(prompt)
    again = llava.preprocess(pickle.loads(pickle.dumps(inputs)))
    assert_same_tensors(again.pop("mm_kwargs"), inputs.pop("mm_kwargs"))
    assert again == inputs


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda i: i["prompt_token_ids"].pop(0), "prompt_token_ids does not match"),
        (lambda i: i["prompt_token_ids"].append(5), "prompt_token_ids does not match"),
        (lambda i: i["unexpanded_token_ids"].pop(0), "unexpanded_token_ids has 1 '<image>'"),
        (lambda i: i["mm_placeholders"]["image"].reverse(), "mm_placeholders does not match"),
        (lambda i: i["mm_hashes"]["image"].pop(), "mm_hashes counts"),
        (lambda i: i["mm_data"].clear(), "mm_data has 0 items"),
        (lambda i: i["mm_data"]["image"].reverse(), r"mm_kwargs\['pixel_values'\] is not"),
        (lambda i: i["mm_kwargs"]["pixel_values"].add_(1), r"mm_kwargs\['pixel_values'\] is not"),
        (lambda i: i["mm_kwargs"].update(labels=torch.ones(1)), r"mm_kwargs\['labels'\] is not"),
        (lambda i: i["mm_kwargs"].clear(), r"mm_kwargs\['pixel_values'\] is not"),
    ],
)
def test_edited_inputs_that_no_longer_agree_are_refused(llava, edit, message):
    inputs = llava.preprocess(image_prompt(*IMAGES[:2]))
    edit(inputs)
    with pytest.raises(InputError, match=message):
        llava.preprocess(inputs)


@pytest.mark.parametrize("uuids", [None, {"image": "photo"}])
def test_an_edited_image_or_salt_never_keeps_its_old_hash(llava, uuids):
    inputs = without_pixels(llava, image_prompt(IMAGES[0], multi_modal_uuids=uuids))
    swapped = llava.preprocess(inputs | {"mm_data": {"image": [IMAGES[1]]}})
    assert swapped["mm_hashes"] == llava.preprocess(image_prompt(IMAGES[1]))["mm_hashes"]
    salted = llava.preprocess(inputs | {"cache_salt": "s"})
    expected = llava.preprocess(image_prompt(IMAGES[0], cache_salt="s"))
    assert salted["mm_hashes"] == expected["mm_hashes"]


def test_pickled_inputs_name_no_class_of_the_media_code(llava, whisper):
    clip = {"prompt": "", "multi_modal_data": {"audio": ([0.0] * 160, 16_000)}}
    video = {"prompt": "<image>", "multi_modal_data": {"video": ([IMAGES[0]] * 2, 1.0)}}
    inputs = [*map(llava.preprocess, (image_prompt(*IMAGES), video)), whisper.preprocess(clip)]
    assert b"promptwire.preprocess" not in pickle.dumps(inputs)
