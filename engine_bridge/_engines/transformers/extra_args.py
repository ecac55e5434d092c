"""The checks of `SamplingParams.extra_args`."""

from collections.abc import Callable
from functools import partial
from typing import cast

from promptwire.engine_bridge._engines.transformers.capabilities import (
    EXTRA_ARGS,
    REFUSED_EXTRA_ARGS,
    ExtraArgs,
)
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import InputError, UnsupportedError, prompt_side
from promptwire.inputs._values import (
    check_bool,
    check_float,
    check_ids,
    check_int,
    check_keys,
    check_list,
    check_mapping,
    check_vocabulary,
    describe,
    suggestion,
)

_MAX_BEAMS = 256

_Check = Callable[[object, str], object]


def checked_extra_args(request: EngineRequest, vocab_size: int) -> ExtraArgs:
    """Check and normalise the request's `extra_args`, and drop those that are `None`."""
    checks = _checks(vocab_size)
    checked = {}
    for name, value in request.params.extra_args.items():
        if value is None:
            continue
        if name not in EXTRA_ARGS:
            reason = REFUSED_EXTRA_ARGS.get(name) or suggestion(name, EXTRA_ARGS)
            raise UnsupportedError(f"extra_args.{name} cannot be applied: {reason}")
        checked[name] = checks[name](value, f"extra_args.{name}")
    extra = cast(ExtraArgs, checked)
    _check_combinations(request, extra)
    return extra


def _check_combinations(request: EngineRequest, extra: ExtraArgs) -> None:
    beams = extra.get("num_beams", 1)
    if beams > 1 and request.count > beams:
        raise InputError(f"n is {request.count}, but extra_args.num_beams is only {beams}")
    if beams > 1 and request.params.structured_outputs is not None:
        raise UnsupportedError("structured_outputs cannot be combined with extra_args.num_beams")
    if "decoder_start_token_id" in extra and "decoder" not in request.inputs:
        raise UnsupportedError("extra_args.decoder_start_token_id needs an encoder-decoder model")
    source = prompt_side(request.inputs)
    if source["type"] == "embeds" or "encoder_prompt_token_ids" in source:
        for name, off in (("encoder_repetition_penalty", 1), ("encoder_no_repeat_ngram_size", 0)):
            if extra.get(name, off) != off:
                raise UnsupportedError(f"extra_args.{name} needs a prompt of text or ids")


def _checks(vocab_size: int) -> dict[str, _Check]:
    """For each key, a function that checks a value and returns it in normal form."""

    def ids(value: object, path: str) -> list[int]:
        checked = check_ids(value, path)
        check_vocabulary(checked, path, vocab_size)
        return checked

    def nonempty_ids(value: object, path: str) -> list[int]:
        checked = ids([value] if isinstance(value, int) else value, path)
        if not checked:
            raise InputError(f"{path} must not be empty")
        return checked

    def words(value: object, path: str) -> list[list[int]]:
        items = check_list(value, path, "lists of ids")
        return [
            nonempty_ids(check_list(item, f"{path}[{i}]", "ids"), f"{path}[{i}]")
            for i, item in enumerate(items)
        ]

    one_id = partial(check_int, high=vocab_size - 1)
    return {
        "bad_words_ids": words,
        "begin_suppress_tokens": ids,
        "decoder_start_token_id": one_id,
        "early_stopping": _early_stopping,
        "encoder_no_repeat_ngram_size": check_int,
        "encoder_repetition_penalty": partial(check_float, low=0, above=True),
        "epsilon_cutoff": _cutoff,
        "eta_cutoff": _cutoff,
        "exponential_decay_length_penalty": _decay,
        "forced_bos_token_id": one_id,
        "forced_eos_token_id": nonempty_ids,
        "length_penalty": partial(check_float, low=-10, high=10),
        "max_time": partial(check_float, low=0),
        "min_length": check_int,
        "no_repeat_ngram_size": check_int,
        "num_beams": partial(check_int, low=1, high=_MAX_BEAMS),
        "remove_invalid_values": check_bool,
        "renormalize_logits": check_bool,
        "repeat_last_n": check_int,
        "suppress_tokens": ids,
        "typical_p": partial(check_float, low=0, high=1, above=True),
        "use_cache": check_bool,
        "watermark": _watermark,
    }


def _early_stopping(value: object, path: str) -> object:
    if not (isinstance(value, bool) or (isinstance(value, str) and value == "never")):
        raise InputError(f"{path} must be True, False or 'never', not {describe(value)}")
    return value


def _cutoff(value: object, path: str) -> float:
    cutoff = check_float(value, path, 0, 1)
    if cutoff == 1:
        raise InputError(f"{path} is 1, but must be below 1")
    return cutoff


def _decay(value: object, path: str) -> tuple[int, float]:
    pair = check_list(value, path, "a start and a factor")
    if len(pair) != 2:
        raise InputError(f"{path} must hold a start and a factor, not {len(pair)} values")
    return check_int(pair[0], f"{path}[0]"), check_float(pair[1], f"{path}[1]", 0, above=True)


def _watermark(value: object, path: str) -> dict[str, object] | None:
    """The fields of a `WatermarkingConfig`, or `None` for no watermark."""
    if isinstance(value, bool):
        return {} if value else None
    checks: dict[str, _Check] = {
        "greenlist_ratio": lambda share, key: _cutoff(check_float(share, key, 0, above=True), key),
        "bias": partial(check_float, low=-100, high=100),
        "hashing_key": check_int,
        "seeding_scheme": _seeding_scheme,
        "context_width": partial(check_int, low=1),
    }
    fields = check_mapping(value, path)
    check_keys(fields, checks, path)
    return {name: checks[name](field, f"{path}.{name}") for name, field in fields.items()}


def _seeding_scheme(value: object, path: str) -> str:
    if not (isinstance(value, str) and value in ("lefthash", "selfhash")):
        raise InputError(f"{path} must be 'lefthash' or 'selfhash', not {describe(value)}")
    return value
