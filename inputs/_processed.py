"""Model-ready inputs: what the preprocessor returns and an engine takes.

They are plain dicts, and they pickle. An optional key is absent unless it has a value.
"""

from typing import Any, Literal, NamedTuple, NotRequired, TypeAlias, final

from typing_extensions import TypedDict

from promptwire.inputs._system import Tensor

EMBEDDING_ID = -1
"""The id of a position that holds an embedding row and no token."""


class PlaceholderRange(NamedTuple):
    """The positions in the expanded ids that one media item's placeholder became."""

    offset: int
    length: int


class _InputOptions(TypedDict, total=False):
    cache_salt: str
    truncated_tokens: int


@final
class TokenInputs(_InputOptions):
    """Token ids."""

    type: Literal["token"]
    prompt_token_ids: list[int]
    token_type_ids: NotRequired[list[int]]


@final
class EmbedsInputs(_InputOptions):
    """Embeddings of shape `(length, hidden size)`, on the CPU.

    A session that mixes ids and embeddings also has `prompt_token_ids`, of the same length.
    Where the id is -1 the row counts; elsewhere the id counts, and the row is zero.
    """

    type: Literal["embeds"]
    prompt_embeds: Tensor
    prompt_token_ids: NotRequired[list[int]]


class _MediaInputs(_InputOptions):
    type: Literal["multimodal"]
    prompt_token_ids: list[int]
    """With each placeholder expanded."""
    unexpanded_token_ids: list[int]
    """With one placeholder an item, for engines that process media themselves."""
    mm_kwargs: NotRequired[dict[str, Any]]
    """The model's tensors, as `AutoProcessor` gives them for a batch of this one prompt."""
    mm_data: dict[str, list[Any]]
    """The normalised items: an RGB image, `(mono float32 samples, rate)`, or a video."""
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[PlaceholderRange]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


@final
class MultiModalInputs(_MediaInputs):
    """Token ids with media."""


@final
class MultiModalEncDecInputs(_MediaInputs):
    """The encoder side of a model that encodes media, such as Whisper."""

    encoder_prompt_token_ids: list[int]


DecoderOnlyInputs: TypeAlias = TokenInputs | EmbedsInputs | MultiModalInputs
EncoderInputs: TypeAlias = TokenInputs | MultiModalEncDecInputs
DecoderInputs: TypeAlias = TokenInputs | MultiModalInputs


@final
class EncoderDecoderInputs(TypedDict):
    """Both sides of an encoder-decoder request. A salt is on both."""

    encoder: EncoderInputs
    decoder: DecoderInputs


# Spelt out, because mypy does not narrow by `in` through an alias inside a union.
SingletonInputs: TypeAlias = TokenInputs | EmbedsInputs | MultiModalInputs | MultiModalEncDecInputs
ProcessorInputs: TypeAlias = TokenInputs | EmbedsInputs | MultiModalInputs | EncoderDecoderInputs


def decoder_side(inputs: ProcessorInputs) -> DecoderOnlyInputs:
    """The inputs that generation continues."""
    return inputs["decoder"] if "decoder" in inputs else inputs


def prompt_side(inputs: ProcessorInputs) -> SingletonInputs:
    """The inputs that a singleton prompt became."""
    return inputs["encoder"] if "encoder" in inputs else inputs


def ids_of(inputs: SingletonInputs) -> list[int]:
    """The id at each position, which is `EMBEDDING_ID` for an embedding row. Not a copy."""
    if inputs["type"] == "embeds":
        return inputs.get("prompt_token_ids") or [EMBEDDING_ID] * len(inputs["prompt_embeds"])
    return inputs["prompt_token_ids"]


def unexpanded_ids_of(inputs: SingletonInputs) -> list[int]:
    """As `ids_of`, but with one placeholder for each media item. Not a copy."""
    return inputs["unexpanded_token_ids"] if inputs["type"] == "multimodal" else ids_of(inputs)
