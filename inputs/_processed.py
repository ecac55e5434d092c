"""Processed inputs: what the preprocessor returns and an engine takes.

They are plain dicts that can be pickled. An optional key is absent unless it has a value.
"""

from typing import Any, Literal, NamedTuple, NotRequired, TypeAlias, final

from typing_extensions import TypedDict

from promptwire.inputs._system import Tensor

EMBEDDING_ID = -1
"""The placeholder id, -1, of a position that holds an embedding row instead of a token."""


class PlaceholderRange(NamedTuple):
    """The positions that one media item occupies in `prompt_token_ids`.

    Attributes:
        offset: The index of the first position.
        length: The number of positions.
    """

    offset: int
    length: int


class _InputOptions(TypedDict, total=False):
    cache_salt: str
    truncated_tokens: int
    """How many tokens truncation removed."""


@final
class TokenInputs(_InputOptions):
    """Processed inputs that consist of token ids."""

    type: Literal["token"]
    prompt_token_ids: list[int]
    token_type_ids: NotRequired[list[int]]


@final
class EmbedsInputs(_InputOptions):
    """Processed inputs that consist of embeddings of shape `(length, hidden size)`, on the CPU.

    The inputs of a session that mixes ids and embeddings also have `prompt_token_ids`, of the same
    length. Where the id is `EMBEDDING_ID`, the model reads the row. At any other position it reads
    the id, and the row is zero.
    """

    type: Literal["embeds"]
    prompt_embeds: Tensor
    prompt_token_ids: NotRequired[list[int]]


class _MediaInputs(_InputOptions):
    type: Literal["multimodal"]
    prompt_token_ids: list[int]
    """The ids, with each media placeholder expanded to the positions that its item needs."""
    unexpanded_token_ids: list[int]
    """The ids with one placeholder for each item, for engines that process media themselves."""
    mm_kwargs: NotRequired[dict[str, Any]]
    """The model's tensors, as `AutoProcessor` gives them for a batch of this one prompt."""
    mm_data: dict[str, list[Any]]
    """The normalised items: an RGB image, `(mono float32 samples, rate)`, or a video."""
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[PlaceholderRange]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


@final
class MultiModalInputs(_MediaInputs):
    """Processed inputs that consist of token ids and media."""


@final
class MultiModalEncDecInputs(_MediaInputs):
    """The encoder side of a model that encodes media, such as Whisper."""

    encoder_prompt_token_ids: list[int]


DecoderOnlyInputs: TypeAlias = TokenInputs | EmbedsInputs | MultiModalInputs
EncoderInputs: TypeAlias = TokenInputs | MultiModalEncDecInputs
DecoderInputs: TypeAlias = TokenInputs | MultiModalInputs


@final
class EncoderDecoderInputs(TypedDict):
    """The processed inputs of an encoder-decoder model. A cache salt is set on both sides."""

    encoder: EncoderInputs
    decoder: DecoderInputs


# Spelt out, because mypy does not narrow by `in` through an alias inside a union.
SingletonInputs: TypeAlias = TokenInputs | EmbedsInputs | MultiModalInputs | MultiModalEncDecInputs
ProcessorInputs: TypeAlias = TokenInputs | EmbedsInputs | MultiModalInputs | EncoderDecoderInputs


def decoder_side(inputs: ProcessorInputs) -> DecoderOnlyInputs:
    """Return the part of the inputs that the generated tokens continue.

    Args:
        inputs: Processed inputs of any kind, such as those of an `EngineRequest`.

    Returns:
        `inputs["decoder"]` for an encoder-decoder model, and otherwise `inputs` itself.
    """
    return inputs["decoder"] if "decoder" in inputs else inputs


def prompt_side(inputs: ProcessorInputs) -> SingletonInputs:
    """Return the part of the inputs that holds the user's main prompt and its media.

    Args:
        inputs: Processed inputs of any kind, such as those of an `EngineRequest`.

    Returns:
        `inputs["encoder"]` for an encoder-decoder model, and otherwise `inputs` itself.
    """
    return inputs["encoder"] if "encoder" in inputs else inputs


def ids_of(inputs: SingletonInputs) -> list[int]:
    """Return the token id at each position of the inputs.

    Args:
        inputs: One side of processed inputs, as `decoder_side` or `prompt_side` returns it.

    Returns:
        One id for each position, with media placeholders expanded. A position that holds an
        embedding row has `EMBEDDING_ID`. The list may belong to `inputs`, so do not change it.

    >>> ids_of(decoder_side({"type": "token", "prompt_token_ids": [5, 6]}))
    [5, 6]
    """
    if inputs["type"] == "embeds":
        return inputs.get("prompt_token_ids") or [EMBEDDING_ID] * len(inputs["prompt_embeds"])
    return inputs["prompt_token_ids"]


def unexpanded_ids_of(inputs: SingletonInputs) -> list[int]:
    """Like `ids_of`, but with one placeholder for each media item."""
    return inputs["unexpanded_token_ids"] if inputs["type"] == "multimodal" else ids_of(inputs)
