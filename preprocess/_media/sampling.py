"""Which frames of a video the model sees. Choosing first spares decoding the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promptwire.inputs import InputError
from promptwire.inputs._values import check_float, check_int

_FILE_FRAMES = 32
_FILE_FRAMES_AS_IMAGES = 8


@dataclass(frozen=True)
class FrameSampler:
    """The video processor's own choice where it makes one, and else evenly spaced frames."""

    video_processor: Any
    """`None` for a model that takes frames as images."""
    options: Mapping[str, Any]
    path: str

    def __call__(self, total: int, rate: float | None, is_file: bool) -> Sequence[int]:
        count, fps = self.options.get("num_frames"), self.options.get("fps")
        if count is not None and fps is not None:
            raise InputError("mm_processor_kwargs has both num_frames and fps; give one of the two")
        if count is not None:
            count = check_int(count, "mm_processor_kwargs.num_frames", 1)
        if fps is not None:
            fps = check_float(fps, "mm_processor_kwargs.fps", 0, 1e6, above=True)
            if rate is None:
                raise InputError(
                    f"mm_processor_kwargs has fps, but {self.path} has no rate of its own; "
                    "pass it as (frames, fps)"
                )
            count = max(int(total / rate * fps), 1)
        default = getattr(self.video_processor, "do_sample_frames", False)
        if self.options.get("do_sample_frames", default):
            return self._ask_processor(total, rate)
        if count is None and is_file:
            count = _FILE_FRAMES_AS_IMAGES if self.video_processor is None else _FILE_FRAMES
        if count is None or count >= total:
            return range(total)
        return [i * total // count for i in range(count)]

    def _ask_processor(self, total: int, rate: float | None) -> list[int]:
        from transformers.video_utils import VideoMetadata

        processor = self.video_processor
        names = processor.valid_kwargs.__annotations__
        options = {name: getattr(processor, name, None) for name in names} | dict(self.options)
        if self.options.get("num_frames") is not None:
            options["fps"] = None
        metadata = VideoMetadata(total, fps=rate, duration=total / rate if rate else None)
        try:
            return [int(index) for index in processor.sample_frames(metadata=metadata, **options)]
        except Exception as error:
            raise InputError(f"the frames of {self.path} cannot be sampled: {error}") from error
