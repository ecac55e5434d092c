"""Reads the `*.eval-prompt.json` files."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from promptwire.inputs import InputError
from promptwire.inputs._json import parse
from promptwire.inputs._values import check_int, check_list, check_mapping, check_name, describe

MAX_FILE_BYTES = 2**30

_NOT_IN_A_FILE_NAME = re.compile(r"[/\\\x00-\x1f]")
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class Dataset:
    """A validated prompt file."""

    name: str
    max_tokens: int
    tree: dict[str, object]
    """The whole file. All its keys are copied to the generated file."""
    samples: Sequence[dict[str, object]]


def find_datasets(patterns: Iterable[str]) -> dict[str, str]:
    """Map each dataset's name to its file. All are validated now, so none fails hours later."""
    paths: dict[str, str] = {}
    for pattern in patterns:
        full = os.path.expanduser(pattern)
        found = [full] if os.path.isfile(full) else sorted(glob.glob(full, recursive=True))
        if not found:
            start = "" if os.path.isabs(full) else f", starting from {os.getcwd()}"
            raise InputError(f"prompt_json_path: no file matches {pattern!r}{start}")
        for path in found:
            name = read_dataset(path).name
            if not os.path.samefile(paths.setdefault(name, path), path):
                raise InputError(f"{paths[name]} and {path} both have the target_dataset {name!r}")
    return paths


def read_dataset(path: str) -> Dataset:
    if os.path.getsize(path) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes; split the dataset")
    with open(path, "rb") as file:
        # These files come from Python, which writes a missing label as NaN.
        tree = parse(file.read(), path, allow_nan=True)
    try:
        return dataset_of(tree)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def dataset_of(parsed: object) -> Dataset:
    tree = dict(check_mapping(parsed, "the file"))
    for key in ("target_dataset", "output_length", "samples"):
        if key not in tree:
            raise InputError(f"{key} is missing")
    name = check_name(tree["target_dataset"], "target_dataset")
    if _NOT_IN_A_FILE_NAME.search(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError(f"target_dataset is {describe(name)}, which cannot be a file's name")
    config = check_mapping(tree.get("config") or {}, "config")
    length = _check_whole_number(tree["output_length"], "output_length", 1)
    delta = config.get("output_length_delta") or 0
    length += _check_whole_number(delta, "config.output_length_delta", 1 - length)
    for i, sample in enumerate(check_list(tree["samples"], "samples", "objects")):
        if "prompt" not in check_mapping(sample, f"samples[{i}]"):
            raise InputError(f"samples[{i}].prompt is missing")
        texts = {"prompt": sample["prompt"], "system_prompt": sample.get("system_prompt") or ""}
        for key, text in texts.items():
            if not isinstance(text, str):
                raise InputError(f"samples[{i}].{key} must be a string, not {describe(text)}")
    return Dataset(name, length, tree, tree["samples"])


def _check_whole_number(value: object, path: str, low: int) -> int:
    """Accept 8.0 and "8" for 8, as pandas and spreadsheets write them."""
    if (isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value)) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    return check_int(value, path, low, 2**31)
