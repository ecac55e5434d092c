"""One prompt of text, ids, embeddings or chat to inputs that fit their budget."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from promptwire.inputs import (
    EMBEDDING_ID,
    ChatPrompt,
    DecoderOnlyInputs,
    EmbedsInputs,
    InputError,
    MultiModalInputs,
    TokenInputs,
    ids_of,
)
from promptwire.inputs._values import check_vocabulary, join_path
from promptwire.preprocess._prepare.embeddings import model_embeddings
from promptwire.preprocess._prepare.truncation import Budget, take
from promptwire.preprocess._tokenize import as_list

if TYPE_CHECKING:
    from promptwire.preprocess._prepare.pipeline import Pipeline

_Inputs = TypeVar("_Inputs", bound=DecoderOnlyInputs)


def prepare_singleton(
    pipeline: "Pipeline",
    prompt: Mapping[str, Any],
    budget: Budget,
    path: str,
    with_tensors: bool,
    *,
    continuation: bool = False,
) -> DecoderOnlyInputs:
    """Inputs from a checked text, ids or embeddings prompt."""
    if "prompt_embeds" in prompt:
        rows = model_embeddings(prompt["prompt_embeds"], pipeline.model, path)
        embeds: EmbedsInputs = {"type": "embeds", "prompt_embeds": rows}
        return fit(pipeline, with_salt(embeds, prompt.get("cache_salt")), budget, path)

    ids = prompt_ids(pipeline, prompt, path, continuation=continuation, room=budget.room)
    if not ids:
        raise no_tokens(path)
    if len(ids) > budget.room and not _has_media(prompt) and "token_type_ids" not in prompt:
        # Cut first, so that a huge text's ids never become a list.
        pipeline.check_no_placeholders(ids, path)
        kept = take(ids, _kept(pipeline, ids, budget, path))
        cut: TokenInputs = {"type": "token", "prompt_token_ids": kept}
        cut["truncated_tokens"] = len(ids) - len(kept)
        return with_salt(cut, prompt.get("cache_salt"))
    return fit(pipeline, expand(pipeline, prompt, as_list(ids), path, with_tensors), budget, path)


def prompt_ids(
    pipeline: "Pipeline",
    prompt: Mapping[str, Any],
    path: str,
    *,
    add_special_tokens: bool = True,
    continuation: bool = False,
    room: int = 0,
) -> Sequence[int]:
    """The ids that a prompt gives or its text becomes, each with a row in the model's table."""
    if "prompt_token_ids" in prompt:
        ids: Sequence[int] = prompt["prompt_token_ids"]
        check_vocabulary(ids, join_path(path, "prompt_token_ids"), pipeline.model.vocab_size)
        check_token_types(pipeline, prompt.get("token_type_ids"), path)
        return ids
    ids = pipeline.tokenizer.encode_compact(
        prompt["prompt"],
        add_special_tokens=add_special_tokens,
        continuation=continuation,
        room=room,
    )
    check_tokenized(pipeline, ids, path)
    return ids


def check_tokenized(pipeline: "Pipeline", ids: Sequence[int], path: str) -> None:
    """Refuse text that spells a token which the tokenizer has and the model lacks."""
    vocab_size = pipeline.model.vocab_size
    if pipeline.tokenizer.size > vocab_size and (largest := max(ids, default=0)) >= vocab_size:
        token = pipeline.tokenizer.decode([largest], skip_special_tokens=False)
        raise InputError(
            f"{path or 'the prompt'} has the token {token!r}, whose id is {largest}, "
            f"but this model's ids run from 0 to {vocab_size - 1}"
        )


def check_token_types(pipeline: "Pipeline", types: Sequence[int] | None, path: str) -> None:
    if not types:
        return
    # GPT-2 has no table of types, and looks them up in its table of tokens.
    count = getattr(pipeline.model.config, "type_vocab_size", None) or pipeline.model.vocab_size
    if (largest := max(types)) >= count:
        raise InputError(
            f"{join_path(path, 'token_type_ids')}[{types.index(largest)}] is {largest}, "
            f"but this model's token types run from 0 to {count - 1}"
        )


def no_tokens(path: str) -> InputError:
    return InputError(f"{path or 'the prompt'} has no tokens; a prompt needs at least one")


def expand(
    pipeline: "Pipeline", prompt: Mapping[str, Any], ids: list[int], path: str, with_tensors: bool
) -> TokenInputs | MultiModalInputs:
    """Inputs of any length from a prompt's ids and the rest of its keys."""
    salt = prompt.get("cache_salt")
    if not _has_media(prompt):
        pipeline.check_no_placeholders(ids, path)
        inputs: TokenInputs = {"type": "token", "prompt_token_ids": ids}
        if "token_type_ids" in prompt:
            inputs["token_type_ids"] = prompt["token_type_ids"]
        return with_salt(inputs, salt)
    if "token_type_ids" in prompt:
        raise InputError(
            f"{join_path(path, 'token_type_ids')} cannot go with media, "
            "since the placeholders expand to more positions than it has"
        )
    expanded = pipeline.media.expand(
        ids,
        prompt.get("multi_modal_data"),
        prompt.get("multi_modal_uuids"),
        prompt.get("mm_processor_kwargs"),
        salt,
        path=path,
        with_tensors=with_tensors,
    )
    return with_salt(expanded, salt)


def fit(
    pipeline: "Pipeline", inputs: DecoderOnlyInputs, budget: Budget, path: str
) -> DecoderOnlyInputs:
    """The same inputs if they fit, or else new ones that are cut to the budget."""
    ids = ids_of(inputs)
    if len(ids) <= budget.room:
        return inputs
    spans = _kept(pipeline, ids, budget, path)
    cut: dict[str, Any] = dict(inputs)
    if inputs["type"] == "multimodal":
        cut = dict(pipeline.media.truncate(inputs, spans))
    else:
        for key in ("prompt_token_ids", "token_type_ids"):
            if key in cut:
                cut[key] = take(cut[key], spans)
    if inputs["type"] == "embeds":
        cut["prompt_embeds"] = inputs["prompt_embeds"][[i for span in spans for i in span]]
        if EMBEDDING_ID not in cut.get("prompt_token_ids", [EMBEDDING_ID]):
            del cut["prompt_embeds"]
            cut["type"] = "token"
    dropped = len(ids) - sum(map(len, spans))
    cut["truncated_tokens"] = inputs.get("truncated_tokens", 0) + dropped
    return cut  # type: ignore[return-value]  # It has the keys of the type that it names.


def prepare_chat(
    pipeline: "Pipeline",
    chat: ChatPrompt,
    budget: Budget,
    path: str,
    with_tensors: bool,
    render: Callable[[ChatPrompt], Mapping[str, Any]] | None = None,
    *,
    continuation: bool = False,
) -> tuple[TokenInputs | MultiModalInputs, ChatPrompt]:
    """A chat's inputs, and the chat that they are of: with truncation, its oldest turns go.

    Only a `continuation` may have no tokens, as a template can hold its messages back for a turn.
    """

    def build(candidate: ChatPrompt, with_pixels: bool) -> TokenInputs | MultiModalInputs:
        prompt = render(candidate) if render else pipeline.chat.render(candidate, path)
        ids: Any = prompt["prompt_token_ids"]
        check_tokenized(pipeline, ids, path)
        return expand(pipeline, prompt, ids, path, with_pixels)

    def length_of(candidate: ChatPrompt) -> int:
        return len(build(candidate, False)["prompt_token_ids"])

    # Pixels wait until it is known which turns stay.
    whole = build(chat, with_tensors and budget.side is None)
    length = len(whole["prompt_token_ids"])
    if not length and not continuation:
        raise no_tokens(path)
    if length <= budget.room:
        lacks_tensors = with_tensors and whole["type"] == "multimodal" and "mm_kwargs" not in whole
        return build(chat, True) if lacks_tensors else whole, chat
    if budget.side is None:
        raise budget.exceeded(length, path, 'pass truncate="left" to drop its oldest turns')

    shorter = pipeline.chat.shortenings(chat)
    shortest = length_of(shorter[len(shorter) - 1]) if shorter else length
    if shortest > budget.room:
        raise budget.exceeded(
            shortest, path, "that is its system message and last turn alone, which are never cut"
        )
    chosen = shorter[_first_fit(len(shorter), lambda i: length_of(shorter[i]) <= budget.room)]
    inputs = build(chosen, with_tensors)
    if not inputs["prompt_token_ids"]:
        raise budget.exceeded(length, path, "without its oldest turns it has no tokens")
    inputs["truncated_tokens"] = length - len(inputs["prompt_token_ids"])
    return inputs, chosen


def with_salt(inputs: _Inputs, salt: str | None) -> _Inputs:
    """The same dict, with the salt if there is one."""
    if salt is not None:
        inputs["cache_salt"] = salt
    return inputs


def _first_fit(count: int, fits: Callable[[int], bool]) -> int:
    """The first index that fits, where the last one does.

    It gallops from the end, so that the work depends on what stays and not on what goes.
    """
    good, step = count - 1, 1
    while good - step >= 0 and fits(good - step):
        good, step = good - step, step * 2
    bad = max(good - step, -1)
    while good - bad > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if fits(middle) else (good, middle)
    return good


def _has_media(prompt: Mapping[str, Any]) -> bool:
    return "multi_modal_data" in prompt or "multi_modal_uuids" in prompt


def _kept(pipeline: "Pipeline", ids: Sequence[int], budget: Budget, path: str) -> list[range]:
    leading, trailing = pipeline.tokenizer.leading, pipeline.tokenizer.trailing
    has_leading = list(ids[: len(leading)]) == leading
    has_trailing = list(ids[len(ids) - len(trailing) :]) == trailing
    return budget.kept(len(ids), path, len(leading) * has_leading, len(trailing) * has_trailing)
