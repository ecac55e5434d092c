"""Reads the `*.eval-prompt.json` files."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from promptwire.inputs import InputError
from promptwire.inputs._json import parse
from promptwire.inputs._values import check_int, check_list, check_mapping, check_name, describe

MAX_FILE_BYTES = 2**30

_NOT_IN_A_FILE_NAME = re.compile(r"[/\\\x00-\x1f]")
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class Dataset:
    name: str
    max_tokens: int
    tree: dict[str, Any]
    """The whole file, every key of which goes into the result."""

    @property
    def samples(self) -> list[dict[str, Any]]:
        samples: list[dict[str, Any]] = self.tree["samples"]
        return samples


def find_datasets(patterns: Iterable[str]) -> dict[str, str]:
    """Each dataset's file, by its name. All are checked now, so that none fails hours later."""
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
        # Python writes these files, and it spells a missing label NaN.
        tree = parse(file.read(), path, allow_nan=True)
    try:
        return dataset_of(tree)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def dataset_of(tree: Any) -> Dataset:
    check_mapping(tree, "the file")
    for key in ("target_dataset", "output_length", "samples"):
        if key not in tree:
            raise InputError(f"{key} is missing")
    name = check_name(tree["target_dataset"], "target_dataset")
    if _NOT_IN_A_FILE_NAME.search(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError(f"target_dataset is {describe(name)}, which cannot be a file's name")
    config = check_mapping(tree.get("config") or {}, "config")
    length = _whole(tree["output_length"], "output_length", 1)
    length += _whole(
        config.get("output_length_delta") or 0, "config.output_length_delta", 1 - length
    )
    for i, sample in enumerate(check_list(tree["samples"], "samples", "objects")):
        if "prompt" not in check_mapping(sample, f"samples[{i}]"):
            raise InputError(f"samples[{i}].prompt is missing")
        for key, text in (
            ("prompt", sample["prompt"]),
            ("system_prompt", sample.get("system_prompt") or ""),
        ):
            if not isinstance(text, str):
                raise InputError(f"samples[{i}].{key} must be a string, not {describe(text)}")
    return Dataset(name, length, tree)


def _whole(value: object, place: str, low: int) -> int:
    """pandas and spreadsheets write 8 as 8.0 or "8"."""
    if (isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value)) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    return check_int(value, place, low, 2**31)
