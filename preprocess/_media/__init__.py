"""Images, audio and video: from what a caller has to the model's tokens and tensors.

item -> decode (images, audio, video) -> identify -> process (cached) -> splice into the ids
"""

from promptwire.preprocess._media.cache import MediaCacheStats
from promptwire.preprocess._media.pipeline import MediaPipeline

__all__ = ["MediaCacheStats", "MediaPipeline"]
