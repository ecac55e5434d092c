import copy

import pytest

from support.media import QUICK, noise_image
from support.media_families import (
    IMAGES,
    fresh,
    image_prompt,
    interleaved,
    reference,
)


@pytest.mark.parametrize("name", ["llava", "llava_next", "qwen2_vl"])
def test_a_counter_that_proves_right_spares_the_processor(name, processor_calls):
    pre = fresh(name)
    pre.token_ids(interleaved(name, IMAGES[:1], ["", ""]))
    processor_calls.clear()
    pre.token_ids(interleaved(name, IMAGES[1:], ["", "", ""]))
    assert processor_calls == []


def test_without_tensors_each_size_gets_one_run_with_the_costly_steps_off(processor_calls):
    pre = fresh("smolvlm")
    for seed in range(3):
        pre.token_ids(interleaved("smolvlm", [noise_image((90, 70), seed)], ["", ""]))
    assert [sizes for sizes, _ in processor_calls].count([(90, 70)]) == 1
    assert not any(options["do_normalize"] for _, options in processor_calls)


def test_a_counter_that_is_wrong_for_the_processors_settings_is_not_believed():
    processor = copy.copy(reference("llava"))
    processor.image_processor = copy.copy(processor.image_processor)
    processor.image_processor.do_center_crop = False
    image = noise_image((96, 32))
    expected = processor(text="<image>Look.", images=[image])["input_ids"][0]
    assert len(expected) > 48
    assert fresh(processor=processor).token_ids(image_prompt(image)) == expected


def test_the_options_of_one_prompt_never_reach_the_next():
    pre = fresh("smolvlm")
    assert len(pre.token_ids(image_prompt(IMAGES[0], text="", mm_processor_kwargs=QUICK))) == 67
    assert pre.token_ids(image_prompt(IMAGES[0])).count(pre.model.config.image_token_id) == 13 * 64
