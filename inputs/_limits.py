"""Size limits on input, and the errors for exceeding them."""

import dataclasses
import math

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import checks_keywords


@checks_keywords
@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """Size limits for one prompt. Pass them as `limits=` to a preprocessor or a bridge.

    Input that exceeds a limit is refused with an `InputError` before it is tokenized or decoded.

    Args:
        max_text_chars: Characters in a text, or in a whole chat.
        max_token_ids: Token ids, or rows of embeddings, before truncation.
        max_messages: Messages in a chat.
        max_nesting: Depth of lists and dicts in messages, tools, options and data.
        max_media_items: Images, audio clips and videos together.
        max_media_bytes: Bytes in one encoded image, audio or video file.
        max_tensor_bytes: Bytes in the tensors made from all the media, and in the decoded items
            of one modality.
        max_image_pixels: Pixels in one image or one video frame.
        max_video_frames: Frames chosen from one video.
        max_video_pixels: Pixels in all the frames chosen from one video.
        max_video_seconds: Duration of one video file.
        max_audio_seconds: Duration of one audio clip.
        max_top_logprobs: Entries in a request's top logprobs, where it asks for over 20 an id.

    Raises:
        InputError: A limit is not a positive, finite number, or its name is unknown.
    """

    max_text_chars: int = 16 * 2**20
    max_token_ids: int = 16 * 2**20
    max_messages: int = 10_000
    max_nesting: int = 64
    max_media_items: int = 64
    max_media_bytes: int = 256 * 2**20
    max_tensor_bytes: int = 4 * 2**30
    max_image_pixels: int = 50_000_000
    max_video_frames: int = 1024
    max_video_pixels: int = 500_000_000
    max_video_seconds: float = 3600.0
    max_audio_seconds: float = 600.0
    max_top_logprobs: int = 2**21

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if not number or not 0 < value < math.inf:
                raise InputError(f"limits.{field.name} must be a positive number, not {value!r}")


DEFAULT_LIMITS = Limits()


def over_limit(finding: str, limits: Limits, name: str) -> InputError:
    """The error for exceeding the limit `name`. `finding` reads like "prompt has 12 ids"."""
    return InputError(f"{finding}, but limits.{name} is {getattr(limits, name):,}")


def too_deep(path: str, limits: Limits) -> InputError:
    """The error for a value that is nested too deeply."""
    return InputError(f"{path} is nested deeper than limits.max_nesting ({limits.max_nesting})")
