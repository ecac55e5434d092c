"""The sizes past which input is refused, before any work is spent on it."""

import dataclasses
import math

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import checks_keywords


@checks_keywords
@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """Size limits for one prompt. Pass one as `limits=` to a preprocessor or a bridge."""

    max_text_chars: int = 16 * 2**20
    """Characters in a text, or in all the messages of a chat."""
    max_token_ids: int = 16 * 2**20
    """Ids, or rows of embeddings, before truncation."""
    max_messages: int = 10_000
    max_nesting: int = 64
    """Depth of lists and dicts in messages, tools, options and data."""
    max_media_items: int = 64
    max_media_bytes: int = 256 * 2**20
    """Size of one encoded image, audio or video file."""
    max_image_pixels: int = 50_000_000
    """Pixels in one image or one frame."""
    max_video_frames: int = 1024
    max_video_pixels: int = 500_000_000
    """Pixels in all the frames of one video."""
    max_video_seconds: float = 3600.0
    max_audio_seconds: float = 600.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if not number or not 0 < value < math.inf:
                raise InputError(f"limits.{field.name} must be a positive number, not {value!r}")


DEFAULT_LIMITS = Limits()
