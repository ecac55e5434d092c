"""Processed inputs that are handed back: checked against the model, and never expanded again."""

from typing import TYPE_CHECKING, Any, cast

from promptwire.inputs import (
    EMBEDDING_ID,
    DecoderOnlyInputs,
    EmbedsInputs,
    EncoderDecoderInputs,
    InputError,
    ProcessorInputs,
    TokenInputs,
)
from promptwire.inputs._values import check_vocabulary, join_path
from promptwire.preprocess._prepare.embeddings import model_embeddings
from promptwire.preprocess._prepare.encoder_decoder import (
    as_encoder_side,
    encodes_audio,
    fit_decoder,
    no_embeddings,
    prepare_pair,
)
from promptwire.preprocess._prepare.singleton import check_token_types, fit
from promptwire.preprocess._prepare.truncation import Budget

if TYPE_CHECKING:
    from promptwire.preprocess._prepare.pipeline import Pipeline


def recheck(
    pipeline: "Pipeline", inputs: ProcessorInputs, budget: Budget, path: str, with_tensors: bool
) -> ProcessorInputs:
    """Inputs of the right shape as this model can take them, within the budget."""
    if not pipeline.model.is_encoder_decoder:
        if "encoder" in inputs:
            raise pipeline.no_encoder(path)
        return recheck_singleton(pipeline, inputs, budget, path, with_tensors)
    if "encoder" in inputs:
        return _recheck_pair(pipeline, inputs, budget, path, with_tensors)
    if inputs["type"] == "embeds":
        raise no_embeddings(path)
    if inputs["type"] == "multimodal":
        raise InputError(
            f"{path or 'the prompt'} was processed for a decoder-only model, "
            "but this one needs both an encoder and a decoder side"
        )
    # Bare ids mean what they mean in a prompt: the encoder's side.
    pair, _ = prepare_pair(pipeline, cast(Any, inputs), budget, path, with_tensors)
    if earlier := inputs.get("truncated_tokens"):
        pair["encoder"]["truncated_tokens"] = earlier + pair["encoder"].get("truncated_tokens", 0)
    return pair


def recheck_singleton(
    pipeline: "Pipeline", inputs: DecoderOnlyInputs, budget: Budget, path: str, with_tensors: bool
) -> DecoderOnlyInputs:
    if inputs["type"] != "multimodal":
        pipeline.check_no_placeholders(inputs.get("prompt_token_ids", ()), path)
    return fit(pipeline, for_model(pipeline, inputs, path, with_tensors), budget, path)


def for_model(
    pipeline: "Pipeline", inputs: DecoderOnlyInputs, path: str, with_tensors: bool
) -> DecoderOnlyInputs:
    """Every check of one side but its length."""
    given: Any = inputs
    for key in ("prompt_token_ids", "unexpanded_token_ids", "encoder_prompt_token_ids"):
        check_vocabulary(given.get(key, ()), join_path(path, key), pipeline.model.vocab_size)
    if inputs["type"] == "multimodal":
        return cast(
            DecoderOnlyInputs, pipeline.media.recheck(inputs, path=path, with_tensors=with_tensors)
        )
    if inputs["type"] == "embeds":
        return _embeds(pipeline, inputs, path)
    check_token_types(pipeline, inputs.get("token_type_ids"), path)
    return inputs


def _embeds(pipeline: "Pipeline", inputs: EmbedsInputs, path: str) -> EmbedsInputs | TokenInputs:
    rows = model_embeddings(inputs["prompt_embeds"], pipeline.model, path)
    normal: Any = {**inputs, "prompt_embeds": rows}
    ids = inputs.get("prompt_token_ids")
    if ids is not None and EMBEDDING_ID not in ids:
        del normal["prompt_embeds"]
        normal["type"] = "token"
    elif ids is not None and max(ids) == EMBEDDING_ID:
        del normal["prompt_token_ids"]
    return cast(EmbedsInputs | TokenInputs, normal)


def _recheck_pair(
    pipeline: "Pipeline",
    inputs: EncoderDecoderInputs,
    budget: Budget,
    path: str,
    with_tensors: bool,
) -> EncoderDecoderInputs:
    encoder_place, decoder_place = join_path(path, "encoder"), join_path(path, "decoder")
    encoder: Any = inputs["encoder"]
    decoder = inputs["decoder"]
    if decoder["type"] == "multimodal":
        raise InputError(f"{decoder_place} has media, but media goes on the encoder's side")
    if "token_type_ids" in decoder:
        raise InputError(
            f"{join_path(decoder_place, 'token_type_ids')} cannot be used: a decoder has no token types"
        )
    if not encodes_audio(pipeline):
        encoder = as_encoder_side(
            recheck_singleton(pipeline, encoder, budget, encoder_place, with_tensors)
        )
    elif encoder["type"] == "multimodal":
        encoder = for_model(pipeline, encoder, encoder_place, with_tensors)
    else:
        raise InputError(f"{encoder_place} has only ids, but this model encodes audio")
    for_model(pipeline, decoder, decoder_place, with_tensors)
    return {
        "encoder": encoder,
        "decoder": fit_decoder(pipeline, decoder, budget.side, decoder_place),
    }
