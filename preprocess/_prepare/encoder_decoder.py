"""Requests to encoder-decoder models: the encoder's input, and the decoder's start."""

from typing_extensions import TypeIs

from promptwire.inputs import (
    DecoderInputs,
    DecoderOnlyInputs,
    EncoderDecoderInputs,
    EncoderInputs,
    InputError,
    ProcessorInputs,
    TokenInputs,
)
from promptwire.inputs._checks import (
    CheckedChat,
    CheckedPair,
    CheckedText,
    CheckedTokens,
    is_processed,
)
from promptwire.inputs._values import check_vocabulary, join_path
from promptwire.preprocess._plugins import FinalPrompt
from promptwire.preprocess._prepare.chat import prepare_chat
from promptwire.preprocess._prepare.parts import ModelParts
from promptwire.preprocess._prepare.processed import recheck, recheck_content
from promptwire.preprocess._prepare.salt import with_salt
from promptwire.preprocess._prepare.text_or_ids import check_tokenized, given_ids, prepare_tokens
from promptwire.preprocess._prepare.truncation import Budget, Side, take


def is_pair(request: object) -> TypeIs[CheckedPair | EncoderDecoderInputs]:
    """Whether a checked request has separate encoder and decoder sides."""
    return isinstance(request, dict) and ("encoder" in request or "encoder_prompt" in request)


def decoder_only_error(path: str) -> InputError:
    return InputError(
        f"{path or 'the prompt'} is an encoder and decoder pair, but this model is "
        "decoder-only; pass a single prompt"
    )


def prepare_encoder_decoder(
    parts: ModelParts,
    request: FinalPrompt | ProcessorInputs,
    budget: Budget,
    path: str,
    with_tensors: bool,
) -> tuple[EncoderDecoderInputs, CheckedChat | None]:
    """Return both sides, and the rendered chat if the request is one.

    A single prompt goes to the encoder. `budget` limits the encoder only.
    """
    if is_processed(request) and "encoder" in request:
        return _recheck_pair(parts, request, budget, path, with_tensors), None
    if "prompt_embeds" in request:
        raise InputError(
            f"{join_path(path, 'prompt_embeds')} cannot be used: "
            "an encoder-decoder model takes text or ids"
        )
    if "messages" in request:
        if parts.encodes_audio:
            raise InputError(f"{path or 'the prompt'} is a chat, but this model encodes audio")
        encoded, chat, _ = prepare_chat(parts, request, budget, path, with_tensors)
    elif not is_processed(request):
        return _prepare_pair(parts, request, budget, path, with_tensors), None
    elif request["type"] == "multimodal":
        raise InputError(
            f"{path or 'the prompt'} was processed for a decoder-only model, "
            "but this one needs both an encoder and a decoder side"
        )
    elif parts.encodes_audio:
        # Token inputs are refused like a prompt of ids, because they have no audio.
        ids = CheckedTokens(prompt_token_ids=request["prompt_token_ids"])
        return _prepare_pair(parts, ids, budget, path, with_tensors), None
    else:
        encoded, chat = recheck(parts, request, budget, path, with_tensors), None
    start = with_salt(_decoder_start(parts, None, budget.side, path), request.get("cache_salt"))
    return {"encoder": _as_encoder_side(encoded), "decoder": start}, chat


def _prepare_pair(
    parts: ModelParts,
    prompt: CheckedText | CheckedTokens | CheckedPair,
    budget: Budget,
    path: str,
    with_tensors: bool,
) -> EncoderDecoderInputs:
    if "encoder_prompt" in prompt:
        encoder, encoder_path = prompt["encoder_prompt"], join_path(path, "encoder_prompt")
        decoder, decoder_path = prompt.get("decoder_prompt"), join_path(path, "decoder_prompt")
    else:
        encoder, encoder_path, decoder, decoder_path = prompt, path, None, path
    salt = encoder.get("cache_salt")
    if decoder is not None:
        _refuse_token_types(decoder, decoder_path)
        salt = salt or decoder.get("cache_salt")

    if parts.encodes_audio:
        # A single prompt has both the encoder's audio and the decoder's text.
        text = decoder if "encoder_prompt" in prompt else encoder
        pair = parts.media.encode_audio(encoder, text, salt, path=path, with_tensors=with_tensors)
        ids = pair["decoder"]["prompt_token_ids"]
        check_vocabulary(ids, join_path(decoder_path, "prompt_token_ids"), parts.model.vocab_size)
        pair["decoder"] = _fit_decoder(parts, pair["decoder"], budget.side, decoder_path)
        return pair

    salted = encoder.copy()
    if salt is not None:
        salted["cache_salt"] = salt
    encoded = prepare_tokens(parts, salted, budget, encoder_path, with_tensors)
    start = with_salt(_decoder_start(parts, decoder, budget.side, decoder_path), salt)
    return {"encoder": _as_encoder_side(encoded), "decoder": start}


def _recheck_pair(
    parts: ModelParts, inputs: EncoderDecoderInputs, budget: Budget, path: str, with_tensors: bool
) -> EncoderDecoderInputs:
    encoder, encoder_path = inputs["encoder"], join_path(path, "encoder")
    decoder, decoder_path = inputs["decoder"], join_path(path, "decoder")
    if decoder["type"] == "multimodal":
        raise InputError(f"{decoder_path} has media, but media goes on the encoder's side")
    _refuse_token_types(decoder, decoder_path)
    if not parts.encodes_audio:
        encoded = recheck(parts, encoder, budget, encoder_path, with_tensors)
    elif encoder["type"] == "multimodal":
        encoded = recheck_content(parts, encoder, encoder_path, with_tensors)
    else:
        raise InputError(f"{encoder_path} has only ids, but this model encodes audio")
    recheck_content(parts, decoder, decoder_path, with_tensors)
    start = _fit_decoder(parts, decoder, budget.side, decoder_path)
    return {"encoder": _as_encoder_side(encoded), "decoder": start}


def _as_encoder_side(inputs: DecoderOnlyInputs) -> EncoderInputs:
    assert inputs["type"] != "embeds", "embeddings are refused before this point"
    if inputs["type"] == "multimodal":
        return {**inputs, "encoder_prompt_token_ids": list(inputs["prompt_token_ids"])}
    return inputs


def _refuse_token_types(decoder: CheckedText | CheckedTokens | TokenInputs, path: str) -> None:
    if "token_type_ids" in decoder:
        raise InputError(
            f"{join_path(path, 'token_type_ids')} cannot be used: a decoder has no token types"
        )


def _decoder_start(
    parts: ModelParts, prompt: CheckedText | CheckedTokens | None, side: Side | None, path: str
) -> DecoderInputs:
    """The decoder's side: the model's start ids, followed by the decoder prompt if there is one."""
    start_ids = list(parts.model.decoder_start_ids)
    if prompt is None:
        ids = start_ids
    elif "prompt_token_ids" in prompt:
        ids = given_ids(parts, prompt, path)
    else:
        # Special tokens would end the text in EOS, which would end the reply before it began.
        ids = parts.tokenizer.encode(prompt["prompt"], add_special_tokens=False)
        check_tokenized(parts, ids, path)
        if ids[:1] not in (start_ids[:1], start_ids[1:]):
            ids = start_ids + ids
    if ids[:1] != start_ids[:1]:
        ids = start_ids[:1] + ids
    # `generate` forces the second start id only if the decoder has nothing but the first.
    inputs = TokenInputs(type="token", prompt_token_ids=start_ids if len(ids) == 1 else ids)
    return _fit_decoder(parts, inputs, side, path)


def _fit_decoder(
    parts: ModelParts, inputs: DecoderInputs, side: Side | None, path: str
) -> DecoderInputs:
    """Fit the decoder's side to the decoder's own limit. Truncation keeps its start ids."""
    ids = inputs["prompt_token_ids"]
    budget = Budget(parts.model.max_decoder_len, side, "the decoder's limit")
    if len(ids) <= budget.room:
        return inputs
    if inputs["type"] == "multimodal" or parts.encodes_audio:
        # Whisper's start token comes after its context, so neither end is safe to cut.
        raise budget.exceeded(len(ids), path, "shorten it")
    start_ids = parts.model.decoder_start_ids
    leading = len(start_ids) if tuple(ids[: len(start_ids)]) == start_ids else 1
    kept = take(ids, budget.kept(len(ids), path, leading))
    dropped = inputs.get("truncated_tokens", 0) + len(ids) - len(kept)
    return {**inputs, "prompt_token_ids": kept, "truncated_tokens": dropped}
