"""Builds the inputs of models whose encoder takes only audio, such as Whisper."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from promptwire.inputs import (
    EncoderDecoderInputs,
    InputError,
    MultiModalEncDecInputs,
    MultiModalInputs,
    PlaceholderRange,
    TokenInputs,
)
from promptwire.inputs._values import copy_tree, join_path
from promptwire.preprocess._media.expand.expander import Expander, new_inputs
from promptwire.preprocess._media.io_options import read_io_options
from promptwire.preprocess._media.speech_tags import check_tags, complete_decoder_ids
from promptwire.preprocess._model import ModelInfo

# The encoder has no vocabulary, so this id only marks its positions.
_FILLER = 0


def encode_audio(
    expander: Expander,
    encoder: Mapping[str, Any],
    decoder: Mapping[str, Any] | None,
    salt: str | None,
    path: str,
    with_tensors: bool,
) -> EncoderDecoderInputs:
    """The encoder's and the decoder's inputs. Pass a single prompt as both arguments."""
    is_pair = encoder is not decoder
    where = join_path(path, "encoder_prompt") if is_pair else path
    data = encoder.get("multi_modal_data", {})
    _check_one_clip(data, join_path(where, "multi_modal_data"))
    if is_pair and encoder.get("prompt_token_ids", encoder.get("prompt")):
        raise InputError(
            f"{where} has text or ids, but this model's encoder takes only audio; "
            'leave it empty ("prompt": ""), and put them in decoder_prompt'
        )
    if "token_type_ids" in encoder:
        raise InputError(f"{join_path(where, 'token_type_ids')} cannot go with audio")
    model, tokenizer = expander.processor.model, expander.processor.tokenizer
    ids: list[int] = list((decoder or {}).get("prompt_token_ids", ()))
    decoder_path = join_path(path, "decoder_prompt") if is_pair else path
    if decoder and "prompt_token_ids" not in decoder:
        check_tags(tokenizer, decoder["prompt"], decoder_path)
        ids = tokenizer.encode(decoder["prompt"], add_special_tokens=False)
    ids = complete_decoder_ids(model, tokenizer, ids, decoder_path)

    scope = expander.scope(
        salt, encoder.get("mm_processor_kwargs"), where, read_io_options(encoder, where)
    )
    uuids = encoder.get("multi_modal_uuids", {}).get("audio")
    items = expander.store.identify("audio", data["audio"], uuids, scope, where)
    processed = expander.store.process(items[0], with_tensors)
    encoded = {**new_inputs({"audio": items}, scope, [], []), **_fixed_fields(model)}
    if with_tensors:
        encoded["mm_kwargs"] = copy_tree(processed.tensors, where)
    start: TokenInputs = {"type": "token", "prompt_token_ids": ids}
    if salt is not None:
        start["cache_salt"] = salt
    return {"encoder": cast(MultiModalEncDecInputs, encoded), "decoder": start}


def check_encoder_inputs(model: ModelInfo, inputs: MultiModalInputs, path: str) -> None:
    """Refuse processed inputs unless they have one clip, and the encoder's fixed ids and range."""
    _check_one_clip(inputs["mm_data"], join_path(path, "mm_data"))
    for key, expected in _fixed_fields(model).items():
        if inputs.get(key) != expected:
            raise InputError(
                f"{join_path(path, key)} was changed, but it is the same for every clip; "
                "edit the prompt and preprocess it again"
            )


def _check_one_clip(data: Mapping[str, Sequence[object]], path: str) -> None:
    counts = {modality: len(items) for modality, items in data.items()}
    if counts != {"audio": 1}:
        has = " and ".join(f"{count} {modality}" for modality, count in counts.items()) or "no"
        raise InputError(f"{path} has {has} items, but this model takes exactly one audio item")


def _fixed_fields(model: ModelInfo) -> dict[str, object]:
    """The encoder's ids and range, which are the same for every clip."""
    count = getattr(model.config, "max_source_positions", 1)
    return {
        "prompt_token_ids": [_FILLER] * count,
        "encoder_prompt_token_ids": [_FILLER] * count,
        "unexpanded_token_ids": [_FILLER],
        "mm_placeholders": {"audio": [PlaceholderRange(0, count)]},
    }
