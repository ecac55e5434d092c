"""vLLM's `media_io_kwargs`."""

import pytest
from PIL import Image

from promptwire import InputError
from support.media import noise_image, write_video
from support.media_families import fresh, image_prompt

CLEAR = Image.new("RGBA", (8, 8))
FRAMES = [noise_image((16, 16), seed) for seed in range(12)]


def test_the_background_is_applied_and_separates_the_keys_of_one_uuid():
    pre, hashes = fresh(), set()
    for colour in ([255, 0, 0], [0, 0, 255]):
        options = {"image": {"rgba_background_color": colour, "image_mode": "RGB"}}
        prompt = image_prompt(CLEAR, media_io_kwargs=options, multi_modal_uuids={"image": "a"})
        inputs = pre.preprocess(prompt)
        assert inputs["mm_data"]["image"][0].getpixel((0, 0)) == tuple(colour)
        assert pre.preprocess(inputs)["mm_hashes"] == inputs["mm_hashes"]
        hashes.add(inputs["mm_hashes"]["image"][0])
    assert len(hashes) == 2


def test_a_chat_applies_the_options_to_its_parts(llava):
    messages = [{"role": "user", "content": [{"type": "image", "image": CLEAR}]}]
    options = {"image": {"rgba_background_color": (1, 2, 3)}}
    inputs = llava.preprocess({"messages": messages, "media_io_kwargs": options})
    assert inputs["mm_data"]["image"][0].getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"num_frames": 3}, 4),
        ({"fps": 2}, 3),
        ({"fps": 2, "num_frames": 2}, 6),
        ({"fps": 1, "num_frames": 6}, 6),
        ({"fps": -1, "num_frames": -1}, 1),
    ],
)
def test_a_video_gets_the_fewer_frames_of_num_frames_and_fps(llava, tmp_path, options, step):
    data = {"video": write_video(tmp_path / "a.mkv", FRAMES, 6, "ffv1")}
    prompt = {"prompt": "<image>", "multi_modal_data": data, "media_io_kwargs": {"video": options}}
    assert llava.preprocess(prompt)["mm_data"]["image"] == FRAMES[::step]


def test_frames_cannot_be_chosen_in_two_places(llava):
    prompt = {
        "prompt": "<image>",
        "multi_modal_data": {"video": FRAMES},
        "mm_processor_kwargs": {"num_frames": 2},
    }
    inputs = llava.preprocess(prompt | {"media_io_kwargs": {"video": {"num_frames": -1}}})
    assert inputs["mm_data"]["image"] == FRAMES[::6]
    with pytest.raises(InputError, match="both choose a video's frames"):
        llava.preprocess(prompt | {"media_io_kwargs": {"video": {"num_frames": 3}}})


@pytest.mark.parametrize(
    ("modality", "key", "value"),
    [
        ("image", "image_mode", None),
        ("image", "image_backend", "torchcodec"),
        ("image", "rgba_background_color", [0, 0, 256]),
        ("audio", "audio_backend", "torchcodec"),
        ("video", "video_backend", "opencv_dynamic"),
        ("video", "max_duration", 10),
        ("video", "num_frames", "8"),
    ],
)
def test_an_option_that_is_not_applied_is_refused_by_name(llava, modality, key, value):
    for prompt in (image_prompt(CLEAR), {"prompt": "Hi"}):
        with pytest.raises(InputError, match=key):
            llava.preprocess(prompt | {"media_io_kwargs": {modality: {key: value}}})
