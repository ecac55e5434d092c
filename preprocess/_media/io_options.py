"""Checks `media_io_kwargs`, vLLM's options for decoding. Each is applied or refused by name."""

from collections.abc import Mapping
from typing import NamedTuple

from promptwire.inputs import InputError
from promptwire.inputs._values import (
    check_float,
    check_int,
    check_keys,
    check_list,
    check_mapping,
    describe,
    join_path,
)

Colour = tuple[int, int, int]

# Options that choose among vLLM's decoders, with the values that describe ours.
_CHOICES: dict[str, dict[str, tuple[object, ...]]] = {
    "image": {"image_mode": ("RGB",), "image_backend": ("pil",)},
    "audio": {"audio_backend": ("auto", "soundfile", "pyav")},
    "video": {"backend": ("pyav",), "frame_recovery": (False,)},
}
_APPLIED = {"image": ("rgba_background_color",), "audio": (), "video": ("num_frames", "fps")}


class IOOptions(NamedTuple):
    """A prompt's checked `media_io_kwargs`."""

    background: Colour | None = None
    audio_backend: str = "auto"
    num_frames: int | None = None
    """The most frames to take from a video. -1 lifts the default limit on a file's frames."""
    fps: float | None = None


NO_IO_OPTIONS = IOOptions()


def read_io_options(prompt: Mapping[str, object], path: str) -> IOOptions:
    path = join_path(path, "media_io_kwargs")
    groups = check_mapping(prompt.get("media_io_kwargs", {}), path)
    check_keys(groups, _CHOICES, path, noun="modality")
    image, audio, video = (_group(groups, modality, path) for modality in _CHOICES)
    background = count = fps = None
    if (colour := image.get("rgba_background_color")) is not None:
        background = check_colour(colour, f"{path}['image'].rgba_background_color")
    # In vLLM, a value of 0 or -1 means no limit.
    if video.get("num_frames") is not None:
        count = check_int(video["num_frames"], f"{path}['video'].num_frames", -1) or -1
    if video.get("fps") is not None:
        fps = max(check_float(video["fps"], f"{path}['video'].fps", -1, 1e6), 0) or None
    return IOOptions(background, str(audio.get("audio_backend", "auto")), count, fps)


def check_colour(value: object, path: str) -> Colour:
    channels = check_list(value, path, "three integers")
    if len(channels) != 3:
        raise InputError(f"{path} must be (red, green, blue), but has {len(channels)} entries")
    red, green, blue = (check_int(c, f"{path}[{i}]", 0, 255) for i, c in enumerate(channels))
    return red, green, blue


def _group(groups: Mapping[str, object], modality: str, path: str) -> Mapping[str, object]:
    path, choices = f"{path}[{modality!r}]", _CHOICES[modality]
    group = check_mapping(groups.get(modality, {}), path)
    check_keys(group, (*_APPLIED[modality], *choices), path, noun="option")
    for key, allowed in choices.items():
        value = group.get(key, allowed[0])
        if not isinstance(value, str | bool) or value not in allowed:
            raise InputError(
                f"{path}.{key} is {describe(value)}, but promptwire decodes only with "
                f"{' or '.join(map(repr, allowed))}; leave it out"
            )
    return group
