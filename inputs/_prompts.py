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
_TimedFrames: TypeAlias = tuple[Array | Tensor | Sequence[_Pixels], float | Mapping[str, object]]
_Item: TypeAlias = _Pixels | _Samples | Sequence[_Pixels] | _TimedFrames

MultiModalDataDict: TypeAlias = Mapping[str, _Item | Sequence[_Item | None] | None]
"""Maps `image`, `audio` or `video` to an item or a list of items."""

MultiModalUUIDDict: TypeAlias = Mapping[str, Sequence[str | None] | str | None]
"""For each media item, a string that identifies it in caches, or `None` to hash the item."""


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: MultiModalDataDict | None
    mm_processor_kwargs: Mapping[str, object] | None
    multi_modal_uuids: MultiModalUUIDDict | None
    cache_salt: str | None


@final
class TextPrompt(_PromptOptions):
    """A prompt of text, which the preprocessor tokenizes."""

    prompt: str


@final
class TokensPrompt(_PromptOptions):
    """A prompt of token ids, which are used as they are. `prompt` is only a label."""

    prompt_token_ids: TokenIds
    prompt: NotRequired[str | None]
    token_type_ids: NotRequired[TokenIds | None]


@final
class EmbedsPrompt(_PromptOptions):
    """A prompt of embeddings, of shape `(length, hidden size)`. `prompt` is only a label."""

    prompt_embeds: Tensor | Array
    prompt: NotRequired[str | None]


EncoderPrompt: TypeAlias = str | TextPrompt | list[int] | TokensPrompt
DecoderPrompt: TypeAlias = str | TextPrompt | list[int] | TokensPrompt


@final
class ExplicitEncoderDecoderPrompt(TypedDict):
    """A prompt for each side of an encoder-decoder model.

    Without `decoder_prompt`, the decoder starts with the model's own start tokens.
    """

    encoder_prompt: EncoderPrompt
    decoder_prompt: NotRequired[DecoderPrompt | None]


@final
class DataPrompt(_PromptOptions):
    """A prompt of any data, which the plugin named by `data_format` turns into another prompt."""

    data: Any
    data_format: str


@final
class ChatPrompt(_PromptOptions):
    """A prompt of messages in OpenAI's format, which the model's chat template renders.

    User and tool content never becomes a control token, unless `trust_content` is true.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: NotRequired[Sequence[Mapping[str, object]] | None]
    chat_template_kwargs: NotRequired[Mapping[str, object] | None]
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
    """One turn of a session, as an item of the stream of inputs that `generate` takes.

    Args:
        prompt: What the turn appends to the context.
        sampling_params: Parameters that replace the session's for this turn.
    """

    prompt: Prompt
    sampling_params: SamplingParams | None = None
