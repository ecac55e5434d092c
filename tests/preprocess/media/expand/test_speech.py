import copy
import dataclasses

import pytest

from promptwire import InputError
from promptwire.preprocess import pipeline_of
from support.media import SPOKEN_WAV, clip, spoken_samples, tone
from support.media_families import (
    assert_equals_processor,
    assert_same_tensors,
    fresh,
    reference,
    without_pixels,
)
from support.tiny_media import QWEN_AUDIO

START, PREVIOUS = "<|startoftranscript|>", "<|startofprev|>"
TAGS = "<|en|><|transcribe|><|notimestamps|>"


def test_whispers_encoder_side_has_the_processors_features(whisper):
    inputs = whisper.preprocess({"encoder_prompt": clip(SPOKEN_WAV) | {"cache_salt": "s"}})
    expected = reference("whisper")(spoken_samples(), sampling_rate=16_000, return_tensors="pt")
    encoder = inputs["encoder"]
    assert_same_tensors(encoder["mm_kwargs"], dict(expected))
    assert encoder["mm_placeholders"] == {"audio": [(0, 1500)]}
    assert len(encoder["encoder_prompt_token_ids"]) == 1500
    assert encoder["cache_salt"] == inputs["decoder"]["cache_salt"] == "s"


def test_whispers_inputs_come_back_unchanged_or_are_refused(whisper):
    inputs = whisper.preprocess(clip(SPOKEN_WAV))
    again = whisper.preprocess(inputs)
    assert again["decoder"] == inputs["decoder"]
    assert again["encoder"]["mm_hashes"] == inputs["encoder"]["mm_hashes"]
    assert_same_tensors(again["encoder"]["mm_kwargs"], inputs["encoder"]["mm_kwargs"])
    again["encoder"]["encoder_prompt_token_ids"].pop()
    with pytest.raises(InputError, match="encoder.encoder_prompt_token_ids was changed"):
        whisper.preprocess(again)
    inputs["encoder"]["mm_data"]["audio"][0][0][:] = 0
    with pytest.raises(InputError, match="input_features"):
        whisper.preprocess(inputs)


def test_without_tensors_no_features_are_made(monkeypatch):
    pre = fresh("whisper")
    monkeypatch.setattr(
        type(reference("whisper").feature_extractor), "_torch_extract_fbank_features", None
    )
    assert "mm_kwargs" not in without_pixels(pre, clip(SPOKEN_WAV))["encoder"]


def decoder_text(pre, prompt):
    ids = without_pixels(pre, prompt)["decoder"]["prompt_token_ids"]
    return pre.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", START),
        (START + TAGS, START + TAGS),
        (TAGS, START + TAGS),
        (f"{PREVIOUS} Earlier.{START}{TAGS}", f"{PREVIOUS} Earlier.{START}{TAGS}"),
        (f"{PREVIOUS} Earlier.{TAGS}", f"{PREVIOUS} Earlier.{START}{TAGS}"),
        (f"{PREVIOUS} Earlier.", f"{PREVIOUS} Earlier.{START}"),
    ],
)
def test_the_decoder_prompt_has_one_start_token_after_any_context(whisper, given, expected):
    item = (tone(16_000), 16_000)
    ids = whisper.tokenizer.encode(given, add_special_tokens=False)
    assert decoder_text(whisper, clip(item, given)) == expected
    for decoder in (given, ids or None):
        pair = {"encoder_prompt": clip(item), "decoder_prompt": decoder}
        assert decoder_text(whisper, pair) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"language": "german"}, "<|de|><|transcribe|><|notimestamps|>"),
        ({"language": "<|de|>", "task": "translate"}, "<|de|><|translate|><|notimestamps|>"),
        ({"language": "de", "return_timestamps": True}, "<|de|><|transcribe|>"),
        ({"forced_decoder_ids": [[1, 50259], [2, 50359]]}, TAGS),
        ({"is_multilingual": False}, "<|notimestamps|>"),
    ],
)
def test_the_inferred_prompt_has_the_tags_that_the_generation_config_settles(settings, expected):
    pre = fresh("whisper")
    config = copy.deepcopy(pre.model.generation_config)
    vars(config).update(settings)
    pipeline_of(pre).model = dataclasses.replace(pre.model, generation_config=config)
    assert decoder_text(pre, clip((tone(16_000), 16_000))) == START + expected


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Hello", "has no items, but this model takes exactly one audio item"),
        (clip([SPOKEN_WAV] * 2), "has 2 audio items"),
        ({"prompt": "", "multi_modal_data": {"image": b"x"}}, "has 1 image items"),
        ({"encoder_prompt": clip(SPOKEN_WAV, "Hello")}, "put them in decoder_prompt"),
        (clip(SPOKEN_WAV, START * 2), r"has 2 '<\|startoftranscript\|>'"),
        (clip(SPOKEN_WAV, " a" * 500), "448"),
    ],
)
def test_a_prompt_that_whisper_cannot_take_is_refused(whisper, prompt, message):
    with pytest.raises(InputError, match=message):
        whisper.preprocess(prompt)


def test_audio_in_a_decoder_only_model_equals_the_processors():
    pre, clips = fresh("qwen2_audio"), [tone(16_000, 0.5), tone(16_000, 1.3)]
    for count in (1, 2):
        text = f"Hear {QWEN_AUDIO} and" * count
        expected = reference("qwen2_audio")(
            text=text, audio=clips[:count], sampling_rate=16_000, return_tensors="pt"
        )
        inputs = pre.preprocess(clip([(samples, 16_000) for samples in clips[:count]], text))
        assert_equals_processor(inputs, expected)
    assert (pre.media_cache_stats().hits, pre.media_cache_stats().misses) == (1, 2)


@pytest.mark.parametrize(
    ("tag", "near"),
    [("prev", "startofprev"), ("german", "de"), ("EN", "en"), ("transcibe", "transcribe")],
)
def test_a_tag_that_is_no_token_is_refused_with_the_near_one(whisper, tag, near):
    audio = (tone(16_000), 16_000)
    whisper.preprocess(clip(audio, f"<|{near}|><|0.00|> a <| b"))
    with pytest.raises(InputError, match=rf"no token of this model; did you mean '<\|{near}\|>'"):
        whisper.preprocess(clip(audio, f"<|{tag}|> Hello"))
