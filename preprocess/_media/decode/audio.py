"""Decodes audio to mono float32 samples at the model's sampling rate."""

import numbers
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np

from promptwire.inputs import InputError
from promptwire.inputs._system import Array, is_array, is_tensor, needs_extra
from promptwire.inputs._values import check_float, check_keys, describe
from promptwire.preprocess._media.decode.arrays import as_array
from promptwire.preprocess._media.decode.audio_files import open_audio
from promptwire.preprocess._media.files import FileReader, is_file

Clip: TypeAlias = tuple[Array, int]

_MAX_CHANNELS = 8
_RATES = (1_000, 768_000)
# Floats may overshoot 1, but values this large are integer samples that were never scaled.
_MAX_PEAK = 100.0


class _TorchcodecSamples(Protocol):
    data: object
    sample_rate: int


@runtime_checkable
class _TorchcodecDecoder(Protocol):
    """What `datasets` gives for an audio column that it decodes."""

    def get_samples_played_in_range(self, *, stop_seconds: float) -> _TorchcodecSamples: ...


def lacks_rate(item: object) -> bool:
    """Whether the item is only samples, given without a sampling rate."""
    if isinstance(item, list | tuple):
        return len(item) != 2 or isinstance(item[0], Sized) == isinstance(item[1], Sized)
    return is_array(item) or is_tensor(item)


@dataclass(frozen=True)
class AudioDecoder:
    """A decoder of audio for a model that takes `rate` samples a second."""

    files: FileReader
    rate: int
    window_seconds: float | None
    """The longest clip that the model takes. Its processor would silently cut a longer one."""

    def decode(self, item: object, path: str, backend: str) -> Clip:
        if is_file(item):
            samples, rate = self._from_file(self.files.read(item, path), path, backend)
        else:
            given, rate = self._samples_and_rate(item, path)
            samples = self._from_samples(given, rate, path)
        if not len(samples):
            raise InputError(f"{path} has no samples")
        peak = float(np.abs(samples).max())
        if not np.isfinite(peak):
            raise InputError(f"{path} has samples that are NaN or infinite")
        if peak > _MAX_PEAK:
            raise InputError(
                f"{path} has float samples as large as {peak:g}, but they must be in about "
                "-1..1; scale them, or pass them as int16 or int32"
            )
        if rate != self.rate:
            with needs_extra("audio", "Resampling audio"):
                import soxr
            samples = soxr.resample(samples, rate, self.rate)
            if not len(samples):
                raise InputError(f"{path} is too short to have a sample at {self.rate} Hz")
        return np.ascontiguousarray(samples), self.rate

    def _samples_and_rate(self, item: object, path: str) -> tuple[object, float]:
        if lacks_rate(item):
            return item, self.rate
        if isinstance(item, _TorchcodecDecoder):
            item = self._from_torchcodec(item, path)
        elif isinstance(item, Mapping) and "sampling_rate" in item:
            check_keys(item, ("array", "sampling_rate", "path"), path)
            item = item.get("array"), item.get("sampling_rate")
        if not isinstance(item, list | tuple):
            raise InputError(
                f"{path} must be (samples, rate), a dict of array and sampling_rate, a path, "
                f"bytes or a data: URL, not {describe(item)}"
            )
        if isinstance(item[0], numbers.Number):
            raise InputError(f"{path} is (rate, samples), but must be (samples, rate)")
        return item[0], check_float(item[1], f"the rate of {path}", *_RATES)

    def _from_samples(self, given: object, rate: float, path: str) -> Array:
        samples = _to_array(given, path)
        if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
            samples = samples.T
        if samples.ndim not in (1, 2) or samples.shape[1:] > (_MAX_CHANNELS,):
            raise InputError(
                f"{path} has shape {samples.shape}, but must have one axis of samples "
                f"and at most one of up to {_MAX_CHANNELS} channels"
            )
        if not samples.size:
            raise InputError(f"{path} has no samples")
        self._check_length(len(samples), rate, path)
        return _mono(_to_float32(samples, path))

    def _from_file(self, content: bytes, path: str, backend: str) -> tuple[Array, float]:
        blocks, count = [np.zeros(0, np.float32)], 0
        with open_audio(content, path, backend) as file:
            rate = check_float(file.rate, f"the rate of {path}", *_RATES)
            self._check_length(file.stated_length, rate, path)
            for block in file.blocks:
                count += len(block)
                self._check_length(count, rate, path)
                blocks.append(_mono(block))
        return np.concatenate(blocks), rate

    def _from_torchcodec(self, decoder: _TorchcodecDecoder, path: str) -> tuple[object, float]:
        # One second more than the limit is enough to refuse a longer clip.
        stop = self.files.limits.max_audio_seconds + 1
        try:
            clip = decoder.get_samples_played_in_range(stop_seconds=stop)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{path} cannot be decoded as audio: {error}") from error
        return clip.data, clip.sample_rate

    def _check_length(self, count: int, rate: float, path: str) -> None:
        seconds, limit = count / rate, self.files.limits.max_audio_seconds
        if self.window_seconds is not None and seconds > self.window_seconds:
            raise InputError(
                f"{path} is {seconds:g} seconds long, but this model hears "
                f"{self.window_seconds:g} seconds at a time; split it"
            )
        if seconds > limit:
            raise InputError(
                f"{path} is {seconds:g} seconds long, but limits.max_audio_seconds is {limit:g}"
            )


def _to_array(given: object, path: str) -> Array:
    if is_array(given) or is_tensor(given):
        return as_array(given, path)
    if not isinstance(given, list | tuple):
        raise InputError(f"the samples of {path} must be an array, not {describe(given)}")
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the samples of {path} do not form an array: {error}") from error


def _to_float32(samples: Array, path: str) -> Array:
    kind, bits = samples.dtype.kind, 8 * samples.dtype.itemsize
    if kind == "f":
        with np.errstate(over="ignore"):
            return samples.astype(np.float32, copy=False)
    if kind not in "iu" or bits > 32:
        raise InputError(
            f"{path} has {samples.dtype} samples, whose full scale is unknown; "
            "pass floats in -1..1, int16 or int32"
        )
    scaled: Array = samples.astype(np.float32) / 2.0 ** (bits - 1)
    return scaled - 1 if kind == "u" else scaled


def _mono(samples: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return samples if samples.ndim == 1 else samples.mean(axis=1)
