"""A session's context. Appending makes a new context, so forks can share the old one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from promptwire.inputs import (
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
from promptwire.inputs._checks import CheckedRequest, is_processed
from promptwire.preprocess._prepare.chat import SessionPosition
from promptwire.preprocess._prepare.embeddings import without_unused_rows
from promptwire.preprocess._prepare.encoder_decoder import decoder_only_error, is_pair
from promptwire.preprocess._prepare.pipeline import Pipeline, Prepared, prepare_decoder_only
from promptwire.preprocess._prepare.processed import recheck_content
from promptwire.preprocess._prepare.salt import with_salt
from promptwire.preprocess._prepare.truncation import Budget, Side, budget_for

if TYPE_CHECKING:
    from promptwire.preprocess._chat import ChatState


@dataclass(frozen=True)
class Context:
    """All of a session's input ids and sampled ids. Nothing in it is ever changed in place."""

    head: DecoderOnlyInputs | None = None
    """The inputs before `tail`."""
    cache_salt: str | None = None
    chat: "ChatState | None" = None
    tail: tuple[int, ...] = ()
    """The latest sampled ids. They are joined with the next chunk, so a turn copies `head` once."""

    @cached_property
    def inputs(self) -> DecoderOnlyInputs | None:
        """The whole context, or `None` if it is empty. The first reading may copy the ids."""
        if self.head is None or self.head["type"] == "multimodal" or not self.tail:
            return self.head
        return with_salt(_join_text(self.head, _token_inputs(self.tail)), self.cache_salt)

    @property
    def length(self) -> int:
        """The number of positions. It costs nothing, unlike `inputs`."""
        return 0 if self.head is None else len(ids_of(self.head)) + len(self.tail)

    @property
    def has_tensors(self) -> bool:
        return self.head is not None and "mm_kwargs" in self.head


def extend(
    pipeline: Pipeline,
    context: Context,
    checked: CheckedRequest,
    *,
    max_length: int | None = None,
    truncate: Side | None = None,
    limit: int | None = None,
    generate: bool = True,
    with_tensors: bool = True,
) -> tuple[Context, Prepared]:
    """Append a request of any kind. Return the new context, and the prepared chunk.

    `max_length` bounds the chunk, and `limit` bounds the whole context. `generate` says whether a
    reply follows the chunk. The other options are those of `Pipeline.prepare`.
    """
    _require_decoder_only(pipeline)
    limit = pipeline.model.max_model_len if limit is None else limit
    with pipeline.rollback_on_error():
        request, plugin = pipeline.run_plugin(checked, "")
        if is_pair(request):
            raise decoder_only_error("")
        if context.chat is not None and not context.chat.has_begun and "messages" not in request:
            context = _write_preamble(pipeline, context)
        before, budget = context.head, budget_for(limit, max_length, truncate, context.length)
        salt = _session_salt(context, request.get("cache_salt"))
        request = request.copy()
        if salt is not None:
            request["cache_salt"] = salt
        options = before.get("mm_processor_kwargs") if before else None
        if isinstance(options, dict) and not (is_processed(request) or "prompt_embeds" in request):
            request.setdefault("mm_processor_kwargs", options)

        end = SessionPosition(context.chat, before is None, generate)
        chunk, chat, state = prepare_decoder_only(pipeline, request, budget, "", with_tensors, end)
        if chat is None and context.chat is not None:
            # A chunk that is not a chat counts as text of the assistant.
            state = pipeline.chat.record_reply(context.chat, unexpanded_ids_of(chunk))
        elif context.chat is None and state is not None and context.inputs is not None:
            pipeline.chat.check_can_begin(state, ids_of(context.inputs))
        added = chunk
        if context.tail and chunk["type"] == "multimodal":
            before = context.inputs
        elif context.tail:
            added = join_inputs(pipeline, _token_inputs(context.tail), chunk, with_tensors)
        whole = with_salt(join_inputs(pipeline, before, added, with_tensors), salt)
        return Context(whole, salt, state), Prepared(chunk, chat, plugin)


def open_reply(pipeline: Pipeline, context: Context) -> Context:
    """The context ready to be sampled from: a chat that was prefilled gets a generation prompt."""
    if context.chat is None or context.chat.reply is not None or not context.chat.entries:
        return context
    return extend(pipeline, context, {"messages": []}, with_tensors=context.has_tensors)[0]


def append_reply(pipeline: Pipeline, context: Context, token_ids: Sequence[int]) -> Context:
    """Append sampled ids exactly as they are. A second call goes on with the same reply."""
    if not token_ids:
        return context
    head, salt = context.head, context.cache_salt
    state = context.chat and pipeline.chat.record_reply(context.chat, token_ids)
    if head is not None and head["type"] == "multimodal":
        _check_reply_has_no_placeholder(pipeline, token_ids)
    elif head is not None and "token_type_ids" not in head:
        return Context(head, salt, state, (*context.tail, *token_ids))
    joined = join_inputs(pipeline, head, _token_inputs(token_ids), context.has_tensors)
    return Context(with_salt(joined, salt), salt, state)


def slice_context(
    pipeline: Pipeline, context: Context, start: int, stop: int, with_tensors: bool
) -> DecoderOnlyInputs | None:
    """The inputs between two positions that cut no media item, or `None` if there are none."""
    if (inputs := context.inputs) is None or start == stop:
        return None
    if inputs["type"] == "multimodal":
        return pipeline.media.slice(inputs, start, stop, with_tensors)
    part = inputs.copy()
    if "prompt_token_ids" in part:
        part["prompt_token_ids"] = part["prompt_token_ids"][start:stop]
    if "token_type_ids" in part:
        part["token_type_ids"] = part["token_type_ids"][start:stop]
    if part["type"] == "token":
        return part
    part["prompt_embeds"] = part["prompt_embeds"][start:stop]
    return without_unused_rows(part)


def restore(
    pipeline: Pipeline,
    inputs: ProcessorInputs | None,
    cache_salt: str | None,
    chat: "ChatState | None",
    *,
    with_tensors: bool = True,
) -> Context:
    """Rebuild a saved session's context, after checking its inputs against the model."""
    _require_decoder_only(pipeline)
    if inputs is None:
        return Context(None, cache_salt, chat)
    if "encoder" in inputs:
        raise decoder_only_error("the session")
    if inputs.get("cache_salt", cache_salt) != cache_salt:
        raise InputError("the session's inputs have another cache_salt than the session")
    budget = Budget(pipeline.model.max_model_len, None)
    if (length := len(ids_of(inputs))) > budget.room:
        raise budget.exceeded(length, "the session", "load it with a larger max_model_len")
    salted = with_salt(inputs.copy(), cache_salt)
    return Context(recheck_content(pipeline, salted, "inputs", with_tensors), cache_salt, chat)


def _write_preamble(pipeline: Pipeline, context: Context) -> Context:
    """Render the system messages that outlasted all turns, for a chunk that is not a chat."""
    if context.chat is None or not context.chat.preamble:
        return Context(context.head, context.cache_salt)
    return extend(pipeline, context, {"messages": []}, generate=False)[0]


def _require_decoder_only(pipeline: Pipeline) -> None:
    if pipeline.model.is_encoder_decoder:
        raise UnsupportedError(
            "an encoder-decoder model cannot run a session, since its reply does not continue "
            "its prompt; send each prompt as a request of its own"
        )


def _check_reply_has_no_placeholder(pipeline: Pipeline, ids: Sequence[int]) -> None:
    """Engines locate media items by their placeholder ids, so an extra one would shift them."""
    if stray := pipeline.media.reserved_ids.intersection(ids):
        token = min(stray)
        text = pipeline.tokenizer.decode([token], skip_special_tokens=False)
        raise EngineError(
            f"the model sampled {text!r}, which stands for a media item and cannot stay in a "
            "session that has media; the turn was not kept, so run it again with "
            f"logit_bias={{{token}: -100}}"
        )


def _session_salt(context: Context, given: str | None) -> str | None:
    is_fixed = context.head is not None or context.cache_salt is not None
    if is_fixed and given not in (None, context.cache_salt):
        has = "another one" if context.cache_salt else "none"
        raise InputError(
            f"the prompt has a cache_salt, but the session has {has}; "
            "a session's salt is fixed by its first turn"
        )
    return context.cache_salt or given


def join_inputs(
    pipeline: Pipeline,
    first: DecoderOnlyInputs | None,
    second: DecoderOnlyInputs,
    with_tensors: bool,
) -> DecoderOnlyInputs:
    joined: DecoderOnlyInputs
    if first is None:
        joined = second.copy()
    elif first["type"] != second["type"] and "token_type_ids" in {*first, *second}:
        raise InputError("one session cannot hold both token_type_ids and embeddings or media")
    elif first["type"] != "multimodal" and second["type"] != "multimodal":
        joined = _join_text(first, second)
    elif first["type"] != "embeds" and second["type"] != "embeds":
        joined = pipeline.media.join(first, second, with_tensors=with_tensors).copy()
    else:
        raise InputError("one session cannot hold both embeddings and media")
    # The count of truncated tokens describes one chunk, and not the whole context.
    joined.pop("truncated_tokens", None)
    return joined


def _token_inputs(ids: Sequence[int]) -> TokenInputs:
    return {"type": "token", "prompt_token_ids": list(ids)}


def _join_text(
    first: TokenInputs | EmbedsInputs, second: TokenInputs | EmbedsInputs
) -> TokenInputs | EmbedsInputs:
    if first["type"] == "token" and second["type"] == "token":
        return _join_tokens(first, second)
    return _join_embeddings(first, second)


def _join_tokens(first: TokenInputs, second: TokenInputs) -> TokenInputs:
    old, new = first["prompt_token_ids"], second["prompt_token_ids"]
    joined: TokenInputs = {"type": "token", "prompt_token_ids": old + new}
    if "token_type_ids" in first or "token_type_ids" in second:
        # As in `generate`, ids that have no token type repeat the last type.
        types = first.get("token_type_ids") or [0] * len(old)
        joined["token_type_ids"] = types + (second.get("token_type_ids") or types[-1:] * len(new))
    return joined


def _join_embeddings(*chunks: TokenInputs | EmbedsInputs) -> EmbedsInputs:
    import torch

    like = next(chunk["prompt_embeds"] for chunk in chunks if chunk["type"] == "embeds")
    width = like.shape[1]
    rows = [
        c["prompt_embeds"] if c["type"] == "embeds" else like.new_zeros(len(ids_of(c)), width)
        for c in chunks
    ]
    joined: EmbedsInputs = {"type": "embeds", "prompt_embeds": torch.cat(rows)}
    if any("prompt_token_ids" in chunk for chunk in chunks):
        joined["prompt_token_ids"] = [token for chunk in chunks for token in ids_of(chunk)]
    return joined
