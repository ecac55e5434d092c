"""Models with a video processor of their own. transformers' video processors need torchvision."""

import copy
import importlib.util

import numpy as np
import pytest
import torch
import transformers
from transformers.video_processing_utils import VideoProcessorMixin
from transformers.video_utils import VideoMetadata

from promptwire import Bridge, InputError, SamplingParams, UnsupportedError
from support.media import noise_image, write_video
from support.media_families import assert_equals_processor, family, fresh, reference
from support.tiny_media import QWEN_IMAGE, QWEN_VIDEO

HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
needs_torchvision = pytest.mark.skipif(not HAS_TORCHVISION, reason="needs torchvision")

LONG = np.stack([noise_image((84, 56), seed) for seed in range(12)])
SHORT = np.stack([noise_image((56, 112), seed) for seed in range(4)])


class PillowVideoProcessor(VideoProcessorMixin):
    """Stands in for Qwen2-VL's video processor, with the first frame of each pair."""

    merge_size = temporal_patch_size = 2

    def __call__(self, videos, **options):
        images = [
            reference("qwen2_vl").image_processor(list(video[::2]), return_tensors="pt")
            for video in videos
        ]
        grids = [[len(out["image_grid_thw"]), *out["image_grid_thw"][0, 1:]] for out in images]
        pixels = torch.cat([out["pixel_values"] for out in images])
        output = {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor(grids)}
        if options.get("return_metadata") and options.get("video_metadata"):
            output["video_metadata"] = [VideoMetadata(**each) for each in options["video_metadata"]]
        return output


@pytest.fixture
def qwen():
    """Qwen2-VL's processor: whole where torchvision is installed, and else with the stand-in."""
    processor = copy.copy(reference("qwen2_vl"))
    if not HAS_TORCHVISION:
        processor.video_processor = PillowVideoProcessor()
    return processor


def qwen3(**settings):
    plain = reference("qwen2_vl")
    videos = transformers.Qwen3VLVideoProcessor(patch_size=14, **settings)
    return transformers.Qwen3VLProcessor(plain.image_processor, plain.tokenizer, videos)


@pytest.mark.skipif(HAS_TORCHVISION, reason="torchvision is installed")
def test_without_torchvision_a_video_is_refused_with_what_to_install():
    with pytest.raises(UnsupportedError, match="needs torchvision"):
        family("qwen2_vl").preprocess({"prompt": QWEN_VIDEO, "multi_modal_data": {"video": SHORT}})


def test_videos_beside_an_image_equal_the_processors_and_are_cached_one_by_one(qwen):
    pre, image = fresh("qwen2_vl", processor=qwen), noise_image()
    text = f"{QWEN_VIDEO} then {QWEN_IMAGE} then {QWEN_VIDEO}?"
    expected = qwen(text=[text], images=[image], videos=[LONG, SHORT], return_tensors="pt")
    pre.preprocess({"prompt": QWEN_VIDEO, "multi_modal_data": {"video": SHORT}})
    data = {"image": image, "video": [LONG, SHORT]}
    inputs = pre.preprocess({"prompt": text, "multi_modal_data": data})
    assert (pre.media_cache_stats().hits, pre.media_cache_stats().misses) == (1, 3)
    assert_equals_processor(inputs, expected)
    assert_equals_processor(pre.preprocess(inputs), expected)
    with pytest.raises(InputError, match=r"2 '<\|video_pad\|>' placeholders, but 1 video item"):
        pre.preprocess({"prompt": text, "multi_modal_data": data | {"video": LONG}})


def test_a_video_keeps_its_frame_indices_and_is_sampled_only_once(qwen, tmp_path):
    pre = fresh("qwen2_vl", processor=qwen)
    path = write_video(tmp_path / "a.mkv", [noise_image((84, 56), i) for i in range(12)], 6, "ffv1")
    prompt = {"prompt": QWEN_VIDEO, "mm_processor_kwargs": {"fps": 2}}
    inputs = pre.preprocess(prompt | {"multi_modal_data": {"video": path}})
    ((frames, metadata),) = pre.preprocess(inputs)["mm_data"]["video"]
    assert np.array_equal(frames, LONG[::3])
    assert metadata == {
        "fps": 6,
        "duration": 2,
        "total_num_frames": 12,
        "frames_indices": [0, 3, 6, 9],
    }
    hashes = [
        pre.preprocess(prompt | {"multi_modal_data": {"video": item}})["mm_hashes"]
        for item in ((LONG, 6), (LONG[::3], 2))
    ]
    assert hashes[0] == inputs["mm_hashes"] != hashes[1]


def test_a_video_prompt_replies_as_generate_does(qwen):
    pre, text = fresh("qwen2_vl", processor=qwen), f"{QWEN_VIDEO} What happens?"
    model = transformers.Qwen2VLForConditionalGeneration.from_pretrained(pre.model.name)
    inputs = qwen(text=[text], videos=[LONG], return_tensors="pt")
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=6)
    with Bridge(pre, engine="transformers", dtype="float32", device="cpu") as bridge:
        prompt = {"prompt": text, "multi_modal_data": {"video": LONG}}
        result = bridge.complete(prompt, SamplingParams(temperature=0, max_tokens=6))
    assert result.prompt_token_ids + result.token_ids == expected[0].tolist()


@needs_torchvision
@pytest.mark.parametrize(
    "options", [{}, {"fps": 3}, {"num_frames": 6}, {"do_sample_frames": False}]
)
def test_a_processor_that_samples_and_writes_timestamps_is_matched(options):
    processor, text = qwen3(), f"Watch {QWEN_VIDEO} now"
    metadata = {"fps": 4.0, "total_num_frames": 12, "frames_indices": list(range(12))}
    given = {"fps": None} | options if "num_frames" in options else options
    expected = processor(
        text=[text], videos=[LONG], video_metadata=[metadata], return_tensors="pt", **given
    )
    pre = fresh("qwen2_vl", processor=processor)
    data = {"video": (LONG, 4.0)}
    inputs = pre.preprocess(
        {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": options}
    )
    assert " seconds>" in pre.decode(inputs["prompt_token_ids"])
    assert_equals_processor(inputs, expected)
    assert_equals_processor(pre.preprocess(inputs), expected)
    cut = pre.preprocess(inputs, max_length=expected["input_ids"].shape[1] - 1, truncate="right")
    assert cut["unexpanded_token_ids"] == inputs["unexpanded_token_ids"][:-1]


def test_a_video_with_no_rate_gets_the_rate_behind_the_processors_timestamps(qwen):
    processor, text = copy.copy(qwen), f"Watch {QWEN_VIDEO} now"
    processor.__class__ = transformers.Qwen3VLProcessor
    processor.vision_start_token, processor.vision_end_token = "<|vision_start|>", "<|vision_end|>"
    metadata = {"total_num_frames": 12, "frames_indices": list(range(12))}
    expected = processor(text=[text], videos=[LONG], video_metadata=[metadata], return_tensors="pt")
    prompt = {"prompt": text, "multi_modal_data": {"video": LONG}}
    with pytest.warns(UserWarning, match="no rate is taken to have 24 frames a second"):
        inputs = fresh("qwen2_vl", processor=processor).preprocess(prompt)
    assert inputs["prompt_token_ids"] == expected["input_ids"][0].tolist()
    assert inputs["mm_data"]["video"][0][1]["fps"] == 24
