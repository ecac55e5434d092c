"""General support: lazy imports, optional extras, atomic writes and common prefixes."""

from promptwire.inputs._system.atomic import replace_file
from promptwire.inputs._system.extras import needs_extra
from promptwire.inputs._system.lazy import (
    Array,
    Image,
    Integer,
    Tensor,
    is_array,
    is_image,
    is_numpy_scalar,
    is_tensor,
)
from promptwire.inputs._system.locking import try_lock
from promptwire.inputs._system.prefix import common_prefix_length

__all__ = [
    "Array",
    "Image",
    "Integer",
    "Tensor",
    "common_prefix_length",
    "is_array",
    "is_image",
    "is_numpy_scalar",
    "is_tensor",
    "needs_extra",
    "replace_file",
    "try_lock",
]
