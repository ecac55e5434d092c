"""Prompts for encoder-decoder models: the encoder's side, and what the decoder starts from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from promptwire.inputs._errors import InputError
from promptwire.inputs._processed import (
    DecoderInputs,
    DecoderOnlyInputs,
    EncoderDecoderInputs,
    EncoderInputs,
    TokenInputs,
)
from promptwire.inputs._prompts import ChatPrompt
from promptwire.inputs._validation import CheckedPrompt
from promptwire.inputs._values import at, check_vocabulary
from promptwire.preprocess._singleton import (
    prepare_chat,
    prepare_singleton,
    prompt_ids,
    with_salt,
)
from promptwire.preprocess._tokenizer import as_list
from promptwire.preprocess._truncation import Budget, Side, take

if TYPE_CHECKING:
    from promptwire.preprocess._pipeline import Pipeline


def prepare_pair(
    pipeline: "Pipeline", prompt: CheckedPrompt, budget: Budget, place: str, pixels: bool
) -> tuple[EncoderDecoderInputs, ChatPrompt | None]:
    """Both sides, from a pair or from a single prompt; and the chat, if it was one."""
    if "prompt_embeds" in prompt:
        raise no_embeddings(place)
    given: Mapping[str, Any] = prompt
    is_pair = "encoder_prompt" in given
    encoder: Mapping[str, Any] = given["encoder_prompt"] if is_pair else given
    decoder: Mapping[str, Any] | None = given.get("decoder_prompt")
    encoder_place = at(place, "encoder_prompt") if is_pair else place
    decoder_place = at(place, "decoder_prompt") if is_pair else place
    salt = encoder.get("cache_salt") or (decoder or {}).get("cache_salt")
    if decoder and "token_type_ids" in decoder:
        raise InputError(
            f"{at(decoder_place, 'token_type_ids')} cannot be used: a decoder has no token types"
        )

    if encodes_audio(pipeline):
        if "messages" in prompt:
            raise InputError(f"{place or 'the prompt'} is a chat, but this model encodes audio")
        pair = pipeline.media.encode_audio(
            encoder, decoder if is_pair else encoder, salt, place=place, pixels=pixels
        )
        ids = pair["decoder"]["prompt_token_ids"]
        check_vocabulary(ids, at(decoder_place, "prompt_token_ids"), pipeline.model.vocab_size)
        pair["decoder"] = fit_decoder(pipeline, pair["decoder"], budget.side, decoder_place)
        return pair, None

    chat = None
    encoded: DecoderOnlyInputs
    salted = {**encoder, "cache_salt": salt} if salt else encoder
    if "messages" in prompt:
        encoded, chat = prepare_chat(pipeline, prompt, budget, place, pixels)
    else:
        encoded = prepare_singleton(pipeline, salted, budget, encoder_place, pixels)
    start: TokenInputs = {
        "type": "token",
        "prompt_token_ids": _decoder_ids(pipeline, decoder, decoder_place),
    }
    decoded = fit_decoder(pipeline, with_salt(start, salt), budget.side, decoder_place)
    return {"encoder": as_encoder_side(encoded), "decoder": decoded}, chat


def encodes_audio(pipeline: "Pipeline") -> bool:
    return pipeline.may_take_media and pipeline.media.encodes_audio


def no_embeddings(place: str) -> InputError:
    return InputError(
        f"{at(place, 'prompt_embeds')} cannot be used: an encoder-decoder model takes text or ids"
    )


def as_encoder_side(inputs: DecoderOnlyInputs) -> EncoderInputs:
    if inputs["type"] == "multimodal":
        ids = list(inputs["prompt_token_ids"])
        return cast(EncoderInputs, {**inputs, "encoder_prompt_token_ids": ids})
    return cast(EncoderInputs, inputs)


def fit_decoder(
    pipeline: "Pipeline", inputs: DecoderInputs, side: Side | None, place: str
) -> DecoderInputs:
    """The decoder's side within the decoder's own limit. Its opening special ids stay."""
    ids = inputs["prompt_token_ids"]
    budget = Budget(pipeline.model.max_decoder_len, side, "the decoder's limit")
    if len(ids) <= budget.room:
        return inputs
    if inputs["type"] == "multimodal" or encodes_audio(pipeline):
        # Whisper's start token comes after its context, so neither end can be cut blindly.
        raise budget.exceeded(len(ids), place, "shorten it")
    opening = pipeline.model.decoder_start_ids
    leading = len(opening) if tuple(ids[: len(opening)]) == opening else 1
    kept = take(ids, budget.kept(len(ids), place, leading))
    dropped = inputs.get("truncated_tokens", 0) + len(ids) - len(kept)
    return {**inputs, "prompt_token_ids": kept, "truncated_tokens": dropped}


def _decoder_ids(pipeline: "Pipeline", prompt: Mapping[str, Any] | None, place: str) -> list[int]:
    opening = list(pipeline.model.decoder_start_ids)
    if prompt is None:
        return opening
    # With special tokens the text would end in EOS, and the reply would be over before it began.
    ids = as_list(prompt_ids(pipeline, prompt, place, add_special_tokens=False))
    if ids[:1] != opening[:1]:
        is_bare_text = "prompt_token_ids" not in prompt and ids[:1] != opening[1:]
        ids = (opening if is_bare_text else opening[:1]) + ids
    # `generate` forces the second opening id only on a decoder that has just the first.
    return opening if len(ids) == 1 else ids
