"""Checks new weights against a model, and gives them under its names or its checkpoint's."""

import dataclasses
import difflib
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from promptwire.engine_bridge._engines.shared.checkpoint.conversions import (
    Conversion,
    converted_on_reading,
    find_conversions,
    placeholder,
)
from promptwire.engine_bridge._weights import Weights
from promptwire.inputs import InputError


def match_weights(weights: Weights, model: PreTrainedModel) -> Weights:
    """Check weights against a model or its skeleton, and give them under the model's own names.

    The weights may have the model's names or a checkpoint's. Of tied tensors, the result has only
    the one that a checkpoint keeps. This blocks, but reads no values except those of tied tensors.

    Raises:
        InputError: A name is unknown, a shape is wrong, a whole model lacks a tensor, or tied
            tensors differ.
    """
    own = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    # Some conversions keep the name and change the values, and a module's tensors have had them.
    if weights.folder is not None or not weights.shapes.items() <= own.items():
        weights = _with_module_names(weights, model)
    tied = _tied_names(model)
    given = {tied.get(name, name): name for name in weights.shapes if name in own}
    missing = own.keys() - tied.keys() - given.keys() if weights.is_whole else set()
    _check_names(model, own, unknown=weights.shapes.keys() - own.keys(), missing=missing)
    for name, shape in weights.shapes.items():
        if name in own and shape != own[name]:
            raise InputError(f"{name} has the shape {shape}, but the model's has {own[name]}")
    for name in weights.shapes.keys() & own.keys():
        if (other := given[tied.get(name, name)]) != name:
            _check_equal(weights, name, other)
    shapes, read = {name: own[name] for name in given}, weights.read
    return Weights(shapes=shapes, read=lambda name: read(given[name]), is_whole=weights.is_whole)


def checkpoint_weights(weights: Weights, model: PreTrainedModel) -> Weights:
    """Check weights as `match_weights` does, and give them as `save_pretrained` would write them.

    The result keeps `folder` only if that folder has just these names and shapes.
    """
    matched = match_weights(weights, model)
    every = {name: torch.empty_like(t, device="meta") for name, t in model.state_dict().items()}
    tied = _tied_names(model)
    saved = revert_weight_conversion(model, {n: t for n, t in every.items() if n not in tied})
    parts: dict[str, tuple[Conversion, list[str]]] = {}
    for conversion in find_conversions(saved, model):
        names = list(conversion.apply(model, saved.__getitem__))
        absent = [name for name in names if name not in matched.shapes]
        if not absent:
            parts |= dict.fromkeys(conversion.patterns, (conversion, names))
        elif absent != names:
            raise InputError(
                f"the checkpoint has {' and '.join(names)} as one tensor, so {absent[0]} must be "
                "given too"
            )

    def convert(name: str) -> dict[str, Tensor]:
        conversion, names = parts[name]
        if conversion.converter is None:
            return {name: matched.read(conversion.target)}
        return dict(revert_weight_conversion(model, {own: matched.read(own) for own in names}))

    shapes = {name: tuple(saved[name].shape) for name in parts}
    result = converted_on_reading(shapes, convert, weights.is_whole)
    return dataclasses.replace(result, folder=weights.folder if shapes == weights.shapes else None)


def _with_module_names(weights: Weights, model: PreTrainedModel) -> Weights:
    shapes: dict[str, tuple[int, ...]] = {}
    made_by: dict[str, Conversion] = {}
    own = model.state_dict()
    for conversion in find_conversions(weights.shapes, model):
        first = next(iter(conversion.patterns))
        misfit = (
            f"{first} is converted into {conversion.target}, but does not fit it; "
            "give every part of that tensor, each in the checkpoint's shape"
        )
        try:
            results = conversion.apply(model, partial(placeholder, weights.shapes))
        except (RuntimeError, ValueError, LookupError) as error:
            raise InputError(misfit) from error
        for name, tensor in results.items():
            if conversion.converter and (name not in own or own[name].shape != tensor.shape):
                raise InputError(misfit)
            if name in made_by:
                other = next(iter(made_by[name].patterns))
                raise InputError(f"the weights have {name} twice, as {other} and as {first}")
            shapes[name], made_by[name] = tuple(tensor.shape), conversion
    return converted_on_reading(
        shapes, lambda name: made_by[name].apply(model, weights.read), weights.is_whole
    )


def _tied_names(model: PreTrainedModel) -> dict[str, str]:
    """For each name of a shared tensor that a checkpoint leaves out, the name that it keeps."""
    tensors = model.state_dict(keep_vars=True)
    kept: dict[int, str] = {}
    for name in sorted(tensors, key=lambda name: name in model.all_tied_weights_keys):
        kept.setdefault(id(tensors[name]), name)
    return {name: kept[id(t)] for name, t in tensors.items() if kept[id(t)] != name}


def _check_names(
    model: PreTrainedModel, own: Mapping[str, object], unknown: set[str], missing: set[str]
) -> None:
    # A model lists what its checkpoints may have in excess, or lack, such as old buffers.
    report = SimpleNamespace(unexpected_keys=unknown, missing_keys=missing)
    model._adjust_missing_and_unexpected_keys(report)  # type: ignore[arg-type]  # It reads only these.
    if report.unexpected_keys:
        name = min(report.unexpected_keys)
        near = difflib.get_close_matches(name[:200], own, n=1, cutoff=0)[0]
        raise InputError(
            f"the model has no tensor {name!r}{_more(report.unexpected_keys)}; "
            f"did you mean {near!r}?"
        )
    if report.missing_keys:
        raise InputError(
            f"the weights lack {min(report.missing_keys)}{_more(report.missing_keys)}; "
            "to update a part of the model, pass (name, tensor) pairs"
        )


def _more(names: set[str]) -> str:
    count = len(names) - 1
    return f" (and {count:,} more)" if count else ""


def _check_equal(weights: Weights, name: str, other: str) -> None:
    first, second = weights.read(name), weights.read(other)
    if not torch.equal(first, second.to(first)):
        raise InputError(
            f"{name} and {other} are one tied tensor in the model, but differ in the weights"
        )
