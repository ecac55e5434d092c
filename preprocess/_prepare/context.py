"""A session's context. It only grows, and each step makes a new one, so forks can share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from promptwire.inputs import (
    ChatPrompt,
    DecoderOnlyInputs,
    EmbedsInputs,
    EngineError,
    InputError,
    ProcessorInputs,
    TokenInputs,
    UnsupportedError,
    ids_of,
    unexpanded_ids_of,
)
from promptwire.inputs._checks import CheckedPrompt, is_processed
from promptwire.inputs._system import Tensor
from promptwire.preprocess._prepare.pipeline import Checked, Pipeline, Prepared
from promptwire.preprocess._prepare.recheck import for_model, recheck_singleton
from promptwire.preprocess._prepare.singleton import prepare_chat, prepare_singleton, with_salt
from promptwire.preprocess._prepare.truncation import Budget, Side, budget_for

if TYPE_CHECKING:
    from promptwire.preprocess._chat import ChatState


@dataclass(frozen=True)
class Context:
    """Every input and sampled id so far. No part of it is ever changed in place."""

    inputs: DecoderOnlyInputs | None = None
    cache_salt: str | None = None
    chat: "ChatState | None" = None


def extend(
    pipeline: Pipeline,
    context: Context,
    checked: Checked,
    *,
    max_length: int | None = None,
    truncate: Side | None = None,
    limit: int | None = None,
    generate: bool = True,
    with_tensors: bool = True,
) -> tuple[Context, Prepared]:
    """Add a chunk of any kind. `max_length` bounds the chunk, and `limit` the whole context."""
    _require_decoder_only(pipeline)
    used = len(ids_of(context.inputs)) if context.inputs else 0
    limit = pipeline.model.max_model_len if limit is None else limit
    budget = budget_for(limit, max_length, truncate, used)
    with pipeline.rollback_on_error():
        return _extend(pipeline, context, checked, budget, generate, with_tensors)


def _extend(
    pipeline: Pipeline,
    context: Context,
    checked: Checked,
    budget: Budget,
    generate: bool,
    with_tensors: bool,
) -> tuple[Context, Prepared]:
    before, plugin = context.inputs, None
    if not is_processed(checked):
        checked, plugin = pipeline.resolve(cast(CheckedPrompt, checked), "")
    if "encoder" in checked or "encoder_prompt" in checked:
        raise pipeline.no_encoder("")
    salt = _one_salt(context, cast("str | None", checked.get("cache_salt")))
    chunk: Any = {**checked, "cache_salt": salt} if salt else checked

    chat_prompt, state = None, context.chat
    inputs: DecoderOnlyInputs
    if is_processed(chunk):
        inputs = recheck_singleton(pipeline, chunk, budget, "", with_tensors)
    elif "messages" in chunk:
        chat = cast(ChatPrompt, _with_media_options(chunk, before))
        inputs, chat_prompt, state = _chat_chunk(
            pipeline, context, chat, budget, generate, with_tensors
        )
    else:
        prompt = _with_media_options(chunk, before)
        inputs = prepare_singleton(
            pipeline, prompt, budget, "", with_tensors, continuation=bool(before)
        )
    if chat_prompt is None and state is not None:
        state = pipeline.chat.record_raw(state, unexpanded_ids_of(inputs))

    whole = with_salt(_join(pipeline, before, inputs, with_tensors), salt)
    prepared = Prepared(inputs, chat_prompt is not None, chat_prompt, plugin)
    return Context(whole, salt, state), prepared


def append_reply(pipeline: Pipeline, context: Context, token_ids: Sequence[int]) -> Context:
    """Add the ids that were sampled, as they are."""
    ids = list(token_ids)
    before = context.inputs
    if before is not None and before["type"] == "multimodal":
        _check_reply_has_no_placeholder(pipeline, ids)
    state = None if context.chat is None else pipeline.chat.record_reply(context.chat, ids)
    if ids:
        with_tensors = before is not None and "mm_kwargs" in before
        joined = _join(pipeline, before, {"type": "token", "prompt_token_ids": ids}, with_tensors)
        before = with_salt(joined, context.cache_salt)
    return Context(before, context.cache_salt, state)


def restore(
    pipeline: Pipeline,
    inputs: ProcessorInputs | None,
    cache_salt: str | None,
    chat: "ChatState | None",
    *,
    with_tensors: bool = True,
) -> Context:
    """The context of a saved session, from its checked inputs."""
    _require_decoder_only(pipeline)
    if inputs is None:
        return Context(None, cache_salt, chat)
    if "encoder" in inputs:
        raise pipeline.no_encoder("the session")
    if inputs.get("cache_salt", cache_salt) != cache_salt:
        raise InputError("the session's inputs have another cache_salt than the session")
    budget = Budget(pipeline.model.max_model_len, None)
    if (length := len(ids_of(inputs))) > budget.room:
        raise budget.exceeded(length, "the session", "load it with a larger max_model_len")
    salted = with_salt(inputs.copy(), cache_salt)
    return Context(for_model(pipeline, salted, "inputs", with_tensors), cache_salt, chat)


def _require_decoder_only(pipeline: Pipeline) -> None:
    if pipeline.model.is_encoder_decoder:
        raise UnsupportedError(
            "an encoder-decoder model cannot run a session, since its reply does not continue "
            "its prompt; send each prompt as a request of its own"
        )


def _check_reply_has_no_placeholder(pipeline: Pipeline, ids: list[int]) -> None:
    """Models and engines find an item's place by these ids, so one more would misplace it."""
    if stray := pipeline.media.reserved_ids.intersection(ids):
        token = min(stray)
        text = pipeline.tokenizer.decode([token], skip_special_tokens=False)
        raise EngineError(
            f"the model sampled {text!r}, which stands for a media item and cannot stay in a "
            "session that has media; the turn was not kept, so run it again with "
            f"logit_bias={{{token}: -100}}"
        )


def _one_salt(context: Context, given: str | None) -> str | None:
    is_fixed = context.inputs is not None or context.cache_salt is not None
    if is_fixed and given not in (None, context.cache_salt):
        has = "another one" if context.cache_salt else "none"
        raise InputError(
            f"the prompt has a cache_salt, but the session has {has}; "
            "a session's salt is fixed by its first turn"
        )
    return context.cache_salt or given


def _with_media_options(
    prompt: Mapping[str, Any], before: DecoderOnlyInputs | None
) -> Mapping[str, Any]:
    """The prompt with the session's `mm_processor_kwargs`, unless it has its own."""
    if before is not None and before["type"] == "multimodal" and "mm_processor_kwargs" in before:
        return {"mm_processor_kwargs": before["mm_processor_kwargs"], **prompt}
    return prompt


def _chat_chunk(
    pipeline: Pipeline,
    context: Context,
    chat: ChatPrompt,
    budget: Budget,
    generate: bool,
    with_tensors: bool,
) -> "tuple[DecoderOnlyInputs, ChatPrompt, ChatState]":
    states: list[ChatState] = []

    def render(candidate: ChatPrompt) -> Mapping[str, Any]:
        prompt, state = pipeline.chat.extend(
            context.chat, candidate, generate=generate, first=context.inputs is None
        )
        states.append(state)
        return prompt

    # The chat that `prepare_chat` chooses is the last one that it renders.
    inputs, chosen = prepare_chat(
        pipeline, chat, budget, "", with_tensors, render, continuation=context.inputs is not None
    )
    return inputs, chosen, states[-1]


def _join(
    pipeline: Pipeline,
    first: DecoderOnlyInputs | None,
    second: DecoderOnlyInputs,
    with_tensors: bool,
) -> DecoderOnlyInputs:
    joined: DecoderOnlyInputs
    if first is None:
        joined = second.copy()
    elif first["type"] == "token" and second["type"] == "token":
        joined = _join_tokens(first, second)
    elif "token_type_ids" in first or "token_type_ids" in second:
        raise InputError("one session cannot hold both token_type_ids and embeddings or media")
    elif first["type"] != "embeds" and second["type"] != "embeds":
        joined = pipeline.media.join(first, second, with_tensors=with_tensors).copy()
    elif first["type"] != "multimodal" and second["type"] != "multimodal":
        joined = _join_embeddings(first, second)
    else:
        raise InputError("one session cannot hold both embeddings and media")
    # What was cut is a fact about one chunk.
    joined.pop("truncated_tokens", None)
    return joined


def _join_tokens(first: TokenInputs, second: TokenInputs) -> TokenInputs:
    old, new = first["prompt_token_ids"], second["prompt_token_ids"]
    joined: TokenInputs = {"type": "token", "prompt_token_ids": old + new}
    if "token_type_ids" in first or "token_type_ids" in second:
        # As in `generate`, ids with no type of their own go on with the last one.
        types = first.get("token_type_ids") or [0] * len(old)
        joined["token_type_ids"] = types + (second.get("token_type_ids") or types[-1:] * len(new))
    return joined


def _join_embeddings(*parts: TokenInputs | EmbedsInputs) -> EmbedsInputs:
    import torch

    like = next(part["prompt_embeds"] for part in parts if part["type"] == "embeds")

    def rows(part: TokenInputs | EmbedsInputs) -> Tensor:
        if part["type"] == "embeds":
            return part["prompt_embeds"]
        return like.new_zeros(len(part["prompt_token_ids"]), like.shape[1])

    joined: EmbedsInputs = {"type": "embeds", "prompt_embeds": torch.cat([*map(rows, parts)])}
    if any("prompt_token_ids" in part for part in parts):
        joined["prompt_token_ids"] = [token for part in parts for token in ids_of(part)]
    return joined
