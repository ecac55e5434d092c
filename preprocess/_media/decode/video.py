"""Decodes the chosen frames of a video to RGB."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypedDict

import numpy as np

from promptwire.inputs import InputError
from promptwire.inputs._system import Array, Tensor, is_array, is_tensor
from promptwire.inputs._values import (
    check_float,
    check_ids,
    check_image_size,
    check_int,
    check_keys,
    describe,
)
from promptwire.preprocess._media.decode.images import ImageDecoder
from promptwire.preprocess._media.decode.sampling import FrameSampler
from promptwire.preprocess._media.decode.video_files import open_video
from promptwire.preprocess._media.files import is_file


class VideoMetadata(TypedDict):
    """Facts about the whole video, under transformers' names, and the indices of kept frames."""

    fps: float | None
    duration: float | None
    total_num_frames: int
    frames_indices: list[int]


Video: TypeAlias = tuple[Array, VideoMetadata]

# The loaders of vLLM and transformers add these keys, so they are accepted too.
_LOADER_KEYS = ("width", "height", "video_backend", "do_sample_frames")


@dataclass(frozen=True)
class VideoDecoder:
    """A decoder of videos, which checks the limits before it allocates the frames."""

    images: ImageDecoder
    sampler: FrameSampler

    def decode(self, item: object, path: str) -> Video:
        if is_file(item):
            return self._from_file(self.images.files.read(item, path), path)
        frames, given = _frames_and_metadata(item, path)
        total, fps = len(frames), given.get("fps")
        if fps is not None:
            fps = check_float(fps, f"the fps of {path}", 1e-6, 1e6)
        if given.get("frames_indices") is None or given.get("do_sample_frames"):
            indices = self._check_count(self.sampler.choose(total, fps, from_file=False), path)
            chosen = [(i, frames[i]) for i in indices]
        else:
            indices = check_ids(given["frames_indices"], f"the frames_indices of {path}")
            if len(indices) != total:
                raise InputError(f"{path} has {total} frames, but {len(indices)} frames_indices")
            self._check_count(indices, path)
            stated = given.get("total_num_frames") or max(indices) + 1
            total = check_int(stated, f"the total_num_frames of {path}", max(indices) + 1, 2**62)
            chosen = list(enumerate(frames))
        pixels = (np.asarray(self.images.decode(frame, f"{path}[{i}]")) for i, frame in chosen)
        metadata = _metadata(total, fps, indices)
        if given.get("duration") is not None:
            metadata["duration"] = check_float(given["duration"], f"the duration of {path}", 0)
        return self._stack(pixels, len(indices), path), metadata

    def _from_file(self, content: bytes, path: str) -> Video:
        with open_video(content, path, self.images.files.limits) as file:
            chosen = self.sampler.choose(file.count, file.fps, True, file.starts)
            indices = self._check_count(chosen, path)
            self._check_size(file.size, len(indices), path)
            frames = self._stack(file.frames(indices), len(indices), path)
            return frames, _metadata(file.count, file.fps, indices)

    def _check_count(self, indices: Sequence[int], path: str) -> list[int]:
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


def _frames_and_metadata(
    item: object, path: str
) -> tuple[Array | Tensor | Sequence[object], Mapping[str, object]]:
    given: Mapping[str, object] = {}
    if isinstance(item, list | tuple) and len(item) == 2:
        if isinstance(item[1], Mapping) and not is_file(item[1]):
            item, given = item
            check_keys(given, (*VideoMetadata.__annotations__, *_LOADER_KEYS), path)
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


def _metadata(total: int, fps: float | None, indices: list[int]) -> VideoMetadata:
    duration = total / fps if fps else None
    return {"fps": fps, "duration": duration, "total_num_frames": total, "frames_indices": indices}
