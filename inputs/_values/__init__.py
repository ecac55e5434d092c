"""Checks and copies of single values. Each error names the path of the value."""

from promptwire.inputs._keys import check_keys, checks_keywords, describe, join_path, suggestion
from promptwire.inputs._values.checks import (
    check_bool,
    check_float,
    check_ids,
    check_int,
    check_list,
    check_mapping,
    check_name,
    check_text,
    check_vocabulary,
)
from promptwire.inputs._values.copying import check_image_size, copy_tree, shareable
from promptwire.inputs._values.dtypes import check_dtype

__all__ = [
    "check_bool",
    "check_dtype",
    "check_float",
    "check_ids",
    "check_image_size",
    "check_int",
    "check_keys",
    "check_list",
    "check_mapping",
    "check_name",
    "check_text",
    "check_vocabulary",
    "checks_keywords",
    "copy_tree",
    "describe",
    "join_path",
    "shareable",
    "suggestion",
]
