import base64
import io
import sys
import warnings

import numpy as np
import pytest
import soundfile
import torch

from promptwire import InputError, Limits, UnsupportedError
from support.media import SPOKEN_WAV, clip, tone
from support.media_families import (
    family,
    fresh,
    without_pixels,
)
from support.tiny_media import QWEN_AUDIO

ITEM = r"multi_modal_data\['audio'\]\[0\]"


def heard(item, pre=None):
    """The samples that the model is given."""
    inputs = without_pixels(pre or family("whisper"), clip(item))
    ((samples, rate),) = inputs["encoder"]["mm_data"]["audio"]
    assert (samples.dtype, samples.ndim, rate) == (np.float32, 1, 16_000)
    return samples


def encoded(samples, rate, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def assert_is_the_tone(samples, tolerance):
    assert len(samples) == 1600
    assert np.abs(samples - tone(16_000))[200:-200].max() < tolerance


@pytest.mark.parametrize(
    ("kind", "subtype", "tolerance"),
    [
        *(("WAV", subtype, 1e-3) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT")),
        ("WAV", "PCM_U8", 0.02),
        ("FLAC", None, 1e-3),
        ("OGG", "VORBIS", 0.05),
        ("MP3", None, 0.05),
    ],
)
def test_a_file_becomes_mono_float32_at_the_models_rate(tmp_path, kind, subtype, tolerance):
    file = encoded(np.stack([tone(48_000)] * 2, axis=1), 48_000, kind, subtype)
    path = tmp_path / "clip"
    path.write_bytes(file)
    for form in (file, path, str(path), "data:audio/x;base64," + base64.b64encode(file).decode()):
        assert_is_the_tone(heard(form), tolerance)


def test_samples_with_a_rate_may_be_an_array_a_tensor_or_a_list():
    samples = tone(16_000)
    for form in (samples, samples.astype("f8"), torch.tensor(samples), samples.tolist()):
        assert np.array_equal(heard((form, 16_000)), samples)
    assert np.array_equal(heard([samples, np.int64(16_000)]), samples)


@pytest.mark.parametrize(
    "samples",
    [
        np.array([16384], "i2"),
        np.array([16384], ">i2"),
        np.array([2**30], "i4"),
        np.array([192], "u1"),
        torch.tensor([16384], dtype=torch.int16),
    ],
)
def test_integer_samples_are_scaled(samples):
    assert heard((samples, 16_000)).tolist() == [0.5]


def test_stereo_on_either_axis_is_mixed_down_and_then_resampled():
    stereo = np.stack([1.5 * tone(48_000), 0.5 * tone(48_000)])
    assert stereo.shape == (2, 4800)
    for form in (stereo, stereo.T, (stereo.T * 32768).astype("i2")):
        assert_is_the_tone(heard((form, 48_000)), 1e-3)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100])
def test_stereo_is_mixed_down_at_any_other_rate(rate):
    stereo = np.stack([1.5 * tone(rate), 0.5 * tone(rate)])
    for form in (stereo, stereo.T):
        assert_is_the_tone(heard((form, rate)), 1e-3)


def test_bare_samples_are_taken_at_the_models_rate_with_one_warning():
    samples = tone(16_000)
    prompt = {"prompt": QWEN_AUDIO * 2, "multi_modal_data": {"audio": [samples, samples[:900]]}}
    with pytest.warns(UserWarning, match="16000 Hz") as caught:
        inputs = family("qwen2_audio").preprocess(prompt)
    assert len(caught) == 1
    assert np.array_equal(inputs["mm_data"]["audio"][0][0], samples)
    with warnings.catch_warnings(action="error"):
        family("qwen2_audio").preprocess(inputs)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((np.zeros(0), 16_000), "has no samples"),
        ((np.zeros((2, 0)), 16_000), "has no samples"),
        (encoded(np.zeros(0), 16_000), "has no samples"),
        ((np.zeros(1), 96_000), "too short"),
        ((np.array([0, np.nan]), 16_000), "NaN or infinite"),
        ((np.array([0, 1e300]), 48_000), "NaN or infinite"),
        (encoded(np.array([0, np.inf]), 16_000, subtype="FLOAT"), "NaN or infinite"),
        ((16_000, np.zeros(5)), r"is \(rate, samples\)"),
        ((np.zeros(480_001), 16_000), "hears 30 seconds at a time"),
        (encoded(np.zeros(31 * 8000), 8000, "FLAC"), "31 seconds long, but this model hears 30"),
        ((np.array([16384.0]), 16_000), r"must be in about -1\.\.1"),
        (([1, 2, 3], 16_000), "int64 samples, whose full scale is unknown"),
        ((np.zeros((20, 30)), 16_000), "at most one of up to 8 channels"),
        ((np.zeros((1, 2, 30)), 16_000), "has shape"),
        (([[0.0], [0.0, 0.0]], 16_000), "do not form an array"),
        ((np.zeros(5), 0), "must be at least 1000"),
        ((np.zeros(5), True), "must be a number"),
        (b"RIFF and junk", "cannot be decoded"),
        ({"array": [0.0]}, r"must be \(samples, rate\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_is_refused_with_the_cause(item, message):
    with pytest.raises(InputError, match=f"{ITEM}.*{message}"):
        heard(item)


def test_a_clip_of_exactly_the_models_window_is_taken():
    assert len(heard((np.zeros(30 * 44_100, "f4"), 44_100))) == 480_000


def test_a_long_file_is_refused_from_its_header(monkeypatch):
    file = encoded(np.zeros(16_000), 8000, "FLAC")
    monkeypatch.setattr(soundfile.SoundFile, "read", None)
    with pytest.raises(InputError, match="2 seconds long, but limits.max_audio_seconds is 1.5"):
        heard(file, fresh("whisper", limits=Limits(max_audio_seconds=1.5)))


def test_a_wav_that_was_piped_and_has_no_true_length_is_read():
    file = bytearray(encoded(tone(16_000), 16_000))
    file[4:8] = file[40:44] = b"\xff\xff\xff\x7f"
    assert_is_the_tone(heard(bytes(file)), 1e-3)


def test_only_files_and_other_rates_need_the_audio_extra(monkeypatch):
    family("whisper").preprocess(clip((tone(16_000), 16_000)))
    monkeypatch.setitem(sys.modules, "soundfile", None)
    monkeypatch.setitem(sys.modules, "soxr", None)
    assert len(heard((tone(16_000), 16_000))) == 1600
    for item in (SPOKEN_WAV, (tone(8000), 8000)):
        with pytest.raises(UnsupportedError, match=r'pip install "\.\[audio\]"'):
            heard(item)


def test_a_sampling_rate_option_must_be_the_models():
    prompt = clip((tone(16_000), 16_000))
    family("whisper").preprocess(prompt | {"mm_processor_kwargs": {"sampling_rate": 16_000}})
    with pytest.raises(InputError, match="sampling_rate is not the model's 16000"):
        family("whisper").preprocess(prompt | {"mm_processor_kwargs": {"sampling_rate": 8000}})
