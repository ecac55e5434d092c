"""Checks, copies and parsing of single values. Each error names the path of the value."""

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
from promptwire.inputs._values.copying import (
    RepeatCounter,
    check_image_size,
    check_options,
    copy_tree,
)
from promptwire.inputs._values.dtypes import check_dtype
from promptwire.inputs._values.json_text import decode_text, dump, max_value_depth, parse

__all__ = [
    "RepeatCounter",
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
    "check_options",
    "check_text",
    "check_vocabulary",
    "checks_keywords",
    "copy_tree",
    "decode_text",
    "describe",
    "dump",
    "join_path",
    "max_value_depth",
    "parse",
    "suggestion",
]
