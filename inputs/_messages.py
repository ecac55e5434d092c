"""The types of a chat's messages, for type checkers. Each is a plain dict at run time."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, Protocol, Required, TypeAlias

from typing_extensions import TypedDict

from promptwire.inputs._system import Array, Image, Tensor

_File: TypeAlias = str | os.PathLike[str] | bytes
_Pixels: TypeAlias = _File | Image | Array | Tensor
_Samples: TypeAlias = tuple[Array | Tensor | Sequence[float], float]
_TimedFrames: TypeAlias = tuple[Array | Tensor | Sequence[_Pixels], float | Mapping[str, object]]
MediaItem: TypeAlias = _Pixels | _Samples | Sequence[_Pixels] | _TimedFrames


class _TextPart(TypedDict):
    type: Literal["text", "input_text", "output_text"]
    text: str


class _ThinkingPart(TypedDict):
    type: Literal["thinking"]
    thinking: str
    closed: NotRequired[bool]


class _RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


class _ToolReferencePart(TypedDict):
    type: Literal["tool_reference"]
    name: str


class _EmbedsPart(TypedDict):
    type: Literal["prompt_embeds"]
    data: Tensor | Array


class _Media(TypedDict, total=False):
    uuid: str | None


class _Source(_Media, total=False):
    url: str
    path: str | os.PathLike[str]
    base64: str


class _ImagePart(_Source):
    type: Literal["image"]
    image: NotRequired[MediaItem | None]


class _AudioPart(_Source):
    type: Literal["audio"]
    audio: NotRequired[MediaItem | None]


class _VideoPart(_Source):
    type: Literal["video"]
    video: NotRequired[MediaItem | None]


class _Url(TypedDict):
    url: str
    detail: NotRequired[Literal["auto"]]


class _ImageUrlPart(_Media):
    type: Literal["image_url", "input_image"]
    image_url: _Url | str | None
    detail: NotRequired[Literal["auto"]]


class _PillowPart(_Media):
    type: Literal["image_pil"]
    image_pil: Image | None


class _AudioUrlPart(_Media):
    type: Literal["audio_url"]
    audio_url: _Url | str | None


class _VideoUrlPart(_Media):
    type: Literal["video_url"]
    video_url: _Url | str | None


class _EncodedAudio(TypedDict):
    data: str
    format: NotRequired[str]


class _InputAudioPart(_Media):
    type: Literal["input_audio"]
    input_audio: _EncodedAudio | None


ContentPart: TypeAlias = (
    _TextPart
    | _ThinkingPart
    | _RefusalPart
    | _ToolReferencePart
    | _EmbedsPart
    | _ImagePart
    | _AudioPart
    | _VideoPart
    | _ImageUrlPart
    | _PillowPart
    | _AudioUrlPart
    | _VideoUrlPart
    | _InputAudioPart
)
"""One part of a message's content: text, a media item or embeddings. Its `type` says which."""


class _FunctionCall(TypedDict):
    name: str
    arguments: Mapping[str, object] | str


class ToolCall(TypedDict):
    """An assistant's call of a tool. Its function's `arguments` are a dict, or its JSON text."""

    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: _FunctionCall


class ChatMessage(TypedDict, total=False):
    """A message of a chat. Annotate with it, and a type checker finds a wrong role, key or part.

    `reasoning_content`, `reasoning` and `thinking` are three names for an assistant's reasoning.
    A `ChatPrompt` also takes plain dicts, for the roles and keys that only some templates have.
    """

    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | Sequence[ContentPart | str] | None
    name: str | None
    tool_calls: Sequence[ToolCall] | None
    tool_call_id: str | None
    reasoning_content: str | None
    reasoning: str | None
    thinking: str | None
    refusal: str | None


class PydanticModel(Protocol):
    """An object that stands for a dict, such as a message from OpenAI's client."""

    def model_dump(self) -> Mapping[str, object]: ...


class _FunctionName(TypedDict):
    name: str


class NamedToolChoice(TypedDict):
    """The `tool_choice` that names the function to call."""

    type: Literal["function"]
    function: _FunctionName


class _FlatToolChoice(_FunctionName):
    type: Literal["function"]


ToolChoice: TypeAlias = Literal["auto", "none", "required"] | NamedToolChoice | _FlatToolChoice
