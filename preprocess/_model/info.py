"""`ModelInfo`, and how its sizes, limits and special ids are read from a model's configs."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from promptwire.inputs import InputError

if TYPE_CHECKING:
    from transformers import (
        GenerationConfig,
        PreTrainedConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
    )

Task: TypeAlias = Literal["generate", "score", "none"]

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
)
_ENCODER_LENGTH_KEYS = ("max_encoder_position_embeddings", "max_source_positions", *_LENGTH_KEYS)
_DECODER_LENGTH_KEYS = ("max_decoder_position_embeddings", "max_target_positions", *_LENGTH_KEYS)
_UNSTATED_LENGTH = 2048
# A tokenizer that has no limit reports 1e30.
_NO_TOKENIZER_LIMIT = 10**9
_GENERATES = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
_MEDIA_KEY = re.compile("vision|visual|image|audio|video|speech|mel_bins")


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model's name, sizes, limits and special ids. None of them needs the weights."""

    name: str
    """The hub name or folder. Empty for a model that was built in memory."""
    revision: str | None = None
    """The hub revision that was requested."""
    trust_remote_code: bool = False
    """Whether the model's own Python code may run."""
    config: "PreTrainedConfig" = field(repr=False)
    """The transformers config."""
    vocab_size: int
    """The number of rows in the embedding table. The tokenizer may have more or fewer ids."""
    hidden_size: int
    """The width of the embedding table."""
    max_model_len: int
    """The most tokens in prompt and reply together, or in an encoder-decoder model's encoder."""
    max_decoder_len: int
    """The most tokens in the decoder. For a decoder-only model it equals `max_model_len`."""
    is_encoder_decoder: bool
    task: Task
    """What the model's head does: "generate", "score" (sequence classification) or "none"."""
    eos_token_ids: tuple[int, ...]
    """The end-of-sequence ids of the configs and the tokenizer."""
    decoder_start_ids: tuple[int, ...]
    """The ids that an encoder-decoder model's decoder starts with. Empty for any other model."""
    generation_config: "GenerationConfig | None" = field(repr=False, default=None)
    dtype: str | None = None
    """The dtype that prompt embeddings are cast to. With `None` they keep their own."""
    requested_max_model_len: int | None = None
    """The caller's `max_model_len`, or `None` if the limit is the model's own."""


def describe_model(
    name: str,
    config: "PreTrainedConfig",
    generation_config: "GenerationConfig | None",
    tokenizer: "PreTrainedTokenizerBase",
    loaded: "PreTrainedModel | None",
    max_model_len: int | None,
) -> ModelInfo:
    """Read the configs. A `loaded` model's embedding table and class take precedence over them."""
    is_encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
    decoder = _side(config, "decoder")
    sources = (generation_config, config, decoder)
    task = _task(config, loaded)
    vocab_size, hidden_size = _table_shape(name, decoder, loaded)
    if is_encoder_decoder:
        encoder_limit = _stated_length(_side(config, "encoder"), _ENCODER_LENGTH_KEYS)
        stated = (encoder_limit, _stated_length(decoder, _DECODER_LENGTH_KEYS))
    else:
        stated = (_stated_length(decoder, _LENGTH_KEYS),) * 2
    lengths = _lengths(decoder, stated, tokenizer, task, max_model_len)
    return ModelInfo(
        name=name,
        config=config,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_model_len=lengths[0],
        max_decoder_len=lengths[1],
        is_encoder_decoder=is_encoder_decoder,
        task=task,
        eos_token_ids=_eos_token_ids((*sources, tokenizer), vocab_size),
        decoder_start_ids=_decoder_start_ids(name, sources) if is_encoder_decoder else (),
        generation_config=generation_config,
        requested_max_model_len=max_model_len,
    )


def mentions_media(config: "PreTrainedConfig") -> bool:
    """Whether the config suggests that the model takes media. If not, no processor is loaded."""
    nested = _side(config, "decoder") is not config
    return nested or any(_MEDIA_KEY.search(key) for key in vars(config))


def _side(config: "PreTrainedConfig", side: str) -> "PreTrainedConfig":
    """The part of a config that describes the text model of the encoder or the decoder."""
    part = getattr(config, side, config)
    return (part if hasattr(part, "get_text_config") else config).get_text_config()


def _first(sources: Iterable[object], *keys: str) -> Any:
    """The first of these attributes that any of the sources sets, or `None`."""
    values = (getattr(source, key, None) for source in sources for key in keys)
    return next((value for value in values if value is not None), None)


def _table_shape(name: str, config: object, loaded: "PreTrainedModel | None") -> tuple[int, int]:
    table = None if loaded is None else loaded.get_input_embeddings()
    if hasattr(table, "num_embeddings"):
        return _first([table], "num_embeddings"), _first([table], "embedding_dim")
    rows = _first([config], "vocab_size", "padded_vocab_size")
    # OPT, ALBERT and ELECTRA have a table that is narrower than their layers.
    width = _first([config], "word_embed_proj_dim", "embedding_size", "hidden_size", "d_model")
    if not isinstance(rows, int) or not isinstance(width, int):
        raise InputError(f"{name!r} is no language model: its config has no vocabulary or no width")
    return rows, width


def _task(config: "PreTrainedConfig", loaded: "PreTrainedModel | None") -> Task:
    classes = list(config.architectures or ())
    if loaded is not None:
        classes = [cls.__name__ for cls in type(loaded).__mro__]
    if any(name.endswith("SequenceClassification") for name in classes):
        return "score"
    if loaded is not None:
        return "generate" if loaded.can_generate() else "none"
    if any(name.endswith(_GENERATES) for name in classes):
        return "generate"

    from transformers.models.auto import modeling_auto as auto

    tables = (
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    )
    heads = [table[config.model_type] for table in tables if config.model_type in table]
    return "generate" if any(not classes or head in classes for head in heads) else "none"


def _stated_length(config: object, keys: Iterable[str]) -> int | None:
    length = _first([config], *keys)
    if not isinstance(length, int) or length <= 0:
        return None
    rope = getattr(config, "rope_parameters", None)
    # With the other kinds of RoPE scaling, the config already states the scaled length.
    if isinstance(rope, Mapping) and rope.get("rope_type") in ("linear", "dynamic"):
        return int(length * (rope.get("factor") or 1))
    return length


def _lengths(
    config: object,
    stated: tuple[int | None, ...],
    tokenizer: "PreTrainedTokenizerBase",
    task: Task,
    requested: int | None,
) -> list[int]:
    """The length limits of the encoder and the decoder. `requested` is `max_model_len`."""
    reported = tokenizer.model_max_length
    tokenizer_limit = int(reported) if reported and reported < _NO_TOKENIZER_LIMIT else None
    if task != "generate" and tokenizer_limit:
        # RoBERTa's config counts two positions that no token can have.
        stated = tuple(length and min(length, tokenizer_limit) for length in stated)
    if requested is None:
        return [length or tokenizer_limit or _UNSTATED_LENGTH for length in stated]
    if hasattr(config, "relative_attention_num_buckets") and task == "generate":
        # T5's positions are relative, so its stated length is only what it was trained on.
        return [requested, requested]
    lengths = [min(length or requested, requested) for length in stated]
    if requested > (longest := max(lengths)):
        raise InputError(f"max_model_len is {requested}, but this model has {longest} positions")
    return lengths


def _eos_token_ids(sources: Iterable[object], vocab_size: int) -> tuple[int, ...]:
    ids: list[object] = []
    for source in sources:
        value = getattr(source, "eos_token_id", None)
        ids += value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(i for i in ids if isinstance(i, int) and 0 <= i < vocab_size))


def _decoder_start_ids(name: str, sources: tuple[object, ...]) -> tuple[int, ...]:
    start = _first(sources, "decoder_start_token_id")
    if start is None:
        start = _first(sources, "bos_token_id")
    if not isinstance(start, int):
        raise InputError(f"the config of {name!r} has no decoder_start_token_id or bos_token_id")
    # BART was trained on `</s><s>`, and `generate` forces the second of them.
    forced = _first(sources, "forced_bos_token_id")
    return (start, forced) if isinstance(forced, int) else (start,)
