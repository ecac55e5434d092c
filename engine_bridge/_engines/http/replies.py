"""Typed access to a server's JSON. Anything unexpected raises `MalformedReplyError`."""

import json
import math
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

from promptwire.engine_bridge._engines.http.errors import MalformedReplyError

Json: TypeAlias = dict[str, Any]

_T = TypeVar("_T")


def parse_object(data: bytes) -> Json:
    try:
        value = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        raise MalformedReplyError("it is not JSON") from None
    if not isinstance(value, dict):
        raise MalformedReplyError("it is not a JSON object")
    return value


def optional(parent: object, key: str, kind: type[_T]) -> _T | None:
    """`parent[key]`, which may be absent or null."""
    if not isinstance(parent, dict):
        raise MalformedReplyError(f"{key!r} is not inside an object")
    value = parent.get(key)
    if value is not None and type(value) is not kind:
        raise MalformedReplyError(f"{key!r} is not of type {kind.__name__}")
    return value


def required(parent: object, key: str, kind: type[_T]) -> _T:
    value = optional(parent, key, kind)
    if value is None:
        raise MalformedReplyError(f"{key!r} is missing")
    return value


def count(parent: object, key: str, low: int = 0) -> int:
    """`parent[key]`, which must be an integer of at least `low`."""
    value = required(parent, key, int)
    if not low <= value < 2**63:
        raise MalformedReplyError(f"{key!r} is out of range")
    return value


def token_id(value: object, vocab_size: int) -> int:
    """A token id, given as a number or in the forms of a JSON key: `"12"` and `"token_id:12"`."""
    if isinstance(value, str):
        digits = value.removeprefix("token_id:")
        value = int(digits) if digits.isdecimal() and len(digits) < 20 else None
    if type(value) is not int or not 0 <= value < vocab_size:
        raise MalformedReplyError("a token id is not one of the model's")
    return value


def token_ids(parent: object, key: str, vocab_size: int) -> list[int]:
    return [token_id(value, vocab_size) for value in required(parent, key, list)]


def logprob(value: object) -> float:
    if type(value) is int and abs(value) < 2**63:
        return float(value)
    if type(value) is not float or math.isnan(value):
        raise MalformedReplyError("a logprob is not a number")
    return value


def logprob_object(value: object) -> Json:
    if not isinstance(value, dict):
        raise MalformedReplyError("a logprob entry is not an object")
    return value


def logprobs_by_id(entries: Iterable[object], id_key: str, vocab_size: int) -> dict[int, float]:
    """Read objects that each have an id, under `id_key`, and a `logprob`."""
    objects = map(logprob_object, entries)
    return {token_id(one.get(id_key), vocab_size): logprob(one.get("logprob")) for one in objects}


def likeliest(logprobs: dict[int, float], k: int) -> dict[int, float]:
    """The `k` likeliest entries. Servers also list the sampled id, however unlikely it is."""
    ranked = sorted(logprobs.items(), key=lambda item: -item[1])
    if len(ranked) < k:
        raise MalformedReplyError("it has fewer top logprobs than were asked for")
    return dict(ranked[:k])
