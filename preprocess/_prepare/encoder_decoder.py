"""Prompts for encoder-decoder models: the encoder's side, and what the decoder starts from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from promptwire.inputs import (
    ChatPrompt,
    DecoderInputs,
    DecoderOnlyInputs,
    EncoderDecoderInputs,
    EncoderInputs,
    InputError,
    TokenInputs,
)
from promptwire.inputs._checks import CheckedPrompt
from promptwire.inputs._values import check_vocabulary, join_path
from promptwire.preprocess._prepare.singleton import (
    prepare_chat,
    prepare_singleton,
    prompt_ids,
    with_salt,
)
from promptwire.preprocess._prepare.truncation import Budget, Side, take
from promptwire.preprocess._tokenize import as_list

if TYPE_CHECKING:
    from promptwire.preprocess._prepare.pipeline import Pipeline


def prepare_pair(
    pipeline: "Pipeline", prompt: CheckedPrompt, budget: Budget, path: str, with_tensors: bool
) -> tuple[EncoderDecoderInputs, ChatPrompt | None]:
    """Both sides, from a pair or from a single prompt; and the chat, if it was one."""
    if "prompt_embeds" in prompt:
        raise no_embeddings(path)
    given: Mapping[str, Any] = prompt
    is_pair = "encoder_prompt" in given
    encoder: Mapping[str, Any] = given["encoder_prompt"] if is_pair else given
    decoder: Mapping[str, Any] | None = given.get("decoder_prompt")
    encoder_place = join_path(path, "encoder_prompt") if is_pair else path
    decoder_place = join_path(path, "decoder_prompt") if is_pair else path
    salt = encoder.get("cache_salt") or (decoder or {}).get("cache_salt")
    if decoder and "token_type_ids" in decoder:
        raise InputError(
            f"{join_path(decoder_place, 'token_type_ids')} cannot be used: a decoder has no token types"
        )

    if encodes_audio(pipeline):
        if "messages" in prompt:
            raise InputError(f"{path or 'the prompt'} is a chat, but this model encodes audio")
        pair = pipeline.media.encode_audio(
            encoder, decoder if is_pair else encoder, salt, path=path, with_tensors=with_tensors
        )
        ids = pair["decoder"]["prompt_token_ids"]
        check_vocabulary(
            ids, join_path(decoder_place, "prompt_token_ids"), pipeline.model.vocab_size
        )
        pair["decoder"] = fit_decoder(pipeline, pair["decoder"], budget.side, decoder_place)
        return pair, None

    chat = None
    encoded: DecoderOnlyInputs
    salted = {**encoder, "cache_salt": salt} if salt else encoder
    if "messages" in prompt:
        encoded, chat = prepare_chat(pipeline, prompt, budget, path, with_tensors)
    else:
        encoded = prepare_singleton(pipeline, salted, budget, encoder_place, with_tensors)
    start: TokenInputs = {
        "type": "token",
        "prompt_token_ids": _decoder_ids(pipeline, decoder, decoder_place),
    }
    decoded = fit_decoder(pipeline, with_salt(start, salt), budget.side, decoder_place)
    return {"encoder": as_encoder_side(encoded), "decoder": decoded}, chat


def encodes_audio(pipeline: "Pipeline") -> bool:
    return pipeline.may_take_media and pipeline.media.encodes_audio


def no_embeddings(path: str) -> InputError:
    return InputError(
        f"{join_path(path, 'prompt_embeds')} cannot be used: an encoder-decoder model takes text or ids"
    )


def as_encoder_side(inputs: DecoderOnlyInputs) -> EncoderInputs:
    if inputs["type"] == "multimodal":
        ids = list(inputs["prompt_token_ids"])
        return cast(EncoderInputs, {**inputs, "encoder_prompt_token_ids": ids})
    return cast(EncoderInputs, inputs)


def fit_decoder(
    pipeline: "Pipeline", inputs: DecoderInputs, side: Side | None, path: str
) -> DecoderInputs:
    """The decoder's side within the decoder's own limit. Its opening special ids stay."""
    ids = inputs["prompt_token_ids"]
    budget = Budget(pipeline.model.max_decoder_len, side, "the decoder's limit")
    if len(ids) <= budget.room:
        return inputs
    if inputs["type"] == "multimodal" or encodes_audio(pipeline):
        # Whisper's start token comes after its context, so neither end can be cut blindly.
        raise budget.exceeded(len(ids), path, "shorten it")
    opening = pipeline.model.decoder_start_ids
    leading = len(opening) if tuple(ids[: len(opening)]) == opening else 1
    kept = take(ids, budget.kept(len(ids), path, leading))
    dropped = inputs.get("truncated_tokens", 0) + len(ids) - len(kept)
    return {**inputs, "prompt_token_ids": kept, "truncated_tokens": dropped}


def _decoder_ids(pipeline: "Pipeline", prompt: Mapping[str, Any] | None, path: str) -> list[int]:
    opening = list(pipeline.model.decoder_start_ids)
    if prompt is None:
        return opening
    # With special tokens the text would end in EOS, and the reply would be over before it began.
    ids = as_list(prompt_ids(pipeline, prompt, path, add_special_tokens=False))
    if ids[:1] != opening[:1]:
        is_bare_text = "prompt_token_ids" not in prompt and ids[:1] != opening[1:]
        ids = (opening if is_bare_text else opening[:1]) + ids
    # `generate` forces the second opening id only on a decoder that has just the first.
    return opening if len(ids) == 1 else ids
