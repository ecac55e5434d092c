"""Chooses the frames of a video that the model gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promptwire.inputs import InputError
from promptwire.inputs._values import check_float, check_int
from promptwire.preprocess._media.io_options import IOOptions

# How many frames are taken from a file when nothing else decides.
_FILE_FRAMES = 32
_FILE_FRAMES_AS_IMAGES = 8


@dataclass(frozen=True)
class FrameSampler:
    """The rule for choosing frames: the video processor's own if it has one, or even spacing."""

    video_processor: Any
    """`None` for a model that takes frames as images."""
    options: Mapping[str, object]
    io: IOOptions
    path: str

    def choose(
        self, total: int, rate: float | None, from_file: bool, starts: Sequence[int] | None = None
    ) -> Sequence[int]:
        """The indices to keep, of a video with `total` frames at `rate` frames a second.

        For a video whose rate varies, those are ticks of a clock, and `starts` has the tick at
        which each real frame appears.
        """
        count, fps, source = self._wanted()
        if fps is not None and rate is None:
            raise InputError(
                f"{source} has fps, but {self.path} has no rate of its own; "
                "pass it as (frames, fps)"
            )
        default = getattr(self.video_processor, "do_sample_frames", False)
        if source != "media_io_kwargs" and self.options.get("do_sample_frames", default):
            return self._ask_processor(total, rate)
        if fps is not None and rate is not None:
            step = max(rate / fps, 1)
            at_rate = max(int(total / rate * fps), 1)
            if starts is not None and step > 1 and (count is None or count >= at_rate):
                ticks = (int(i * step + 0.5) for i in range(math.ceil(total / step)))
                return [tick for tick in ticks if tick < total][:count]
            count = min(at_rate, count or at_rate)
        if count is None and from_file and self.io.num_frames is None:
            count = _FILE_FRAMES_AS_IMAGES if self.video_processor is None else _FILE_FRAMES
        every = starts or range(total)
        if count is None or count >= len(every):
            return every
        return [i * total // count for i in range(count)]

    def _wanted(self) -> tuple[int | None, float | None, str]:
        """The most frames, the frames a second, and the key of the prompt that gave them."""
        count, fps = self.options.get("num_frames"), self.options.get("fps")
        most = None if self.io.num_frames == -1 else self.io.num_frames
        if most or self.io.fps:
            if count is not None or fps is not None or self.options.get("do_sample_frames"):
                raise InputError(
                    "media_io_kwargs and mm_processor_kwargs both choose a video's frames; "
                    "give num_frames or fps in one of the two"
                )
            return most, self.io.fps, "media_io_kwargs"
        source = "mm_processor_kwargs"
        if count is not None and fps is not None:
            raise InputError(f"{source} has both num_frames and fps; give one of the two")
        return (
            None if count is None else check_int(count, f"{source}.num_frames", 1),
            None if fps is None else check_float(fps, f"{source}.fps", 0, 1e6, above=True),
            source,
        )

    def _ask_processor(self, total: int, rate: float | None) -> list[int]:
        from transformers import video_utils

        processor = self.video_processor
        names = processor.valid_kwargs.__annotations__
        options = {name: getattr(processor, name, None) for name in names} | dict(self.options)
        if self.options.get("num_frames") is not None:
            options["fps"] = None
        duration = total / rate if rate else None
        metadata = video_utils.VideoMetadata(total, fps=rate, duration=duration)
        try:
            return [int(index) for index in processor.sample_frames(metadata=metadata, **options)]
        except Exception as error:
            raise InputError(f"the frames of {self.path} cannot be sampled: {error}") from error
