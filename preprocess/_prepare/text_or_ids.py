"""Text prompts and token id prompts, with or without media."""

from collections.abc import Sequence

from promptwire.inputs import DecoderOnlyInputs, InputError, MultiModalInputs, TokenInputs
from promptwire.inputs._checks import CheckedText, CheckedTokens
from promptwire.inputs._values import check_vocabulary, join_path
from promptwire.preprocess._prepare.parts import ModelParts
from promptwire.preprocess._prepare.salt import with_salt
from promptwire.preprocess._prepare.truncation import Budget, fit_to_budget, spans_to_keep, take
from promptwire.preprocess._tokenize import as_list


def prepare_tokens(
    parts: ModelParts,
    prompt: CheckedText | CheckedTokens,
    budget: Budget,
    path: str,
    with_tensors: bool,
    continuation: bool = False,
) -> DecoderOnlyInputs:
    """Tokenize, expand media placeholders and truncate. A `continuation` follows other ids."""
    if "prompt_token_ids" in prompt:
        ids: Sequence[int] = given_ids(parts, prompt, path)
    else:
        text = prompt["prompt"]
        ids = parts.tokenizer.encode_compact(text, continuation=continuation, room=budget.room)
        check_tokenized(parts, ids, path)
    if not ids:
        raise empty_error(path)
    if len(ids) > budget.room and not _has_media(prompt) and "token_type_ids" not in prompt:
        # Truncate first, so that a huge text's ids never become a list.
        parts.check_no_placeholders(ids, path)
        kept = take(ids, spans_to_keep(parts, ids, budget, path))
        cut: TokenInputs = {"type": "token", "prompt_token_ids": kept}
        cut["truncated_tokens"] = len(ids) - len(kept)
        return with_salt(cut, prompt.get("cache_salt"))
    inputs = build_inputs(parts, prompt, as_list(ids), path, with_tensors, budget.room)
    return fit_to_budget(parts, inputs, budget, path, with_tensors)


def build_inputs(
    parts: ModelParts,
    prompt: CheckedText | CheckedTokens,
    ids: list[int],
    path: str,
    with_tensors: bool,
    room: int | None = None,
) -> TokenInputs | MultiModalInputs:
    """Combine a prompt's ids with its media, token types and salt.

    The length is not checked, but inputs longer than `room` or the model's limit get no tensors.
    """
    if not _has_media(prompt):
        if "media_io_kwargs" in prompt:
            from promptwire.preprocess._media import read_io_options

            read_io_options(prompt, path)
        parts.check_no_placeholders(ids, path)
        inputs: TokenInputs = {"type": "token", "prompt_token_ids": ids}
        if "token_type_ids" in prompt:
            inputs["token_type_ids"] = prompt["token_type_ids"]
        return with_salt(inputs, prompt.get("cache_salt"))
    if "token_type_ids" in prompt:
        raise InputError(
            f"{join_path(path, 'token_type_ids')} cannot go with media, "
            "since the placeholders expand to more positions than it has"
        )
    room = parts.model.max_model_len if room is None else room
    return parts.media.expand(ids, prompt, path=path, with_tensors=with_tensors, room=room)


def given_ids(parts: ModelParts, prompt: CheckedTokens, path: str) -> list[int]:
    """The prompt's ids, after checking them and their token types against the model."""
    ids = prompt["prompt_token_ids"]
    check_vocabulary(ids, join_path(path, "prompt_token_ids"), parts.model.vocab_size)
    check_token_types(parts, prompt.get("token_type_ids"), path)
    return ids


def check_tokenized(parts: ModelParts, ids: Sequence[int], path: str) -> None:
    """Refuse tokenized text that has an id beyond the model's embedding table."""
    vocab_size = parts.model.vocab_size
    if parts.tokenizer.size > vocab_size and (largest := max(ids, default=0)) >= vocab_size:
        token = parts.tokenizer.decode([largest], skip_special_tokens=False)
        raise InputError(
            f"{path or 'the prompt'} has the token {token!r}, whose id is {largest}, "
            f"but this model's ids run from 0 to {vocab_size - 1}"
        )


def check_token_types(parts: ModelParts, types: Sequence[int] | None, path: str) -> None:
    if not types:
        return
    # GPT-2 has no embedding table for token types, and looks them up in the one for tokens.
    count = getattr(parts.model.config, "type_vocab_size", None) or parts.model.vocab_size
    if (largest := max(types)) >= count:
        raise InputError(
            f"{join_path(path, 'token_type_ids')}[{types.index(largest)}] is {largest}, "
            f"but this model's token types run from 0 to {count - 1}"
        )


def empty_error(path: str) -> InputError:
    return InputError(f"{path or 'the prompt'} has no tokens; a prompt needs at least one")


def _has_media(prompt: CheckedText | CheckedTokens) -> bool:
    return "multi_modal_data" in prompt or "multi_modal_uuids" in prompt
