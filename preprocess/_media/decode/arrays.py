"""Converts a caller's array or tensor to a NumPy array."""

import numpy as np

from promptwire.inputs import InputError
from promptwire.inputs._system import Array, Tensor, is_tensor


def as_array(value: Array | Tensor, path: str) -> Array:
    """A plain array, which may share the value's memory."""
    if not is_tensor(value):
        return np.asarray(value)
    try:
        # NumPy has no bfloat16 and no 8-bit floats.
        narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if narrow else value).numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
