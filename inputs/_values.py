"""Checks of single values. Each takes the value's place, and names it in its error."""

import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._lazy import is_array, is_tensor
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits

_INT_ONLY = frozenset({int})
_MAX_ID = 2**63 - 1
_SLICE_CHARS = 2**14


def describe(value: object) -> str:
    """A short, printable account of any value, for an error."""
    if value is None:
        return "None"
    name = type(value).__name__
    if isinstance(value, int) and abs(value) > 2**128:
        return "an int of more than 128 bits"
    if isinstance(value, str | bytes | numbers.Number):
        return f"{name} {reprlib.repr(value)}"
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def at(place: str, key: str) -> str:
    """The place of `key` inside `place`, which is empty for a whole prompt."""
    return f"{place}.{key}" if place else key


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of an error about an unknown name: the near name, or else all of them."""
    import difflib

    names = sorted(known)
    if isinstance(name, str) and (near := difflib.get_close_matches(name[:100], names, n=1)):
        return f"did you mean {near[0]!r}?"
    return f"the known ones are {', '.join(names)}" if names else "none is known"


def check_keys(
    keys: Iterable[object], known: Collection[str], place: str = "", *, noun: str = "key"
) -> None:
    """Refuse the first of `keys` that is not known, and suggest the near name."""
    for key in keys:
        if key not in known:
            shown = repr(key[:100]) if isinstance(key, str) else f"({describe(key)})"
            where = f" in {place}" if place else ""
            raise InputError(f"unknown {noun} {shown}{where}; {suggestion(key, known)}")


def check_text(value: object, place: str, limits: Limits = DEFAULT_LIMITS) -> str:
    """A string that is within the limit and can be written as UTF-8."""
    if not isinstance(value, str):
        raise InputError(f"{place} must be a string, not {describe(value)}")
    if len(value) > limits.max_text_chars:
        raise InputError(
            f"{place} has {len(value):,} characters, "
            f"but limits.max_text_chars is {limits.max_text_chars:,}"
        )
    if not value.isascii():
        # UTF-32 refuses the same texts in half the time. Slices bound the memory that it takes.
        for start in range(0, len(value), _SLICE_CHARS):
            try:
                value[start : start + _SLICE_CHARS].encode("utf-32")
            except UnicodeEncodeError as error:
                offset = start + error.start
                raise InputError(
                    f"{place} has a lone surrogate (U+{ord(value[offset]):04X}) "
                    f"at offset {offset}, which is not valid Unicode"
                ) from None
    return value if type(value) is str else str.__str__(value)


def check_name(value: object, place: str) -> str:
    """A string that is not empty, such as a salt or a stop string."""
    text = check_text(value, place)
    if not text:
        raise InputError(f"{place} must not be empty")
    return text


def check_bool(value: object, place: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{place} must be True or False, not {describe(value)}")
    return value


def check_int(value: object, place: str, low: int = 0, high: int = _MAX_ID) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{place} must be an integer, not {describe(value)}")
    number = int(value)
    if not low <= number <= high:
        shown = number if abs(number) <= 2**128 else describe(number)
        bound = f"at least {low}" if number < low else f"at most {high}"
        raise InputError(f"{place} is {shown}, but must be {bound}")
    return number


def check_float(
    value: object, place: str, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number from `low` to `high`. With `above`, `low` itself is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{place} must be a number, not {describe(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
        lower = f"{'above' if above else 'at least'} {low:g}"
        upper = f"at most {high:g}" if math.isfinite(high) else "finite"
        raise InputError(f"{place} is {number}, but must be {lower} and {upper}")
    return number


def check_list(
    value: object, place: str, of: str, limits: Limits = DEFAULT_LIMITS
) -> Sequence[Any]:
    """A list, tuple or other sequence, but not a string, whose items would be characters."""
    if isinstance(value, str | bytes | bytearray | memoryview) or not isinstance(value, Sequence):
        raise InputError(f"{place} must be a list of {of}, not {describe(value)}")
    # A range costs nothing to make, whatever its length, and `len` may even overflow.
    if isinstance(value, range) and value[limits.max_token_ids :]:
        raise InputError(f"{place} is longer than limits.max_token_ids ({limits.max_token_ids:,})")
    return value


def check_mapping(value: object, place: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{place} must be a dict, not {describe(value)}")
    return value


def check_ids(
    value: object, place: str, limits: Limits = DEFAULT_LIMITS, *, low: int = 0
) -> list[int]:
    """A new list of plain ints, from any flat sequence, array or tensor of integers."""
    if is_tensor(value) or is_array(value):
        if value.ndim != 1:
            raise InputError(f"{place} must have one dimension, not shape {tuple(value.shape)}")
        _check_id_count(len(value), place, limits)
        try:
            ids = value.tolist()
        except (RuntimeError, NotImplementedError) as error:
            raise InputError(f"{place} cannot be read: {error}") from error
    else:
        sequence = check_list(value, place, "integers", limits)
        _check_id_count(len(sequence), place, limits)
        ids = list(sequence)
    if ids and _INT_ONLY.issuperset(map(type, ids)) and low <= min(ids) and max(ids) <= _MAX_ID:
        return ids
    return [check_int(item, f"{place}[{i}]", low) for i, item in enumerate(ids)]


def _check_id_count(count: int, place: str, limits: Limits) -> None:
    if count > limits.max_token_ids:
        raise InputError(
            f"{place} has {count:,} ids, but limits.max_token_ids is {limits.max_token_ids:,}"
        )


def check_vocabulary(ids: Sequence[int], place: str, vocab_size: int) -> None:
    """Refuse the first id that the model's embedding table has no row for."""
    if ids and max(ids) >= vocab_size:
        index = next(i for i, token in enumerate(ids) if token >= vocab_size)
        raise InputError(
            f"{place}[{index}] is {ids[index]}, but this model's ids run from 0 to {vocab_size - 1}"
        )
