"""Strategies for images and audio, in every form that users pass them."""

import base64
import importlib.util
import io
import wave
from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs._system import Image
from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._target import Target, target_of

_MODES = ("RGB", "L", "RGBA", "LA", "P", "1", "CMYK", "I;16")
_IMAGE_FORMS = ("image", "png", "jpeg", "url", "array", "float array", "tensor")
_EXIF_ORIENTATION = 0x0112
_RATES = (16000, 8000, 22050, 44100, 48000)


def images(
    *, preprocessor: InputPreprocessor | None = None, max_side: int = 64
) -> st.SearchStrategy[Any]:
    """Draw images as PIL objects, PNG or JPEG bytes, `data:` URLs, arrays and tensors.

    They cover eight pillow modes, transparency, EXIF orientations and sides of one pixel.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.
        max_side: The largest width and height, in pixels.

    Returns:
        A strategy for images.

    Raises:
        InvalidArgument: An argument is invalid, or the model accepts no images.
    """
    return _accepted(target_of(preprocessor, max_side=max_side), "image", _images(max_side))


def audio_clips(
    *, preprocessor: InputPreprocessor | None = None, max_milliseconds: int = 500
) -> st.SearchStrategy[Any]:
    """Draw audio as `(samples, rate)` or WAV bytes.

    The clips are mono or stereo, have float or integer samples, and come at five sample rates.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.
        max_milliseconds: The longest duration.

    Returns:
        A strategy for audio clips.

    Raises:
        InvalidArgument: An argument is invalid, or the model accepts no audio.
    """
    target = target_of(preprocessor, max_milliseconds=max_milliseconds)
    return _accepted(target, "audio", _clips(max_milliseconds))


def items(modality: str) -> st.SearchStrategy[Any]:
    """Draw items of a modality, without checking that any model accepts them."""
    if modality == "video":
        frame = st.integers(0, 9).map(lambda seed: _picture("RGB", 32, 32, seed))
        return st.lists(frame, min_size=2, max_size=4)
    return _images(64) if modality == "image" else _clips(500)


def _accepted(
    target: Target, modality: str, drawn: st.SearchStrategy[object]
) -> st.SearchStrategy[object]:
    if target.preprocessor is None:
        return drawn
    placeholder = dict(target.placeholders).get(modality)
    if placeholder is None:
        raise InvalidArgument(f"{target.preprocessor!r} takes no {modality}")
    return drawn.filter(
        lambda item: target.accepts({"prompt": placeholder, "multi_modal_data": {modality: [item]}})
    )


def _picture(mode: str, width: int, height: int, seed: int) -> Image:
    import numpy
    import PIL.Image

    noise = numpy.random.default_rng(seed).integers(0, 256, (height, width, 4), dtype=numpy.uint8)
    if mode == "I;16":
        return PIL.Image.fromarray(noise[..., 0].astype(numpy.uint16) * 257)
    picture = PIL.Image.fromarray(noise if seed else noise * 0)
    return picture.convert(mode) if "A" in mode else picture.convert("RGB").convert(mode)


@st.composite
def _images(draw: st.DrawFn, max_side: int) -> object:
    import numpy
    import PIL.Image

    form = draw(st.sampled_from(_IMAGE_FORMS))
    is_file = form in ("png", "url")
    modes = [mode for mode in _MODES if form == "image" or (is_file and mode != "CMYK")]
    mode = draw(st.sampled_from(modes or ["RGB"]))
    width, height = draw(st.integers(1, max_side)), draw(st.integers(1, max_side))
    picture = _picture(mode, width, height, draw(st.integers(0, 2**16)))
    if form == "image":
        return picture
    if form in ("array", "float array"):
        return numpy.array(picture) if form == "array" else numpy.array(picture, "f4") / 255
    if form == "tensor":
        import torch

        return torch.from_numpy(numpy.array(picture))
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[_EXIF_ORIENTATION] = draw(st.integers(1, 8))
    picture.save(file, "PNG" if is_file else "JPEG", exif=exif)
    if form == "url":
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return file.getvalue()


@st.composite
def _clips(draw: st.DrawFn, max_milliseconds: int) -> object:
    import numpy

    rate = draw(st.sampled_from(_RATES))
    frames = rate * draw(st.integers(1, max_milliseconds)) // 1000
    loudness = draw(st.sampled_from([0.0, 0.5, 1.0]))
    tone = loudness * numpy.sin(numpy.arange(frames) * (draw(st.integers(50, 4000)) / rate * 6.28))
    layout = draw(st.sampled_from(["mono", "channels last", "channels first"]))
    if layout != "mono":
        tone = numpy.stack([tone, tone / 2], axis=1)
    kinds = ["float32", "float64", "int16", "int32"]
    kind = draw(
        st.sampled_from([*kinds, "wav"] if importlib.util.find_spec("soundfile") else kinds)
    )
    if kind == "wav":
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((tone.ndim, 2, rate, frames, "NONE", ""))
            writer.writeframes((tone * 32767).astype("<i2").tobytes())
        return file.getvalue()
    samples = (tone * numpy.iinfo(kind).max if "int" in kind else tone).astype(kind)
    return (samples.T if layout == "channels first" else samples), rate
