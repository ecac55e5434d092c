import copy
import pickle

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from promptwire import ContextLengthError, InputError, Limits, UnsupportedError
from promptwire.inputs._checks.prompts import checked_prompt
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._prepare.context import Context, append_reply, extend
from support.media import QUICK, noise_image
from support.media_families import (
    IMAGE_SPELLINGS,
    assert_equals_processor,
    assert_same_tensors,
    family,
    fresh,
    image_prompt,
    reference,
    without_pixels,
)

IMAGES = [noise_image((64, 48), 1), noise_image((30, 200), 2), noise_image((300, 280), 3)]
TINY = ["llava", "llava_next", "qwen2_vl", "gemma3"]
# Still split into tiles, but into few and small ones.
SMALL_TILES = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}

sizes = st.tuples(st.integers(4, 400), st.integers(4, 400))
texts = st.lists(
    st.sampled_from(["\n", "\n\n", " ", "a", " the", "é", "😀", ".", "<|im_end|>"]), max_size=12
).map("".join)


def processed_by_reference(name, prompt):
    return reference(name)(
        text=[prompt["prompt"]],
        images=prompt["multi_modal_data"]["image"],
        return_tensors="pt",
        **prompt.get("mm_processor_kwargs", {}),
    )


def interleaved(name, images, pieces):
    text = pieces[0] + "".join(IMAGE_SPELLINGS[name] + piece for piece in pieces[1:])
    options = SMALL_TILES if name == "smolvlm" else {}
    return {"prompt": text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": options}


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("name", ["smolvlm", *TINY])
def test_ids_and_tensors_equal_the_processors(name, count):
    prompt = interleaved(name, IMAGES[:count], ["See\n", " and ", "", "\nWhat?"][: count + 1])
    assert_equals_processor(family(name).preprocess(prompt), processed_by_reference(name, prompt))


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


def test_the_length_is_measured_after_expansion(llava):
    with pytest.raises(ContextLengthError) as caught:
        llava.preprocess(image_prompt(IMAGES[0], text=" a"), max_length=10)
    assert (caught.value.length, caught.value.limit) == (17, 10)


@pytest.mark.parametrize(("side", "length"), [("left", 10), ("right", 10), ("left", 1)])
def test_truncation_never_cuts_or_drops_an_item(llava, side, length):
    with pytest.raises(InputError, match="would cut into image 0"):
        llava.preprocess(image_prompt(IMAGES[0], text=" a"), max_length=length, truncate=side)


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncating_text_gives_the_inputs_of_the_shorter_prompt(name, side):
    pre = family(name)
    pieces = [" three four\n", "\n", "\n five six"]
    shorter = interleaved(name, IMAGES[:2], pieces)
    extra = " one two" + shorter["prompt"] if side == "left" else shorter["prompt"] + " one two"
    expected = processed_by_reference(name, shorter)
    length = expected["input_ids"].shape[1]
    cut = pre.preprocess(shorter | {"prompt": extra}, max_length=length, truncate=side)
    assert_equals_processor(cut, expected)
    assert cut["truncated_tokens"] == 2
    assert cut["unexpanded_token_ids"] == pre.tokenizer.encode(shorter["prompt"])
    assert cut["mm_placeholders"] == pre.preprocess(shorter)["mm_placeholders"]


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


def session_inputs(pre, *chunks):
    """The context after these chunks, with a reply of two ids after each."""
    context = Context()
    for chunk in chunks:
        context, _ = extend(pipeline_of(pre), context, checked_prompt(chunk))
        context = append_reply(pipeline_of(pre), context, pre.tokenizer.encode(" yes."))
    return context.inputs


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
@pytest.mark.parametrize("name", TINY)
def test_a_session_holds_what_the_processor_makes_of_all_its_turns(name, cache_bytes):
    turns = [interleaved(name, [image], ["See", "Well"]) for image in IMAGES[:2]]
    inputs = session_inputs(fresh(name, cache_bytes=cache_bytes), "Hi", turns[0], "So", turns[1])
    whole = interleaved(name, IMAGES[:2], ["Hi yes.See", "Well yes.So yes.See", "Well yes."])
    assert_equals_processor(inputs, processed_by_reference(name, whole))
    assert inputs["mm_placeholders"] == family(name).preprocess(whole)["mm_placeholders"]


def test_a_session_only_appends_where_one_text_would_merge():
    pre = family("gemma3")
    context, _ = extend(pipeline_of(pre), Context(), checked_prompt("Hi\n"))
    chunk = checked_prompt(interleaved("gemma3", IMAGES[:1], ["", "?"]))
    inputs = extend(pipeline_of(pre), context, chunk)[0].inputs
    assert inputs["prompt_token_ids"] == pre.token_ids("Hi\n") + pre.token_ids(chunk)
    assert inputs["prompt_token_ids"] != pre.token_ids(chunk | {"prompt": "Hi\n<start_of_image>?"})
    again = pre.preprocess(inputs)
    assert again["prompt_token_ids"] == inputs["prompt_token_ids"]
    inputs["prompt_token_ids"][0] += 1
    with pytest.raises(InputError, match="does not match"):
        pre.preprocess(inputs)


def test_a_session_has_one_set_of_options_and_a_limit_on_items():
    first = image_prompt(IMAGES[0], mm_processor_kwargs={"do_normalize": False})
    second = image_prompt(IMAGES[1], mm_processor_kwargs={"do_normalize": True})
    with pytest.raises(InputError, match="fixed by its first turn with media"):
        session_inputs(family("llava"), first, second)
    with pytest.raises(InputError, match="session would have 3 media items"):
        session_inputs(fresh(limits=Limits(max_media_items=2)), first, first, first)


@pytest.mark.parametrize("name", ["llava", "llava_next", "qwen2_vl"])
def test_a_counter_that_proves_right_spares_the_processor(name, processor_calls):
    pre = fresh(name)
    pre.token_ids(interleaved(name, IMAGES[:1], ["", ""]))
    processor_calls.clear()
    pre.token_ids(interleaved(name, IMAGES[1:], ["", "", ""]))
    assert processor_calls == []


def test_without_pixels_each_size_gets_one_run_with_the_costly_steps_off(processor_calls):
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
