import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from promptwire import ContextLengthError, InputError
from promptwire.inputs._checks.prompts import checked_prompt
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._media.expand import batching, items
from promptwire.preprocess._media.processor import ItemProcessor
from promptwire.preprocess._prepare.context import Context, extend
from support.media import noise_image
from support.media_families import (
    IMAGE_SPELLINGS,
    assert_same_tensors,
    family,
    fresh,
    image_prompt,
    without_pixels,
)

A, B, C = (noise_image((40 + seed, 30), seed) for seed in range(3))


def key(item, pre=None, **keys):
    return (pre or family("llava")).preprocess(image_prompt(item, **keys))["mm_hashes"]["image"][0]


def counts(pre):
    stats = pre.media_cache_stats()
    return stats.hits, stats.misses


def test_the_hash_is_blake3_of_the_scope_and_the_pixels_alone():
    scope = blake3(b'["salt", "{}"]').hexdigest()
    expected = blake3(f'["{scope}", "image"]P6\n2 1\n255\n'.encode() + b"abcdef").hexdigest()
    assert key(Image.frombytes("RGB", (2, 1), b"abcdef"), cache_salt="salt") == expected


def test_the_same_bytes_in_another_shape_or_palette_have_another_hash():
    content = bytes(range(24))
    shapes = [Image.frombytes("RGB", size, content) for size in ((4, 2), (2, 4))]
    palettes = [Image.frombytes("P", (6, 4), content) for _ in range(2)]
    palettes[0].putpalette(bytes(range(72)))
    palettes[1].putpalette(bytes(range(1, 73)))
    assert len({key(image) for image in shapes + palettes}) == 4


def test_one_changed_value_anywhere_gives_another_hash():
    pre, pixels = fresh(), np.array(noise_image((300, 200)))
    first = key(pixels, pre)
    for index in ((0, 0, 0), (101, 1, 1), (199, 299, 2)):
        changed = pixels.copy()
        changed[index] ^= 1
        assert key(changed, pre) == key(changed, fresh()) != first
        assert key(pixels, pre) == first


def test_options_and_salts_separate_items_and_the_order_of_options_does_not():
    one, other = {"do_normalize": False}, {"do_rescale": False}
    keys = {
        key(A),
        key(A, cache_salt="a"),
        key(A, cache_salt="b"),
        key(A, mm_processor_kwargs=one),
        key(A, mm_processor_kwargs=one | other),
        key(A, mm_processor_kwargs=other | one),
    }
    assert len(keys) == 5


def test_metadata_never_gives_identity():
    def tagged(image, name):
        exif, text, file = Image.Exif(), PngImagePlugin.PngInfo(), io.BytesIO()
        exif[0x800D] = name
        text.add_text("Title", name)
        image.save(file, "PNG", exif=exif, pnginfo=text)
        return file.getvalue()

    assert key(tagged(A, "one")) == key(tagged(A, "two")) == key(A) != key(tagged(B, "one"))


@pytest.mark.parametrize("name", ["llava", "llava_next", "qwen2_vl", "gemma3"])
def test_a_known_image_is_not_processed_again(name, processor_calls):
    pre, spelling = fresh(name), IMAGE_SPELLINGS[name]
    pre.preprocess(image_prompt(A, spelling=spelling))
    pre.preprocess(image_prompt(A.copy(), spelling=spelling, text="Other words."))
    pre.preprocess(image_prompt(B, A, spelling=spelling))
    sizes = [size for call, _ in processor_calls for size in call]
    assert (sizes.count(A.size), sizes.count(B.size)) == (1, 1)
    assert counts(pre) == (2, 2)


def test_another_salt_is_a_miss():
    pre = fresh()
    for salt in (None, "a", "b", "a"):
        key(A, pre, cache_salt=salt)
    assert counts(pre) == (1, 3)


def test_the_least_recently_used_item_goes_when_the_bytes_run_out():
    images = [noise_image((40, 30), seed) for seed in range(3)]
    probe = fresh()
    tensor = probe.preprocess(image_prompt(images[0]))["mm_kwargs"]["pixel_values"]
    size = probe.media_cache_stats().bytes
    assert tensor.nbytes + 40 * 30 * 3 < size < 2 * tensor.nbytes

    pre = fresh(cache_bytes=2 * size)
    for index in (0, 1, 0, 2, 0):
        key(images[index], pre)
    assert counts(pre) == (2, 3)
    key(images[1], pre)
    stats = pre.media_cache_stats()
    assert (stats.misses, stats.items, stats.bytes, stats.max_bytes) == (4, 2, 2 * size, 2 * size)


def test_an_item_larger_than_the_cache_is_served_and_not_kept():
    pre = fresh(cache_bytes=100)
    assert key(A, pre) == key(A, pre) == key(A)
    assert (counts(pre), pre.media_cache_stats().bytes) == ((0, 2), 0)


@pytest.mark.parametrize(
    "poison",
    [
        lambda tensor: tensor.zero_(),
        lambda tensor: tensor[0, 0].add_(1),
        lambda tensor: tensor.data.fill_(7),
        lambda tensor: tensor.numpy().fill(7),
        lambda tensor: np.asarray(tensor).fill(7),
        lambda tensor: np.from_dlpack(tensor).fill(7),
        lambda tensor: torch.from_dlpack(tensor).fill_(7),
        lambda tensor: tensor.untyped_storage().fill_(1),
        lambda tensor: tensor.share_memory_().fill_(7),
        lambda tensor: tensor.resize_(10**5).fill_(7),
        lambda tensor: torch.neg(tensor, out=tensor),
    ],
)
def test_changing_a_returned_tensor_reaches_neither_the_cache_nor_another_result(poison):
    pre = fresh()
    first, second, third = (pre.preprocess(image_prompt(A))["mm_kwargs"] for _ in range(3))
    expected = fresh().preprocess(image_prompt(A))["mm_kwargs"]
    for tensors in (first, second):
        poison(tensors["pixel_values"])
    assert_same_tensors(third, expected)
    assert_same_tensors(pre.preprocess(image_prompt(A))["mm_kwargs"], expected)


def test_a_large_returned_tensor_is_a_copy_too(monkeypatch):
    expected = fresh().preprocess(image_prompt(A))["mm_kwargs"]
    monkeypatch.setattr(batching, "_HUGE_PAGES_FROM", expected["pixel_values"].nbytes)
    pre = fresh()
    first, second = (pre.preprocess(image_prompt(A))["mm_kwargs"] for _ in range(2))
    first["pixel_values"].zero_().share_memory_()
    assert_same_tensors(second, expected)
    assert_same_tensors(pre.preprocess(image_prompt(A))["mm_kwargs"], expected)


def test_a_tensor_that_numpy_can_write_to_is_really_copied():
    tensor = torch.zeros(3, 4, 4)
    view = tensor.numpy()
    (copy,) = checked_prompt(image_prompt(tensor))["multi_modal_data"]["image"]
    view.fill(1)
    assert not copy.any()


@settings(max_examples=settings().max_examples // 3)
@given(
    prompts=st.lists(st.lists(st.sampled_from([A, B, C]), min_size=1, max_size=2), max_size=5),
    cache_bytes=st.integers(0, 60_000),
)
def test_cached_equals_uncached_and_the_bound_holds(prompts, cache_bytes):
    cached, uncached = fresh(cache_bytes=cache_bytes), fresh(cache_bytes=0)
    for images in prompts:
        ours, plain = (pre.preprocess(image_prompt(*images)) for pre in (cached, uncached))
        assert_same_tensors(ours.pop("mm_kwargs"), plain.pop("mm_kwargs"))
        assert ours == plain
        assert cached.media_cache_stats().bytes <= cache_bytes


def test_threads_share_one_cache():
    pre, images = fresh(cache_bytes=40_000), [A, B, C] * 20
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: pre.preprocess(image_prompt(image)), images))
    for image, result in zip(images, results, strict=True):
        expected = family("llava").preprocess(image_prompt(image))
        assert_same_tensors(result["mm_kwargs"], expected["mm_kwargs"])
    assert sum(counts(pre)) == len(images)


def test_no_more_items_are_processed_at_once_than_there_are_cores(monkeypatch):
    pre, two, running, counted = fresh(), threading.Semaphore(2), set(), []
    pre.preprocess(image_prompt(A))
    process = ItemProcessor.process

    def counting(*arguments):
        running.add(threading.get_ident())
        time.sleep(0.05)
        counted.append(len(running))
        running.remove(threading.get_ident())
        return process(*arguments)

    monkeypatch.setattr(items, "_cpu_slots", lambda process: two)
    monkeypatch.setattr(ItemProcessor, "process", counting)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: key(noise_image((20, 20), seed), pre), range(6)))
    assert len(counted) == 6
    assert max(counted) <= 2


def test_a_uuid_stands_in_for_the_content_under_one_salt_and_one_set_of_options():
    named = {"multi_modal_uuids": {"image": "photo"}}
    assert key(A, fresh(), **named) == key(B, fresh(), **named) != key(A)
    others = [{}, {"cache_salt": "s"}, {"mm_processor_kwargs": {"do_normalize": False}}]
    assert len({key(A, fresh(), **named, **other) for other in others}) == 3


def test_a_uuid_cannot_pose_as_the_hash_of_another_image():
    pre = fresh()
    inputs = pre.preprocess(image_prompt(B, multi_modal_uuids={"image": key(A, pre)}))
    assert inputs["mm_data"]["image"] == [B]


def test_between_prompts_a_uuid_is_trusted():
    pre, named = fresh(), {"multi_modal_uuids": {"image": "photo"}}
    first = pre.preprocess(image_prompt(A, **named))
    second = pre.preprocess(image_prompt(b"not even opened", **named))
    assert second["mm_data"]["image"] == [A]
    assert_same_tensors(second["mm_kwargs"], first["mm_kwargs"])


@pytest.mark.parametrize("uuids", [["a"], ["a", "b", "c"], "a"])
def test_a_uuid_list_of_another_length_is_refused(llava, uuids):
    with pytest.raises(InputError, match="multi_modal_uuids.*entries, but .* 2 image items"):
        llava.preprocess(image_prompt(A, B, multi_modal_uuids={"image": uuids}))


def test_one_uuid_in_one_prompt_must_name_one_item():
    pre, named = fresh(), {"multi_modal_uuids": {"image": ["a", "a"]}}
    for _ in ("new", "cached"):
        with pytest.raises(InputError, match=r"\[0\] and .*\[1\] have one uuid, but they differ"):
            pre.preprocess(image_prompt(A, B, **named))
        for pair in ((None, A), (A, np.array(A))):
            assert pre.preprocess(image_prompt(*pair, **named))["mm_data"]["image"] == [A, A]


@pytest.mark.parametrize("first_call", [without_pixels, lambda pre, prompt: pre.preprocess(prompt)])
def test_a_uuid_without_data_is_served_from_the_cache_or_asks_for_the_data(first_call):
    pre, named = fresh(), {"multi_modal_uuids": {"image": "photo"}}
    with pytest.raises(InputError, match=r"\['image'\]\[0\] is None.*send the data"):
        pre.preprocess(image_prompt(None, **named))
    first_call(pre, image_prompt(A, **named))["mm_data"]["image"][0].paste("red", (0, 0, 9, 9))
    for data in ([None], None):
        served = pre.preprocess(image_prompt(A, **named) | {"multi_modal_data": {"image": data}})
        assert served["mm_data"]["image"] == [A]
        assert_same_tensors(served["mm_kwargs"], fresh().preprocess(image_prompt(A))["mm_kwargs"])
        served["mm_data"]["image"][0].paste("red", (0, 0, 9, 9))
    with pytest.raises(InputError, match="send the data"):
        pre.preprocess(image_prompt(None, **named, cache_salt="another"))


def test_a_refused_prompt_does_not_bind_its_uuid():
    pre, named = fresh(), {"multi_modal_uuids": {"image": ["a", "b"]}}
    with pytest.raises(InputError, match="not an image"):
        pre.preprocess(image_prompt(A, b"junk", **named))
    with pytest.raises(ContextLengthError):
        pre.preprocess(image_prompt(A, A, **named), max_length=20)
    with pytest.raises(ContextLengthError):
        extend(pipeline_of(pre), Context(), checked_prompt(image_prompt(A, A, **named)), limit=20)
    assert pre.media_cache_stats().bytes == 0
    assert pre.preprocess(image_prompt(B, C, **named))["mm_data"]["image"] == [B, C]
