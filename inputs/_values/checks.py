"""Checks of single values.

Each takes the value's `path`, such as `messages[0].role`, and names it in its `InputError`.
It returns the value as a plain Python type.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import describe
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits, over_limit
from promptwire.inputs._system import is_array, is_numpy_scalar, is_tensor

_INT_ONLY = frozenset({int})
_MAX_ID = 2**63 - 1
_SLICE_CHARS = 2**14


def check_text(value: object, path: str, limits: Limits = DEFAULT_LIMITS) -> str:
    """A string that is within the limit and can be written as UTF-8."""
    if not isinstance(value, str):
        raise InputError(f"{path} must be a string, not {describe(value)}")
    if len(value) > limits.max_text_chars:
        raise over_limit(f"{path} has {len(value):,} characters", limits, "max_text_chars")
    if not value.isascii():
        # UTF-32 refuses the same texts as UTF-8 in half the time. Slicing limits the memory used.
        for start in range(0, len(value), _SLICE_CHARS):
            try:
                value[start : start + _SLICE_CHARS].encode("utf-32")
            except UnicodeEncodeError as error:
                offset = start + error.start
                raise InputError(
                    f"{path} has a lone surrogate (U+{ord(value[offset]):04X}) "
                    f"at offset {offset}, which is not valid Unicode"
                ) from None
    return value if type(value) is str else str.__str__(value)


def check_name(value: object, path: str) -> str:
    """A string that is not empty, such as a salt or a stop string."""
    text = check_text(value, path)
    if not text:
        raise InputError(f"{path} must not be empty")
    return text


def check_bool(value: object, path: str) -> bool:
    if is_numpy_scalar(value):
        value = value.item()
    if not isinstance(value, bool):
        raise InputError(f"{path} must be True or False, not {describe(value)}")
    return value


def check_int(value: object, path: str, low: int = 0, high: int = _MAX_ID) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{path} must be an integer, not {describe(value)}")
    number = int(value)
    if not low <= number <= high:
        shown = number if abs(number) <= 2**128 else describe(number)
        bound = f"at least {low}" if number < low else f"at most {high}"
        raise InputError(f"{path} is {shown}, but must be {bound}")
    return number


def check_float(
    value: object, path: str, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number from `low` to `high`. With `above`, `low` itself is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{path} must be a number, not {describe(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
        lower = f"{'above' if above else 'at least'} {low:g}"
        upper = f"at most {high:g}" if math.isfinite(high) else "finite"
        raise InputError(f"{path} is {number}, but must be {lower} and {upper}")
    return number


def check_list(value: object, path: str, of: str, limits: Limits = DEFAULT_LIMITS) -> Sequence[Any]:
    """A sequence or a NumPy array, but not a string, whose items would be characters."""
    if is_array(value) and value.ndim:
        # A broadcast or empty array costs nothing to make, whatever its shape.
        if math.prod(max(size, 1) for size in value.shape) > limits.max_token_ids:
            raise over_limit(f"{path} has shape {value.shape}", limits, "max_token_ids")
        return list(value.tolist())
    if isinstance(value, str | bytes | bytearray | memoryview) or not isinstance(value, Sequence):
        raise InputError(f"{path} must be a list of {of}, not {describe(value)}")
    # A range costs nothing to make, whatever its length, and `len` may even overflow.
    if isinstance(value, range) and value[limits.max_token_ids :]:
        raise InputError(f"{path} is longer than limits.max_token_ids ({limits.max_token_ids:,})")
    return value


def check_mapping(value: object, path: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{path} must be a dict, not {describe(value)}")
    return value


def check_ids(
    value: object, path: str, limits: Limits = DEFAULT_LIMITS, *, low: int = 0
) -> list[int]:
    """A new list of plain ints, from any flat sequence, array or tensor of integers."""
    if is_tensor(value) or is_array(value):
        if value.ndim != 1:
            raise InputError(f"{path} must have one dimension, not shape {tuple(value.shape)}")
        _check_id_count(len(value), path, limits)
        try:
            ids = value.tolist()
        except (RuntimeError, NotImplementedError) as error:
            raise InputError(f"{path} cannot be read: {error}") from error
    else:
        sequence = check_list(value, path, "integers", limits)
        _check_id_count(len(sequence), path, limits)
        ids = list(sequence)
    if ids and _INT_ONLY.issuperset(map(type, ids)) and low <= min(ids) and max(ids) <= _MAX_ID:
        return ids
    return [check_int(item, f"{path}[{i}]", low) for i, item in enumerate(ids)]


def _check_id_count(count: int, path: str, limits: Limits) -> None:
    if count > limits.max_token_ids:
        raise over_limit(f"{path} has {count:,} ids", limits, "max_token_ids")


def check_vocabulary(ids: Sequence[int], path: str, vocab_size: int) -> None:
    """Raise `InputError` for the first id that is outside the model's vocabulary."""
    if ids and max(ids) >= vocab_size:
        index = next(i for i, token in enumerate(ids) if token >= vocab_size)
        raise InputError(
            f"{path}[{index}] is {ids[index]}, but this model's ids run from 0 to {vocab_size - 1}"
        )
