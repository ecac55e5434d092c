import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument, NoSuchExample

import promptwire
from promptwire import InputError, SamplingParams, StreamingInput, validate_prompt
from promptwire.testing import strategies as pw

PROMPTS = [name for name in pw.__all__ if name.endswith("prompts") and name != "invalid_prompts"]
FEW = settings(max_examples=settings().max_examples // 3)
SEARCH = settings(max_examples=2000, database=None)


@pytest.mark.parametrize("name", PROMPTS)
@FEW
@given(data=st.data())
def test_with_no_argument_each_draws_valid_prompts(name, data):
    prompt = data.draw(getattr(pw, name)())
    assert validate_prompt(prompt) is prompt


@given(prompt=pw.invalid_prompts())
def test_invalid_prompts_are_refused_with_no_model(prompt):
    with pytest.raises(InputError):
        validate_prompt(prompt)


@given(data=st.data())
def test_invalid_prompts_are_refused_by_their_model(load, model_name, data):
    pre = load(model_name)
    with pytest.raises(InputError):
        pre.preprocess(data.draw(pw.invalid_prompts(preprocessor=pre)))


@given(data=st.data())
def test_prompts_leave_room_for_a_reply_in_a_small_context(load, data):
    pre = load("smollm", max_model_len=64)
    assert 0 < len(pre.token_ids(data.draw(pw.prompts(preprocessor=pre)))) < 64


@given(image=pw.images())
def test_every_drawn_image_reaches_the_model(load, image):
    inputs = load("llava").preprocess({"prompt": "<image>", "multi_modal_data": {"image": image}})
    assert inputs["mm_data"]["image"][0].mode == "RGB"
    assert inputs["mm_kwargs"]["pixel_values"].isfinite().all()


@FEW
@given(clip=pw.audio_clips())
def test_every_drawn_clip_reaches_the_model(load, clip):
    inputs = load("whisper").preprocess({"prompt": "", "multi_modal_data": {"audio": clip}})
    samples, rate = inputs["encoder"]["mm_data"]["audio"][0]
    assert (samples.ndim, rate) == (1, 16000)
    assert len(samples) <= 8000


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (promptwire.TextPrompt, "prompt"),
        (promptwire.TokensPrompt, "prompt_token_ids"),
        (promptwire.EmbedsPrompt, "prompt_embeds"),
        (promptwire.ExplicitEncoderDecoderPrompt, "encoder_prompt"),
        (promptwire.DataPrompt, "data"),
        (promptwire.ChatPrompt, "messages"),
    ],
)
@settings(max_examples=5)
@given(data=st.data())
def test_from_type_draws_valid_prompts(kind, key, data):
    assert key in validate_prompt(data.draw(st.from_type(kind)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "smallest"),
    [
        (pw.text_prompts(), {"prompt": "a"}),
        (pw.tokens_prompts(), {"prompt_token_ids": [0]}),
        (pw.chat_prompts(), {"messages": [{"role": "user", "content": "a"}]}),
        (pw.prompts(), "a"),
        (st.from_type(SamplingParams), SamplingParams(max_tokens=0)),
        (st.from_type(StreamingInput), StreamingInput("a")),
    ],
    ids=range(6),
)
def test_they_shrink_to_the_plainest_value(strategy, smallest):
    assert find(strategy, lambda _: True) == smallest


def test_a_failure_shrinks_to_its_cause():
    assert find(pw.text_prompts(), lambda p: "\r" in p["prompt"], settings=SEARCH) in (
        {"prompt": "\r"},
        {"prompt": "\r\n"},
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Generating overly large repr")
def test_they_reach_the_awkward_corners(pre):
    def reaches(strategy, condition):
        quick = settings(SEARCH, phases=["generate"])
        return condition(find(strategy, condition, settings=quick))

    assert reaches(pw.tokens_prompts(preprocessor=pre), lambda p: 49151 in p["prompt_token_ids"])
    assert reaches(pw.chat_prompts(preprocessor=pre), lambda p: "<|im_end|>" in str(p))
    assert reaches(pw.embeds_prompts(), lambda p: p["prompt_embeds"].dtype is torch.bfloat16)
    assert reaches(pw.images(), lambda image: getattr(image, "mode", None) == "I;16")
    assert reaches(pw.audio_clips(), lambda clip: isinstance(clip, bytes))


def test_allowed_token_ids_are_drawn_only_when_asked_for(pre):
    asked = pw.sampling_params(preprocessor=pre, allowed_token_ids=True)
    assert find(asked, lambda params: params.allowed_token_ids).allowed_token_ids == (0,)
    with pytest.raises(NoSuchExample):
        find(pw.sampling_params(), lambda params: params.allowed_token_ids, settings=FEW)


@FEW
@given(data=st.data())
def test_a_template_that_prints_no_calls_or_reasoning_gets_none(pre, data):
    chat = data.draw(pw.chat_prompts(preprocessor=pre))
    assert "tools" not in chat
    assert all(message.keys() == {"role", "content"} for message in chat["messages"])


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("embeds_prompts", "t5"),
        ("chat_prompts", "t5"),
        ("data_prompts", "t5"),
        ("streaming_inputs", "t5"),
        ("encoder_decoder_prompts", "smollm"),
        ("images", "smollm"),
        ("audio_clips", "llava"),
    ],
)
def test_a_kind_that_the_model_never_takes_is_an_invalid_argument(load, name, model):
    with pytest.raises(InvalidArgument):
        getattr(pw, name)(preprocessor=load(model))


@pytest.mark.parametrize("options", [{"max_size": 0}, {"preprocessor": "gpt2"}])
def test_a_bad_option_is_an_invalid_argument(options):
    with pytest.raises(InvalidArgument):
        pw.text_prompts(**options)
