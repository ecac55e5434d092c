"""Reads an audio file in blocks: with soundfile, or with PyAV for the formats that it lacks."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import chain, count, takewhile
from typing import TYPE_CHECKING, NamedTuple

from promptwire.inputs import InputError
from promptwire.inputs._system import Array, needs_extra

if TYPE_CHECKING:
    from av.container import InputContainer

# FFmpeg also reads playlists, which would have it open the files and URLs that they name.
_PYAV_FORMATS = "mov,matroska,aac,asf,amr,caf,ogg,wav,flac,mp3"
_BLOCK_SAMPLES = 2**20


class AudioFile(NamedTuple):
    """An open audio file. Each block is float32, with a row for each sample."""

    rate: int
    stated_length: int
    """The number of samples in the header, or 0 if it has none."""
    blocks: Iterator[Array]


@contextmanager
def open_audio(content: bytes, path: str, backend: str) -> Iterator[AudioFile]:
    """Open a file with `backend`. "auto" is soundfile, and then PyAV if it is installed."""
    may_use_pyav = backend == "pyav" or (backend == "auto" and find_spec("av") is not None)
    with ExitStack() as stack:
        file = None
        if backend != "pyav":
            try:
                file = stack.enter_context(_with_soundfile(content, path))
            except InputError:
                if not may_use_pyav:
                    raise
        yield file or stack.enter_context(_with_pyav(content, path))


@contextmanager
def _with_soundfile(content: bytes, path: str) -> Iterator[AudioFile]:
    with needs_extra("audio", "Reading an audio file"):
        import soundfile
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            step = max(_BLOCK_SAMPLES // file.channels, 1)
            blocks = takewhile(len, (file.read(step, dtype="float32") for _ in count()))
            # A stream that was written without seeking has no length in its header.
            yield AudioFile(file.samplerate, file.frames if file.frames < 2**62 else 0, blocks)
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path} cannot be decoded as WAV, FLAC, OGG or MP3 audio: {error.error_string} "
            'M4A, AAC and WebM need PyAV: pip install ".[video]"'
        ) from error


@contextmanager
def _with_pyav(content: bytes, path: str) -> Iterator[AudioFile]:
    with needs_extra("video", "Reading audio with PyAV"):
        import av
    options = {"format_whitelist": _PYAV_FORMATS, "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore") as file:
            if not file.streams.audio or not file.streams.audio[0].codec_context:
                raise InputError(f"{path} has no audio stream that can be decoded")
            rate = file.streams.audio[0].rate
            yield AudioFile(rate, 0, _pyav_blocks(file, rate, path))
    except av.FFmpegError as error:
        raise InputError(
            f"{path} cannot be decoded as WAV, FLAC, OGG, MP3, M4A, AAC or WebM audio: "
            f"{error.strerror}"
        ) from error


def _pyav_blocks(file: "InputContainer", rate: int, path: str) -> Iterator[Array]:
    import av

    stream = file.streams.audio[0]
    # An encoder pads its last block, and an MP4 file's header has the length without that.
    is_exact = "mp4" in file.format.name and stream.duration and stream.time_base
    left = round((stream.duration or 0) * (stream.time_base or 0) * rate) if is_exact else 2**62
    as_floats = av.AudioResampler(format="fltp", rate=rate)
    for decoded in chain(file.decode(stream), [None]):
        try:
            frames = as_floats.resample(decoded)
        except ValueError as error:
            raise InputError(f"{path} changes its rate or its channels part of the way") from error
        for frame in frames:
            block = frame.to_ndarray().T[:left]
            left -= len(block)
            yield block
