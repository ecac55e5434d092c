"""The prompts that users write. Each is a plain dict, a string or a list of ids."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, final

from typing_extensions import TypedDict

from promptwire.inputs._keys import checks_keywords
from promptwire.inputs._sampling import SamplingParams
from promptwire.inputs._system import Array, Image, Integer, Tensor

TokenIds: TypeAlias = Sequence[int | Integer] | Array | Tensor

_File: TypeAlias = str | os.PathLike[str] | bytes
_Pixels: TypeAlias = _File | Image | Array | Tensor
_Samples: TypeAlias = tuple[Array | Tensor | Sequence[float], float]
_TimedFrames: TypeAlias = tuple[Array | Tensor | Sequence[_Pixels], float | Mapping[str, Any]]
_Item: TypeAlias = _Pixels | _Samples | Sequence[_Pixels] | _TimedFrames

MultiModalDataDict: TypeAlias = Mapping[str, _Item | Sequence[_Item | None] | None]
"""Maps `image`, `audio` or `video` to an item or a list of items."""

MultiModalUUIDDict: TypeAlias = Mapping[str, Sequence[str | None] | str | None]
"""For each item, a string that stands in for its hash, or `None` to hash the item."""


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: MultiModalDataDict | None
    mm_processor_kwargs: Mapping[str, Any] | None
    multi_modal_uuids: MultiModalUUIDDict | None
    cache_salt: str | None


@final
class TextPrompt(_PromptOptions):
    """Text to tokenize."""

    prompt: str


@final
class TokensPrompt(_PromptOptions):
    """Ids, used as they are. `prompt` is only a label."""

    prompt_token_ids: TokenIds
    prompt: NotRequired[str | None]
    token_type_ids: NotRequired[TokenIds | None]


@final
class EmbedsPrompt(_PromptOptions):
    """Input embeddings of shape `(length, hidden size)`. `prompt` is only a label."""

    prompt_embeds: Tensor | Array
    prompt: NotRequired[str | None]


EncoderPrompt: TypeAlias = str | TextPrompt | list[int] | TokensPrompt
DecoderPrompt: TypeAlias = str | TextPrompt | list[int] | TokensPrompt


@final
class ExplicitEncoderDecoderPrompt(TypedDict):
    """Both sides for an encoder-decoder model. No `decoder_prompt` means the model's own."""

    encoder_prompt: EncoderPrompt
    decoder_prompt: NotRequired[DecoderPrompt | None]


@final
class DataPrompt(_PromptOptions):
    """Any data, which the plugin named by `data_format` turns into another prompt."""

    data: Any
    data_format: str


@final
class ChatPrompt(_PromptOptions):
    """Messages in OpenAI's shape, rendered by the model's chat template.

    User and tool content never becomes a control token, unless `trust_content` is true.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: NotRequired[Sequence[Mapping[str, Any]] | None]
    chat_template_kwargs: NotRequired[Mapping[str, Any] | None]
    add_generation_prompt: NotRequired[bool | None]
    trust_content: NotRequired[bool | None]


# Spelt out, because mypy does not narrow by `in` through an alias inside a union.
DecoderOnlyPrompt: TypeAlias = str | TextPrompt | list[int] | TokensPrompt | EmbedsPrompt
SingletonPrompt: TypeAlias = DecoderOnlyPrompt
EncoderDecoderPrompt: TypeAlias = (
    str | TextPrompt | list[int] | TokensPrompt | ExplicitEncoderDecoderPrompt
)
PromptType: TypeAlias = (
    str | TextPrompt | list[int] | TokensPrompt | EmbedsPrompt | ExplicitEncoderDecoderPrompt
)
Prompt: TypeAlias = (
    str
    | TextPrompt
    | list[int]
    | TokensPrompt
    | EmbedsPrompt
    | ExplicitEncoderDecoderPrompt
    | DataPrompt
    | ChatPrompt
)


@checks_keywords
@dataclass
class StreamingInput:
    """One turn of a session. Its parameters replace the session's for that turn."""

    prompt: Prompt
    sampling_params: SamplingParams | None = None
