"""Reads chosen frames of a video file with PyAV, without decoding the whole file."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from promptwire.inputs import InputError, Limits
from promptwire.inputs._system import Array, needs_extra
from promptwire.inputs._values import check_image_size

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

# FFmpeg also reads playlists, which would have it open the files and URLs that they name.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng"
_MICROSECONDS = 1_000_000
_SHORTEST_TICK_SECONDS = 0.001


class VideoFile:
    """The first video stream of an open file. Its frames are counted without decoding them.

    Processors take a frame's time to be its index over the rate. So a file whose rate varies is
    described by a clock at its highest rate: `count`, `fps` and indices are then the clock's, and
    `starts` has the tick at which each frame appears.
    """

    def __init__(self, container: "InputContainer", path: str, limits: Limits) -> None:
        if not container.streams.video or not container.streams.video[0].codec_context:
            raise InputError(f"{path} has no video stream that can be decoded")
        self._container, self._path = container, path
        self._stream = stream = container.streams.video[0]
        self.size = stream.codec_context.width, stream.codec_context.height
        check_image_size(self.size, path, limits)
        stream.codec_context.options = _pixel_option(limits)

        self._times: list[int] = []
        self._keyframe_times: list[int] = []
        self._end = 0
        self._read_timestamps()
        self._times.sort()
        self.count = len(self._times)
        if not self.count:
            raise InputError(f"{path} has no frames")
        span = (self._times[-1] - self._times[0]) * (stream.time_base or 0)
        rate = stream.average_rate or (span and (self.count - 1) / span)
        self.fps = float(rate) if rate else None
        if span > limits.max_video_seconds:
            raise InputError(
                f"{path} is {float(span):g} seconds long, "
                f"but limits.max_video_seconds is {limits.max_video_seconds:g}"
            )
        self.starts: list[int] | None = None
        if span:
            self._use_clock_if_rate_varies(float(stream.time_base or 0))

    def frames(self, indices: Sequence[int]) -> Iterator[Array]:
        """Upright RGB frames, for indices in ascending order."""
        decoded: Iterator[VideoFrame] = iter(())
        frame: VideoFrame | None = None
        for index in indices:
            time = self._times[bisect_right(self.starts, index) - 1 if self.starts else index]
            if frame is None or self._keyframe_before(time) > (frame.pts or 0):
                frame, decoded = self._seek(time)
            while frame is not None and (frame.pts or 0) < time:
                frame = next(decoded, None)
            if frame is None:
                raise InputError(f"{self._path} is damaged or cut short at frame {index}")
            yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))

    def _use_clock_if_rate_varies(self, time_base: float) -> None:
        seconds = [(time - self._times[0]) * time_base for time in self._times]
        # Timestamps are rounded, so an error of less than a frame is not a change of rate.
        if all(abs(time * (self.fps or 0) - i) < 1 for i, time in enumerate(seconds)):
            return
        shortest = min(b - a for a, b in pairwise(self._times) if b > a) * time_base
        tick = max(shortest, _SHORTEST_TICK_SECONDS)
        self.starts = [round(time / tick) for time in seconds]
        # The last frame's stated duration is unchecked, so it counts for no more than the rest.
        length = min((self._end - self._times[0]) * time_base, 2 * seconds[-1])
        self.fps, self.count = 1 / tick, max(round(length / tick), self.starts[-1] + 1)

    def _read_timestamps(self) -> None:
        container, end = self._container, 0.0
        for packet in container.demux():
            time = packet.dts if packet.pts is None else packet.pts
            if time is None or not packet.size:
                continue
            end = max(end, float((time + (packet.duration or 0)) * (packet.time_base or 0)))
            if packet.stream.index != self._stream.index:
                continue
            if packet.is_corrupt:
                raise InputError(f"{self._path} is damaged or cut short")
            if not packet.is_discard:
                self._times.append(time)
                self._end = max(self._end, time + (packet.duration or 0))
                if packet.is_keyframe:
                    self._keyframe_times.append(time)
        stated = (container.duration or 0) / _MICROSECONDS
        # The header's duration is rounded, and the last frame may have no duration of its own.
        if end < 0.9 * stated - 2 / float(self._stream.average_rate or 1):
            raise InputError(
                f"{self._path} is cut short: it ends after {end:g} of its {stated:g} seconds"
            )

    def _seek(self, time: int) -> "tuple[VideoFrame | None, Iterator[VideoFrame]]":
        """A frame at or before the time, and an iterator over the frames after it."""
        # Seeking may overshoot in a container with no index, which is then read from its start.
        for target in (self._keyframe_before(time), self._times[0] - 2**31):
            self._container.seek(target, stream=self._stream)
            decoded = self._container.decode(self._stream)
            frame = next(decoded, None)
            if frame is not None and (frame.pts or 0) <= time:
                break
        return frame, decoded

    def _keyframe_before(self, time: int) -> int:
        position = bisect_right(self._keyframe_times, time)
        return self._keyframe_times[position - 1] if position else self._times[0]


@contextmanager
def open_video(content: bytes, path: str, limits: Limits) -> Iterator[VideoFile]:
    with needs_extra("video", "Reading a video file"):
        import av
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", **_pixel_option(limits)}
    try:
        with av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore") as file:
            yield VideoFile(file, path, limits)
    except av.FFmpegError as error:
        raise InputError(f"{path} cannot be decoded as a video: {error.strerror}") from error


def _pixel_option(limits: Limits) -> dict[str, str]:
    """FFmpeg's own limit, for frames larger than the header says. It leaves room for padding."""
    return {"max_pixels": str(min(2 * int(limits.max_image_pixels) + 2**16, 2**31 - 1))}
