"""Any video to the RGB frames that the model will see, with their places in time."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

import numpy as np

from promptwire.inputs import InputError
from promptwire.inputs._system import Array, is_array, is_tensor
from promptwire.inputs._values import (
    check_float,
    check_ids,
    check_image_size,
    check_int,
    check_keys,
    describe,
)
from promptwire.preprocess._media.files import is_file
from promptwire.preprocess._media.images import ImageDecoder
from promptwire.preprocess._media.video_files import open_video


class VideoMetadata(TypedDict):
    """Of the whole video, under transformers' names. `frames_indices` are the frames kept."""

    fps: float | None
    duration: float | None
    total_num_frames: int
    frames_indices: list[int]


Video: TypeAlias = tuple[Array, VideoMetadata]
Sampler: TypeAlias = Callable[[int, float | None, bool], Sequence[int]]
"""From a video's frame count, its rate and whether it is a file, the frames to keep."""

# What vLLM's and transformers' loaders add, and the frames themselves already tell.
_DERIVED_KEYS = ("width", "height", "video_backend", "do_sample_frames")


@dataclass(frozen=True)
class VideoDecoder:
    images: ImageDecoder

    def decode(self, item: object, path: str, sample: Sampler) -> Video:
        if is_file(item):
            return self._from_file(self.images.files.read(item, path), path, sample)
        frames, given = _split(item, path)
        fps = given.get("fps")
        if fps is not None:
            fps = check_float(fps, f"the fps of {path}", 1e-6, 1e6)
        if given.get("frames_indices") is None or given.get("do_sample_frames"):
            total = len(frames)
            indices = self._sampled(sample(total, fps, False), path)
            chosen = [(i, frames[i]) for i in indices]
        else:
            indices = self._sampled(_given_indices(given, len(frames), path), path)
            total = given.get("total_num_frames") or max(indices) + 1
            total = check_int(total, f"the total_num_frames of {path}", max(indices) + 1, 2**62)
            chosen = list(enumerate(frames))
        pixels = (np.asarray(self.images.decode(frame, f"{path}[{i}]")) for i, frame in chosen)
        metadata = _metadata(total, fps, indices)
        if given.get("duration") is not None:
            metadata["duration"] = check_float(given["duration"], f"the duration of {path}", 0)
        return self._stack(pixels, len(indices), path), metadata

    def _from_file(self, content: bytes, path: str, sample: Sampler) -> Video:
        limits = self.images.files.limits
        with open_video(content, path, limits) as file:
            indices = self._sampled(sample(file.count, file.fps, True), path)
            self._check_size(file.size, len(indices), path)
            frames = self._stack(file.frames(indices), len(indices), path)
            return frames, _metadata(file.count, file.fps, indices)

    def _sampled(self, indices: Sequence[int], path: str) -> list[int]:
        limit = self.images.files.limits.max_video_frames
        if len(indices) > limit:
            raise InputError(
                f"{path} has {len(indices):,} frames, but limits.max_video_frames is {limit:,}; "
                "take fewer with num_frames or fps in mm_processor_kwargs"
            )
        return list(indices)

    def _stack(self, frames: Iterable[Array], count: int, path: str) -> Array:
        stacked: Array = np.empty(0, np.uint8)
        for i, frame in enumerate(frames):
            height, width, _ = frame.shape
            if i == 0:
                self._check_size((width, height), count, path)
                stacked = np.empty((count, *frame.shape), np.uint8)
            elif frame.shape != stacked.shape[1:]:
                raise InputError(
                    f"{path} has frames of {stacked.shape[2]}x{stacked.shape[1]} and of "
                    f"{width}x{height} pixels, but they must have one size"
                )
            stacked[i] = frame
        return stacked

    def _check_size(self, size: tuple[int, int], count: int, path: str) -> None:
        limits = self.images.files.limits
        check_image_size(size, path, limits)
        if size[0] * size[1] * count > limits.max_video_pixels:
            raise InputError(
                f"{path} has {count} frames of {size[0]}x{size[1]} pixels, "
                f"but limits.max_video_pixels is {limits.max_video_pixels:,}"
            )


def _split(item: Any, path: str) -> tuple[Any, Mapping[str, Any]]:
    """The frames, and what the caller says of them."""
    given: Mapping[str, Any] = {}
    if isinstance(item, list | tuple) and len(item) == 2:
        if isinstance(item[1], Mapping):
            item, given = item
            check_keys(given, (*VideoMetadata.__annotations__, *_DERIVED_KEYS), path)
        elif isinstance(item[1], numbers.Number):
            item, given = item[0], {"fps": item[1]}
    if is_array(item) or is_tensor(item):
        if item.ndim != 4:
            raise InputError(
                f"{path} has shape {tuple(item.shape)}, but a video has four axes: "
                "(frames, height, width, channels) or (frames, channels, height, width)"
            )
    elif not isinstance(item, list | tuple):
        raise InputError(
            f"{path} must be a list of frames, an array, (frames, fps), a path or bytes, "
            f"not {describe(item)}"
        )
    if not len(item):
        raise InputError(f"{path} has no frames")
    return item, given


def _given_indices(given: Mapping[str, Any], count: int, path: str) -> list[int]:
    indices = check_ids(given["frames_indices"], f"the frames_indices of {path}")
    if len(indices) != count:
        raise InputError(f"{path} has {count} frames, but {len(indices)} frames_indices")
    return indices


def _metadata(total: int, fps: float | None, indices: list[int]) -> VideoMetadata:
    duration = total / fps if fps else None
    return {"fps": fps, "duration": duration, "total_num_frames": total, "frames_indices": indices}
