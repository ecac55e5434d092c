"""Sends each item to the decoder of its modality."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from PIL.Image import Image

from promptwire.inputs import InputError
from promptwire.preprocess._media.cache import Scope
from promptwire.preprocess._media.decode.audio import AudioDecoder, Clip, lacks_rate
from promptwire.preprocess._media.decode.images import ImageDecoder
from promptwire.preprocess._media.decode.sampling import FrameSampler
from promptwire.preprocess._media.decode.video import Video, VideoDecoder
from promptwire.preprocess._media.options import options_for
from promptwire.preprocess._media.processor import ItemProcessor

Media: TypeAlias = Image | Clip | Video
"""A decoded item, as `mm_data` holds it."""


@dataclass(frozen=True)
class MediaDecoder:
    """A decoder of every modality, with the settings that the model's processor asks for."""

    processor: ItemProcessor
    images: ImageDecoder

    def decode(self, modality: str, item: object, scope: Scope, path: str) -> Media:
        images = replace(self.images, background=scope.io.background or self.images.background)
        if modality == "image":
            return images.decode(item, path)
        options = options_for(modality, scope.options)
        if modality == "audio":
            audio = self._audio_decoder()
            if options.get("sampling_rate", audio.rate) != audio.rate:
                raise InputError(
                    f"mm_processor_kwargs.sampling_rate is not the model's {audio.rate}; "
                    f"give the rate of {path} as (samples, rate)"
                )
            return audio.decode(item, path, scope.io.audio_backend)
        takes_video = "video" in self.processor.placeholders
        part = self.processor.parts["video"] if takes_video else None
        sampler = FrameSampler(part, options, scope.io, path)
        frames, metadata = VideoDecoder(images, sampler).decode(item, path)
        if takes_video and metadata["fps"] is None and (fps := self.processor.assumed_fps):
            # An engine that processes the video itself needs the rate behind our timestamps.
            cause = f"a video with no rate is taken to have {fps:g} frames a second"
            warnings.warn(f"{cause}; pass (frames, fps)", stacklevel=1)
            metadata["fps"], metadata["duration"] = fps, metadata["total_num_frames"] / fps
        return frames, metadata

    def warn_of_missing_rates(self, clips: Sequence[object]) -> None:
        if any(map(lacks_rate, clips)):
            rate = self._audio_decoder().rate
            cause = f"audio with no rate is taken to be at the model's {rate} Hz"
            warnings.warn(f"{cause}; pass (samples, rate)", stacklevel=1)

    def _audio_decoder(self) -> AudioDecoder:
        extractor = self.processor.parts["audio"]
        rate, window = int(extractor.sampling_rate), getattr(extractor, "n_samples", None)
        return AudioDecoder(self.images.files, rate, window / rate if window else None)
