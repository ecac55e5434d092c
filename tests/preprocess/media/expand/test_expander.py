import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from promptwire import InputError, UnsupportedError
from promptwire.preprocess import pipeline_of
from support.media import QUICK, noise_image
from support.media_families import (
    IMAGE_SPELLINGS,
    IMAGES,
    SMALL_TILES,
    TINY,
    assert_equals_processor,
    family,
    fresh,
    image_prompt,
    interleaved,
    processed_by_reference,
    reference,
    without_pixels,
)

sizes = st.tuples(st.integers(4, 400), st.integers(4, 400))
texts = st.lists(
    st.sampled_from(["\n", "\n\n", " ", "a", " the", "é", "😀", ".", "<|im_end|>"]), max_size=12
).map("".join)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("name", ["smolvlm", *TINY])
def test_ids_and_tensors_equal_the_processors(name, count):
    prompt = interleaved(name, IMAGES[:count], ["See\n", " and ", "", "\nWhat?"][: count + 1])
    assert_equals_processor(family(name).preprocess(prompt), processed_by_reference(name, prompt))


@pytest.mark.slow
def test_smolvlm_with_its_own_settings_equals_a_separately_loaded_autoprocessor():
    from transformers import AutoProcessor

    pre, photo = family("smolvlm"), noise_image((1280, 330))
    processor = AutoProcessor.from_pretrained(pre.model.name)
    for images, options in (([photo], {}), (IMAGES, QUICK)):
        prompt = image_prompt(*images, mm_processor_kwargs=options)
        expected = processor(text=prompt["prompt"], images=images, return_tensors="pt", **options)
        assert_equals_processor(pre.preprocess(prompt), expected)


@pytest.mark.parametrize("name", ["smolvlm", *TINY])
@settings(max_examples=settings().max_examples // 5)
@given(shapes=st.lists(sizes, min_size=1, max_size=3), pieces=st.lists(texts, min_size=4))
def test_every_path_gives_the_processors_result(name, shapes, pieces):
    pre, images = family(name), [noise_image(size) for size in shapes]
    prompt = interleaved(name, images, pieces[: len(images) + 1])
    expected = processed_by_reference(name, prompt)
    quick = without_pixels(pre, prompt)
    first, cached = pre.preprocess(prompt), pre.preprocess(prompt)
    for inputs in (first, cached, pre.preprocess(first), pre.preprocess(quick)):
        assert_equals_processor(inputs, expected)
    assert quick == {key: value for key, value in first.items() if key != "mm_kwargs"}


@given(pieces=st.lists(texts, min_size=4, max_size=4))
@example(pieces=["😀 a a a a a a\n", "", "\n", "\n\na\n\na😀"])
@example(pieces=["", "", "", "a\n\na\n\n😀"])
def test_text_at_the_edge_of_an_expansion_merges_as_in_the_processor(pieces):
    prompt = interleaved("gemma3", IMAGES, pieces)
    inputs = family("gemma3").preprocess(prompt)
    assert_equals_processor(inputs, processed_by_reference("gemma3", prompt))


def test_an_expansion_that_starts_with_words_equals_the_processors():
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
    prompt = interleaved("gemma3", IMAGES[:2], ["Look at ", " ", "\n"])
    prompt["mm_processor_kwargs"] = options
    inputs = family("gemma3").preprocess(prompt)
    assert "Here is the original image" in family("gemma3").decode(inputs["prompt_token_ids"])
    assert_equals_processor(inputs, processed_by_reference("gemma3", prompt))


@pytest.mark.parametrize("name", ["smolvlm", "llava", "llava_next", "qwen2_vl"])
def test_each_range_is_exactly_its_items_expansion(name):
    pre, (text, token) = family(name), pipeline_of(family(name)).media.placeholders["image"]
    prompt = interleaved(name, IMAGES, ["a", "b", "", "c"])
    inputs = pre.preprocess(prompt)
    ids = inputs["prompt_token_ids"]
    for image, span in reversed(list(zip(IMAGES, inputs["mm_placeholders"]["image"], strict=True))):
        alone = processed_by_reference(name, prompt | image_prompt(image, text="", spelling=text))
        assert ids[span.offset : span.offset + span.length] == alone["input_ids"][0].tolist()
        ids[span.offset : span.offset + span.length] = [token]
    assert ids == inputs["unexpanded_token_ids"] == pre.tokenizer.encode(prompt["prompt"])


def test_ids_take_media_as_text_does(llava):
    prompt = image_prompt(IMAGES[0])
    ids = llava.tokenizer.encode(prompt["prompt"])
    inputs = llava.preprocess({"prompt_token_ids": ids, "multi_modal_data": {"image": IMAGES[0]}})
    assert_equals_processor(inputs, processed_by_reference("llava", prompt))


def test_text_that_spells_the_placeholder_in_ordinary_ids_stays_text():
    pre = family("gemma3")
    spelt = [*pre.tokenizer.encode("<start_of"), *pre.tokenizer.encode("_image>\n")]
    ids = [*spelt, pre.tokenizer.boi_token_id, *spelt]
    inputs = pre.preprocess({"prompt_token_ids": ids, "multi_modal_data": {"image": IMAGES[0]}})
    assert inputs["prompt_token_ids"].count(pre.tokenizer.boi_token_id) == 1


@pytest.mark.parametrize(("placeholders", "items"), [(2, 1), (1, 2), (0, 1), (1, 0)])
def test_a_wrong_count_is_refused_with_both_counts_and_the_spelling(llava, placeholders, items):
    prompt = {
        "prompt": "<image>" * placeholders + "?",
        "multi_modal_data": {"image": IMAGES[:items]},
    }
    with pytest.raises(InputError, match=f"has {placeholders} '<image>' .* but {items} image item"):
        llava.preprocess(prompt)


def test_ids_that_are_already_expanded_are_refused():
    for name, message in (("llava", "16 '<image>'"), ("gemma3", "'<image_soft_token>' 4 times")):
        prompt = image_prompt(IMAGES[0], spelling=IMAGE_SPELLINGS[name])
        ids = family(name).token_ids(prompt)
        with pytest.raises(InputError, match=message):
            family(name).preprocess(prompt | {"prompt_token_ids": ids})


def test_a_text_prompt_for_a_vision_model_is_plain_tokens(llava):
    expected = {"type": "token", "prompt_token_ids": llava.tokenizer.encode("Hi")}
    assert llava.preprocess({"prompt": "Hi", "multi_modal_data": {"image": []}}) == expected


def test_media_that_the_model_does_not_take_is_refused(pre, llava):
    with pytest.raises(InputError, match="has media, but this model takes only text"):
        pre.preprocess(image_prompt(IMAGES[0]))
    with pytest.raises(InputError, match="has audio items, but this model takes image items"):
        llava.preprocess({"prompt": "Hi", "multi_modal_data": {"audio": ([0.0], 16000)}})


def test_text_works_when_the_processor_does_not_load_and_media_says_why(tmp_path):
    pre = fresh(processor=tmp_path)
    assert pre.token_ids("Hi") == pre.tokenizer.encode("Hi")
    with pytest.raises(InputError, match="1 '<image>' placeholder, but 0"):
        pre.preprocess("<image>")
    with pytest.raises(InputError, match="the processor of .* cannot be loaded"):
        pre.preprocess(image_prompt(IMAGES[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do_image_spliting": False}, "did you mean 'do_image_splitting'"),
        ({"images_kwargs": {"sise": 3}}, "'sise' in mm_processor_kwargs.images_kwargs"),
        ({"images_kwargs": 3}, "images_kwargs must be a dict"),
        ({"truncation": True}, "truncation cannot be set"),
        ({"return_tensors": "np"}, "return_tensors cannot be set"),
        ({"size": "large"}, r"cannot process .*\[0\] with these mm_processor_kwargs"),
        ({"size": object()}, "must hold only numbers"),
    ],
)
def test_a_bad_processor_option_is_refused(options, message):
    for prepare in (family("smolvlm").preprocess, family("smolvlm").token_ids):
        with pytest.raises(InputError, match=message):
            prepare(image_prompt(IMAGES[0], mm_processor_kwargs=options))


def test_options_may_be_grouped_as_in_transformers():
    prompt = image_prompt(IMAGES[0], mm_processor_kwargs={"images_kwargs": SMALL_TILES})
    inputs = family("smolvlm").preprocess(prompt)
    assert_equals_processor(inputs, processed_by_reference("smolvlm", prompt))


def test_an_image_that_the_processor_refuses_is_named():
    prompt = image_prompt(noise_image((2000, 1)), spelling=IMAGE_SPELLINGS["qwen2_vl"])
    for prepare in (family("qwen2_vl").preprocess, family("qwen2_vl").token_ids):
        with pytest.raises(InputError, match=r"\['image'\]\[0\].*aspect ratio"):
            prepare(prompt)


def altered_llava(change):
    """LLaVA's processor, with a change to each output."""
    plain = reference("llava")

    class Altered(type(plain)):
        def __call__(self, *args, **options):
            return change(super().__call__(*args, **options))

    altered = object.__new__(Altered)
    vars(altered).update(vars(plain))
    return altered


def test_a_processor_that_batches_in_an_unknown_way_is_run_on_all_the_items():
    processor = altered_llava(lambda out: {**out, "pixel_values": out["pixel_values"].flip(0)})
    prompt = image_prompt(*IMAGES)
    expected = processor(text=[prompt["prompt"]], images=IMAGES, return_tensors="pt")
    assert_equals_processor(fresh(processor=processor).preprocess(prompt), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda out: {
            **out,
            "input_ids": torch.nn.functional.pad(out["input_ids"], (0, 1), value=9),
        },
        lambda out: {**out, "cross_attention_mask": out["attention_mask"][..., None]},
    ],
)
def test_a_processor_that_works_on_the_whole_text_is_refused(change):
    with pytest.raises(UnsupportedError, match="expands each item alone"):
        fresh(processor=altered_llava(change)).preprocess(image_prompt(IMAGES[0]))


@pytest.mark.parametrize(
    ("name", "modalities"),
    [("llava", {"image", "video"}), ("qwen2_audio", {"audio"}), ("whisper", {"audio"})],
)
def test_a_model_has_only_the_modalities_that_it_takes(name, modalities, llama):
    assert pipeline_of(family(name)).modalities == modalities
    assert not pipeline_of(llama).modalities
