"""Loads a model's configs and tokenizer, and explains any failure to load them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from promptwire.inputs import InputError
from promptwire.inputs._values import check_dtype, check_name, describe
from promptwire.preprocess._model.info import ModelInfo, describe_model
from promptwire.preprocess._model.transformers_private import optional_file

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

_PLACEHOLDER_TOKENS = 2
_SMALL_VOCABULARY = 256


def load_model(
    model: "str | os.PathLike[str] | PreTrainedModel",
    tokenizer: "str | os.PathLike[str] | PreTrainedTokenizerBase | None",
    *,
    max_model_len: int | None,
    revision: str | None,
    trust_remote_code: bool,
    dtype: object,
) -> "tuple[ModelInfo, PreTrainedTokenizerBase]":
    """Load the `ModelInfo` and the tokenizer of a hub name, a folder or a loaded model."""
    dtype_name = None if dtype is None or check_dtype(dtype) == "auto" else check_dtype(dtype)
    loaded = None
    if isinstance(model, str | os.PathLike):
        from transformers import AutoConfig

        name = _checked_source(model, "model")
        with _explain_errors("model", name, revision):
            config = AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=trust_remote_code
            )
            generation_config = _generation_config(name, revision)
    elif hasattr(model, "config") and hasattr(model, "get_input_embeddings"):
        # A peft wrapper's own class says nothing about the task.
        unwrap = getattr(model, "get_base_model", None)
        loaded = unwrap() if unwrap else model
        name, config = loaded.name_or_path or "", loaded.config
        generation_config = getattr(loaded, "generation_config", None)
        dtype_name = dtype_name or str(loaded.dtype).removeprefix("torch.")
    else:
        raise InputError(
            "model must be a hub name, a folder or a loaded transformers model, "
            f"not {describe(model)}"
        )

    if tokenizer is None:
        if not name:
            raise InputError("this model was not loaded from a name or folder; pass tokenizer=")
        tokenizer = _load_tokenizer(name, revision, trust_remote_code)
    elif isinstance(tokenizer, str | os.PathLike):
        source = _checked_source(tokenizer, "tokenizer")
        tokenizer = _load_tokenizer(source, revision if source == name else None, trust_remote_code)
    elif not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise InputError(
            "tokenizer must be a hub name, a folder or a transformers tokenizer, "
            f"not {describe(tokenizer)}"
        )
    elif _vocabulary_size(tokenizer) <= _PLACEHOLDER_TOKENS:
        raise InputError("the tokenizer has no vocabulary; load it from a folder that has one")
    info = describe_model(name, config, generation_config, tokenizer, loaded, max_model_len)
    info = replace(info, revision=revision, trust_remote_code=trust_remote_code, dtype=dtype_name)
    return info, tokenizer


def chat_tokenizer(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """The tokenizer for chats. It is the same one, unless its chat format is not a template."""
    from promptwire.preprocess._model.tekken import tekken_chat_tokenizer

    return tekken_chat_tokenizer(tokenizer) or tokenizer


def _checked_source(value: str | os.PathLike[str], what: str) -> str:
    name = os.path.expanduser(check_name(os.fspath(value), what))
    if os.path.isfile(name):
        raise InputError(f"{what} {name!r} is a file; pass the folder that holds it")
    is_path = not isinstance(value, str) or os.path.isabs(name) or name.startswith(".")
    if is_path and not os.path.isdir(name):
        raise InputError(f"the {what} folder {name!r} does not exist")
    if what == "model" and os.path.isdir(name) and not os.path.isfile(f"{name}/config.json"):
        raise InputError(f"the model folder {name!r} has no config.json")
    return name


def _generation_config(name: str, revision: str | None) -> "GenerationConfig | None":
    from transformers import GenerationConfig

    path = optional_file(name, "generation_config.json", revision)
    return GenerationConfig.from_pretrained(os.path.dirname(path)) if path else None


def _load_tokenizer(name: str, revision: str | None, trust: bool) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    with _explain_errors("tokenizer", name, revision):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust
        )
    # With no vocabulary file, transformers builds the model type's tokenizer from a few defaults.
    files = tokenizer.vocab_files_names.values()
    size = _vocabulary_size(tokenizer)
    is_missing = (
        size < _SMALL_VOCABULARY
        and files
        and not any(optional_file(name, file, revision) for file in (*files, "tokenizer.json"))
    )
    if is_missing or size <= _PLACEHOLDER_TOKENS:
        raise InputError(
            f"{name!r} has no tokenizer files with a vocabulary, such as tokenizer.json; "
            "add them, or pass tokenizer="
        )
    return tokenizer


def _vocabulary_size(tokenizer: "PreTrainedTokenizerBase") -> int:
    """The number of ordinary tokens. The added ones can come from the settings alone."""
    added = getattr(tokenizer, "added_tokens_decoder", None)
    return len(tokenizer) - len(
        {*tokenizer.all_special_ids, *(added if isinstance(added, dict) else ())}
    )


@contextmanager
def _explain_errors(what: str, name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A broken file can raise anything, a bare Exception included.
        raise InputError(
            f"cannot load the {what} {name!r}: {_reason(error, name, revision)}"
        ) from error


def _reason(error: BaseException, name: str, revision: str | None) -> str:
    from huggingface_hub import errors

    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if caused_by(errors.GatedRepoError):
        return f"it is gated; ask for access at https://huggingface.co/{name}, then {log_in}"
    if caused_by(errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}"
    if caused_by(errors.HFValidationError):
        return "it is neither a folder nor a valid hub name"
    if caused_by(errors.RepositoryNotFoundError):
        return f"no folder or hub model has that name; if it is private, {log_in}"
    if statuses & {401, 403}:
        return (
            "the hub refused access; if it is gated or private, "
            f"ask for access at https://huggingface.co/{name}, then {log_in}"
        )
    if caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        return "it is not a folder or in the local cache, and the hub cannot be reached"
    if "trust_remote_code" in str(error):
        return "it needs to run its own code; pass trust_remote_code=True if you trust it"
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
