import pytest

from promptwire import ContextLengthError, InputError, Limits
from promptwire.inputs._checks.prompts import checked_prompt
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._prepare.context import Context, append_reply, extend
from support.media_families import (
    IMAGES,
    TINY,
    assert_equals_processor,
    family,
    fresh,
    image_prompt,
    interleaved,
    processed_by_reference,
)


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


@pytest.mark.parametrize("name", TINY)
def test_a_slice_holds_what_the_processor_makes_of_that_part_alone(name):
    pre = family(name)
    parts = [interleaved(name, [image], ["See\n", "\nWell."]) for image in IMAGES]
    whole = pre.preprocess(
        interleaved(name, IMAGES, ["See\n", "\nWell.See\n", "\nWell.See\n", "\nWell."])
    )
    start, length = (len(pre.token_ids(part)) for part in parts[:2])
    middle = pipeline_of(pre).media.slice(whole, start, start + length, True)
    assert_equals_processor(middle, processed_by_reference(name, parts[1]))
    alone = pre.preprocess(parts[1])
    for key in ("unexpanded_token_ids", "mm_placeholders", "mm_hashes", "mm_data"):
        assert middle[key] == alone[key]


def test_a_slice_cuts_no_item_and_is_token_inputs_if_it_has_none(llava):
    inputs = llava.preprocess(image_prompt(IMAGES[0], text=" a", cache_salt="s"))
    media = pipeline_of(llava).media
    assert media.slice(inputs, 16, 17, True) == llava.preprocess(
        {"prompt": " a", "cache_salt": "s"}
    )
    with pytest.raises(InputError, match="position 3 is inside a media item"):
        media.slice(inputs, 3, 17, True)
