"""Sampling parameters. Every field means the same on every engine."""

from __future__ import annotations

import copy
import dataclasses
import json as _json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import check_keys, checks_keywords, describe
from promptwire.inputs._values import (
    check_bool,
    check_float,
    check_ids,
    check_int,
    check_list,
    check_mapping,
    check_name,
    check_options,
    check_text,
    copy_tree,
)

_K = TypeVar("_K")
_V = TypeVar("_V")

MAX_N = 1024
MAX_SEED = 2**64 - 1


class _FrozenDict(Mapping[_K, _V]):
    """A read-only mapping that can be hashed and pickled, unlike `MappingProxyType`."""

    def __init__(self, items: Mapping[_K, _V]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: _K) -> _V:
        return self._items[key]

    def __iter__(self) -> Iterator[_K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items))

    def __repr__(self) -> str:
        return repr(self._items)


@checks_keywords
@dataclasses.dataclass(frozen=True, init=False)
class StructuredOutputs:
    """A constraint on the text of a reply. Give exactly one of the arguments.

    Args:
        json: A JSON schema that the reply must follow, as a dict or as JSON text.
        regex: A regular expression that the whole reply must match.
        choice: Strings, of which the reply must be one.

    Raises:
        InputError: None or several of the arguments are given, or the given one is malformed.
    """

    json: str | None
    """The schema, as JSON text."""
    regex: str | None
    choice: tuple[str, ...] | None

    def __init__(
        self,
        *,
        json: Mapping[str, object] | str | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
    ) -> None:
        if sum(value is not None for value in (json, regex, choice)) != 1:
            raise InputError("structured_outputs needs exactly one of json, regex and choice")
        if choice is not None:
            choice = _strings(check_list(choice, "choice", "strings"), "structured_outputs.choice")
            if not choice:
                raise InputError("structured_outputs.choice must not be empty")
        vars(self).update(
            json=None if json is None else _schema_text(json),
            regex=None if regex is None else check_name(regex, "structured_outputs.regex"),
            choice=choice,
        )


@partial(checks_keywords, noun="sampling parameter")
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class SamplingParams:
    """Sampling parameters, under vLLM's names. They are immutable, and checked on creation.

    The defaults leave the model's distribution as it is, and the model's own generation config
    changes none of them.

    Args:
        n: How many replies to generate, up to 1,024.
        max_tokens: The most tokens in a reply. `None` runs to the end of the context.
        min_tokens: How many tokens to generate before the reply may stop.
        temperature: What the logits are divided by. 0 is greedy decoding.
        top_p: Keep the likeliest tokens whose probabilities add up to this, above 0 and up to 1.
        top_k: Keep this many of the likeliest tokens. 0, -1 and `None` keep all.
        min_p: Drop tokens whose probability is below this fraction of the highest.
        seed: Makes sampling repeatable on one engine.
        repetition_penalty: Above 1, discourages the tokens of the prompt and of the reply.
        presence_penalty: Subtracted from the logit of each token in the reply, from -2 to 2.
        frequency_penalty: The same, but once for each occurrence in the reply.
        stop: A string, or several, that end the reply.
        stop_token_ids: Token ids that end the reply.
        ignore_eos: Whether to continue after the model's end-of-sequence token.
        include_stop_str_in_output: Whether the text keeps the stop string that ended it.
        skip_special_tokens: Whether special tokens are left out of the text.
        logit_bias: For a token id, a number from -100 to 100 that is added to its logit.
        bad_words: Words that must not be generated.
        allowed_token_ids: The only ids that may be sampled. An end token counts as any other.
        logprobs: 0 reports each sampled id's logprob, and `k` the `k` likeliest ids as well.
        prompt_logprobs: The same, for the tokens of the prompt.
        structured_outputs: A `StructuredOutputs`, or its arguments as a dict.
        lora_adapter: A LoRA adapter's folder or hub name, or its name on a server.
        extra_args: Parameters that only one engine knows.

    Raises:
        InputError: A name is unknown, or a value has the wrong type or is out of range.

    >>> SamplingParams(temperature=0, stop="\\n").replace(max_tokens=8)
    SamplingParams(max_tokens=8, temperature=0.0, stop=('\\n',))
    """

    n: int
    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    stop: tuple[str, ...]
    stop_token_ids: tuple[int, ...]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    logit_bias: Mapping[int, float]
    bad_words: tuple[str, ...]
    logprobs: int | None
    prompt_logprobs: int | None
    structured_outputs: StructuredOutputs | None
    lora_adapter: str | None
    extra_args: Mapping[str, Any]
    # A field that older pickles lack needs a default here.
    allowed_token_ids: tuple[int, ...] | None = None

    def __init__(
        self,
        *,
        n: int = 1,
        max_tokens: int | None = 256,
        min_tokens: int = 0,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        ignore_eos: bool = False,
        include_stop_str_in_output: bool = False,
        skip_special_tokens: bool = True,
        logit_bias: Mapping[int, float] | None = None,
        bad_words: Sequence[str] | None = None,
        allowed_token_ids: Sequence[int] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        structured_outputs: StructuredOutputs | Mapping[str, object] | None = None,
        lora_adapter: str | None = None,
        extra_args: Mapping[str, object] | None = None,
    ) -> None:
        vars(self).update(
            n=check_int(n, "n", 1, MAX_N),
            max_tokens=_optional_count(max_tokens, "max_tokens"),
            min_tokens=check_int(min_tokens, "min_tokens"),
            temperature=check_float(temperature, "temperature", 0),
            top_p=check_float(top_p, "top_p", 0, 1, above=True),
            # vLLM's users write -1 for "off".
            top_k=0 if top_k is None else max(0, check_int(top_k, "top_k", -1)),
            min_p=check_float(min_p, "min_p", 0, 1),
            seed=None if seed is None else check_int(seed, "seed", -(2**63), MAX_SEED),
            repetition_penalty=check_float(repetition_penalty, "repetition_penalty", 0, above=True),
            presence_penalty=check_float(presence_penalty, "presence_penalty", -2, 2),
            frequency_penalty=check_float(frequency_penalty, "frequency_penalty", -2, 2),
            stop=(check_name(stop, "stop"),) if isinstance(stop, str) else _strings(stop, "stop"),
            stop_token_ids=(
                () if stop_token_ids is None else tuple(check_ids(stop_token_ids, "stop_token_ids"))
            ),
            ignore_eos=check_bool(ignore_eos, "ignore_eos"),
            include_stop_str_in_output=check_bool(
                include_stop_str_in_output, "include_stop_str_in_output"
            ),
            skip_special_tokens=check_bool(skip_special_tokens, "skip_special_tokens"),
            logit_bias=_logit_bias(logit_bias),
            bad_words=_strings(bad_words, "bad_words"),
            allowed_token_ids=_allowed_ids(allowed_token_ids),
            logprobs=_optional_count(logprobs, "logprobs"),
            prompt_logprobs=_optional_count(prompt_logprobs, "prompt_logprobs"),
            structured_outputs=_structured_outputs(structured_outputs),
            lora_adapter=None if lora_adapter is None else check_name(lora_adapter, "lora_adapter"),
            extra_args=_FrozenDict(
                {} if extra_args is None else check_options(extra_args, "extra_args")
            ),
        )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens is {min_tokens}, but max_tokens is only {max_tokens}")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: The new values, under the names of the constructor's arguments.

        Raises:
            InputError: A name is unknown, or a value is invalid.
        """
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in changed_fields(self).items())
        return f"SamplingParams({fields})"


def changed_fields(params: SamplingParams) -> dict[str, object]:
    """The fields that differ from their defaults."""
    defaults = vars(DEFAULT_PARAMS)
    return {name: value for name, value in vars(params).items() if value != defaults[name]}


def unchecked_copy(params: SamplingParams, **changes: object) -> SamplingParams:
    """`params.replace` for values in their stored form, without checking the others again."""
    changed = copy.copy(params)
    vars(changed).update(changes)
    return changed


def _optional_count(value: object, path: str) -> int | None:
    return None if value is None else check_int(value, path)


def _strings(value: object, path: str) -> tuple[str, ...]:
    items = () if value is None else check_list(value, path, "strings")
    return tuple(check_name(item, f"{path}[{i}]") for i, item in enumerate(items))


def _allowed_ids(value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    if ids := check_ids(value, "allowed_token_ids"):
        return tuple(ids)
    raise InputError("allowed_token_ids must not be empty; None allows every id")


def _logit_bias(value: object) -> Mapping[int, float]:
    biases = {}
    for key, bias in ({} if value is None else check_mapping(value, "logit_bias")).items():
        token = check_int(key, "a key of logit_bias")
        biases[token] = check_float(bias, f"logit_bias[{token}]", -100, 100)
    return _FrozenDict(biases)


def _structured_outputs(value: object) -> StructuredOutputs | None:
    if value is None or isinstance(value, StructuredOutputs):
        return value
    fields = check_mapping(value, "structured_outputs")
    check_keys(fields, ("json", "regex", "choice"), "structured_outputs")
    return StructuredOutputs(**fields)


def _schema_text(schema: object) -> str:
    path = "structured_outputs.json"
    if isinstance(schema, str):
        text = check_text(schema, path)
        try:
            # Unlike our own formats, a schema may repeat a key, as vLLM allows.
            schema = _json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON: {error}") from None
    tree = copy_tree(schema, path)
    try:
        text = _json.dumps(tree, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} must be a JSON schema object, not {describe(tree)}")
    return text


DEFAULT_PARAMS = SamplingParams()
