"""Sends each item to the decoder of its modality."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from PIL.Image import Image

from promptwire.inputs import InputError
from promptwire.preprocess._media.cache import Scope
from promptwire.preprocess._media.decode.audio import AudioDecoder, Clip, lacks_rate
from promptwire.preprocess._media.decode.images import ImageDecoder
from promptwire.preprocess._media.decode.video import FrameSampler, Video, VideoDecoder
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
        if modality == "image":
            return self.images.decode(item, path)
        options = options_for(modality, scope.options)
        if modality == "audio":
            audio = self._audio_decoder()
            if options.get("sampling_rate", audio.rate) != audio.rate:
                raise InputError(
                    f"mm_processor_kwargs.sampling_rate is not the model's {audio.rate}; "
                    f"give the rate of {path} as (samples, rate)"
                )
            return audio.decode(item, path)
        takes_video = "video" in self.processor.placeholders
        part = self.processor.parts["video"] if takes_video else None
        return VideoDecoder(self.images, FrameSampler(part, options, path)).decode(item, path)

    def warn_of_missing_rates(self, clips: Sequence[object]) -> None:
        if any(map(lacks_rate, clips)):
            rate = self._audio_decoder().rate
            cause = f"audio with no rate is taken to be at the model's {rate} Hz"
            warnings.warn(f"{cause}; pass (samples, rate)", stacklevel=1)

    def _audio_decoder(self) -> AudioDecoder:
        extractor = self.processor.parts["audio"]
        rate, window = int(extractor.sampling_rate), getattr(extractor, "n_samples", None)
        return AudioDecoder(self.images.files, rate, window / rate if window else None)
