"""The prompts that users write. Each is a plain dict, a string or a list of ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, final

from typing_extensions import TypedDict

from promptwire.inputs._keys import checks_keywords
from promptwire.inputs._messages import ChatMessage, MediaItem, PydanticModel, ToolChoice
from promptwire.inputs._sampling import SamplingParams
from promptwire.inputs._system import Array, Integer, Tensor

TokenIds: TypeAlias = Sequence[int | Integer] | Array | Tensor

MultiModalDataDict: TypeAlias = Mapping[str, MediaItem | Sequence[MediaItem | None] | None]
"""Maps `image`, `audio` or `video` to an item or a list of items."""

MultiModalUUIDDict: TypeAlias = Mapping[str, Sequence[str | None] | str | None]
"""For each media item, a string that identifies it in caches, or `None` to hash the item."""


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: MultiModalDataDict | None
    mm_processor_kwargs: Mapping[str, object] | None
    media_io_kwargs: Mapping[str, Mapping[str, object]] | None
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
    """A prompt of embeddings, of shape `(length, hidden size)`. `prompt` is only a label.

    To mix ids and embeddings, also give `prompt_token_ids` and `prompt_is_token_ids`, with an entry
    for each row. The model reads the id where the mask is true, and the row elsewhere.
    """

    prompt_embeds: Tensor | Array
    prompt_token_ids: NotRequired[TokenIds | None]
    prompt_is_token_ids: NotRequired[Sequence[bool] | Array | Tensor | None]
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

    User and tool content never becomes a control token, unless `trust_content` is true. A tool
    is a JSON schema, or a function with type hints and a Google-style docstring. `tool_choice` is
    `"auto"`, `"none"`, `"required"` or `{"type": "function", "function": {"name": ...}}`.
    """

    messages: Sequence[ChatMessage | Mapping[str, Any] | PydanticModel] | Array
    tools: NotRequired[Sequence[Mapping[str, object] | Callable[..., object]] | Array | None]
    tool_choice: NotRequired[ToolChoice | None]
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
