"""Media as the `datasets` library holds it, and the audio formats that datasets often have."""

from types import SimpleNamespace

import av
import datasets
import numpy as np
import pytest
import torch

from promptwire import InputError, Limits
from support.media import SPOKEN_WAV, clip, noise_image, tone
from support.media_families import fresh, image_prompt


def samples_of(whisper, item):
    return whisper.preprocess(clip(item))["encoder"]["mm_data"]["audio"][0][0]


def write_audio(path, codec, rate):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(rate, 1)[None], format="fltp", layout="mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def test_a_stored_image_is_read_from_its_bytes_or_else_its_path(llava, tmp_path):
    image, path = noise_image(), tmp_path / "a.png"
    image.save(path)
    records = [datasets.Image().encode_example(value) for value in (image, str(path))]
    records.append({"bytes": path.read_bytes(), "path": "only-a-name.png"})
    assert llava.preprocess(image_prompt(*records))["mm_data"]["image"] == [image] * 3


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"bytes": None, "path": None}, "has no bytes, and its path is None"),
        ({"bytes": "a.png"}, "must be bytes"),
        ({"bytes": b"a", "mode": "L"}, "unknown key 'mode'"),
    ],
)
def test_a_broken_record_is_refused(llava, record, message):
    with pytest.raises(InputError, match=message):
        llava.preprocess(image_prompt(record))


def test_stored_and_decoded_audio_equals_the_plain_forms(whisper):
    stored = {"bytes": SPOKEN_WAV.read_bytes(), "path": None}
    assert np.array_equal(samples_of(whisper, stored), samples_of(whisper, SPOKEN_WAV))
    samples = tone(8000)

    class TorchcodecDecoder:
        def get_samples_played_in_range(self, start_seconds=0.0, stop_seconds=None):
            return SimpleNamespace(data=torch.from_numpy(samples)[None], sample_rate=8000)

    for item in ({"array": samples, "sampling_rate": 8000, "path": "a.wav"}, TorchcodecDecoder()):
        assert np.array_equal(samples_of(whisper, item), samples_of(whisper, (samples, 8000)))


@pytest.mark.parametrize(
    ("name", "codec", "rate"), [("a.m4a", "aac", 16_000), ("a.webm", "libopus", 48_000)]
)
def test_a_format_that_soundfile_lacks_is_read_with_pyav(whisper, tmp_path, name, codec, rate):
    path = write_audio(tmp_path / name, codec, rate)
    samples = samples_of(whisper, path)
    assert len(samples) == 16_000
    assert np.abs(samples - tone(16_000, 1)).mean() < 0.02
    with pytest.raises(InputError, match="limits.max_audio_seconds"):
        samples_of(fresh("whisper", limits=Limits(max_audio_seconds=0.5)), path)
    options = {"media_io_kwargs": {"audio": {"audio_backend": "soundfile"}}}
    with pytest.raises(InputError, match="need PyAV"):
        whisper.preprocess(clip(path) | options)
