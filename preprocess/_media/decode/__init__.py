"""Decodes each accepted form of an image, audio clip or video into one normal form."""

from promptwire.preprocess._media.decode.decoder import Media, MediaDecoder
from promptwire.preprocess._media.decode.images import ImageDecoder
from promptwire.preprocess._media.decode.video import Video

__all__ = ["ImageDecoder", "Media", "MediaDecoder", "Video"]
