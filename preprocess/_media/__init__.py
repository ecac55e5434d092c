"""Turns a prompt's images, audio and video into the model's token ids and tensors.

Each item is decoded (`decode/`), given a cache key (`cache/`), run through the model's processor,
and put in place of its placeholder token (`expand/`). `MediaPipeline` is the entry point.

`decode/` and `expand/` import pillow and torch, so they are imported only for a model with media.
"""

from promptwire.preprocess._media.cache import MediaCacheStats
from promptwire.preprocess._media.io_options import read_io_options
from promptwire.preprocess._media.pipeline import MediaPipeline

__all__ = ["MediaCacheStats", "MediaPipeline", "read_io_options"]
