"""A prompt's media is counted, in ids and in bytes, before its tensors are made."""

import pytest

from promptwire import ContextLengthError, InputError, Limits
from promptwire.inputs._checks import checked_prompt
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._prepare import Context, extend
from support.media import noise_image, tone
from support.media_families import (
    IMAGES,
    SMALL_TILES,
    fresh,
    image_prompt,
    reference,
    without_pixels,
)

MANY = [noise_image((32, 32), seed) for seed in range(24)]
PARTS = [{"type": "image", "image": image} for image in MANY]


def full_runs(calls):
    return [sizes for sizes, options in calls if options.get("do_normalize", True)]


@pytest.mark.parametrize("truncate", [None, "left"])
@pytest.mark.parametrize(
    "prompt",
    [
        image_prompt(*MANY),
        {"prompt": "<image>", "multi_modal_data": {"video": MANY}},
        {"messages": [{"role": "user", "content": PARTS}]},
    ],
    ids=["images", "video", "chat"],
)
def test_media_that_is_too_long_is_refused_before_its_tensors(prompt, truncate, processor_calls):
    pre = fresh("smolvlm")
    with pytest.raises(ContextLengthError) as caught:
        pre.preprocess(prompt, truncate=truncate)
    assert caught.value.length > 24 * 17 * 64
    assert full_runs(processor_calls) == []
    assert pre.media_cache_stats().bytes == 0


def test_a_sessions_chunk_is_counted_against_the_room_that_is_left(processor_calls):
    pipeline = pipeline_of(fresh())
    context, _ = extend(pipeline, Context(), checked_prompt([5] * 30), limit=40)
    with pytest.raises(ContextLengthError):
        extend(pipeline, context, checked_prompt(image_prompt(IMAGES[0])), limit=40)
    assert full_runs(processor_calls) == []


def test_processed_inputs_that_are_too_long_get_no_tensors(processor_calls):
    inputs = without_pixels(fresh(), image_prompt(*MANY[:3]))
    with pytest.raises(ContextLengthError):
        fresh().preprocess(inputs, max_length=40)
    assert full_runs(processor_calls) == []


def test_audio_that_is_too_long_has_its_exact_length_and_leaves_the_cache_as_it_was():
    pre, processor = fresh("qwen2_audio"), reference("qwen2_audio")
    clips = [tone(16_000, seconds) for seconds in (0.5, 1, 1.5)]
    text = f"{processor.audio_bos_token}{processor.audio_token}{processor.audio_eos_token}"
    pre.preprocess({"prompt": text, "multi_modal_data": {"audio": (clips[0], 16_000)}})
    before = pre.media_cache_stats().bytes
    prompt = {"prompt": text * 3, "multi_modal_data": {"audio": [(c, 16_000) for c in clips]}}
    with pytest.raises(ContextLengthError) as caught:
        pre.preprocess(prompt, max_length=30)
    expected = processor(text=text * 3, audio=clips, sampling_rate=16_000)["input_ids"][0]
    assert caught.value.length == len(expected)
    assert pre.media_cache_stats().bytes == before


def test_tensors_past_the_limit_on_bytes_are_refused_before_they_are_made(processor_calls):
    prompt = image_prompt(*MANY[:2], mm_processor_kwargs=SMALL_TILES)
    size = sum(t.nbytes for t in fresh("smolvlm").preprocess(prompt)["mm_kwargs"].values())
    fresh("smolvlm", limits=Limits(max_tensor_bytes=size)).preprocess(prompt)
    processor_calls.clear()
    with pytest.raises(InputError, match=f"takes {size:,} bytes, but limits.max_tensor_bytes"):
        fresh("smolvlm", limits=Limits(max_tensor_bytes=size - 1)).preprocess(prompt)
    assert full_runs(processor_calls) == []


def test_the_limit_on_bytes_holds_for_a_whole_session():
    chunk = checked_prompt(image_prompt(MANY[0]))
    size = fresh().preprocess(chunk)["mm_kwargs"]["pixel_values"].nbytes
    pipeline = pipeline_of(fresh(limits=Limits(max_tensor_bytes=size)))
    context, _ = extend(pipeline, Context(), chunk)
    with pytest.raises(InputError, match="limits.max_tensor_bytes"):
        extend(pipeline, context, chunk)


def test_decoding_stops_at_the_item_that_passes_the_limit_on_bytes():
    with pytest.raises(InputError, match=r"\['image'\]\[2\].*limits.max_tensor_bytes"):
        fresh(limits=Limits(max_tensor_bytes=10_000)).token_ids(image_prompt(*MANY))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolvlm", {"size": {"longest_edge": 7100}}),
        ("llava", {"images_kwargs": {"crop_size": {"height": 10**4, "width": 5001}}}),
        ("qwen2_vl", {"min_pixels": 51 * 10**6}),
    ],
)
def test_options_cannot_enlarge_an_image_past_the_limit_on_pixels(name, options):
    spelling = pipeline_of(fresh(name)).placeholder("image")
    with pytest.raises(InputError, match="would enlarge an image past limits.max_image_pixels"):
        fresh(name).preprocess(
            image_prompt(MANY[0], spelling=spelling, mm_processor_kwargs=options)
        )
