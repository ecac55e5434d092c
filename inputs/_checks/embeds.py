"""The checks of `prompt_embeds` that need no model."""

from __future__ import annotations

from collections.abc import Mapping

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import describe, join_path
from promptwire.inputs._limits import Limits, over_limit
from promptwire.inputs._processed import EMBEDDING_ID
from promptwire.inputs._system import Tensor, is_array, is_tensor
from promptwire.inputs._values import check_bool, check_ids, check_list


def check_embeds(value: object, path: str, limits: Limits, *, copy: bool) -> Tensor:
    """Check embeddings, and return them as a detached `(length, hidden size)` CPU tensor."""
    if not (is_tensor(value) or is_array(value)):
        raise InputError(f"{path} must be a tensor or a NumPy array, not {describe(value)}")
    import torch

    if is_tensor(value) and (value.layout != torch.strided or value.is_nested or value.is_meta):
        raise InputError(f"{path} must be a dense tensor with values, not sparse, nested or meta")
    _check_shape(tuple(value.shape), path, limits)
    dtype = value.dtype
    if not (dtype.is_floating_point if isinstance(dtype, torch.dtype) else dtype.kind == "f"):
        raise InputError(f"{path} must have a float dtype, not {dtype}")

    if is_tensor(value):
        # torch has few operations for 8-bit floats, and float32 holds each of them exactly.
        dtype = value.dtype if value.element_size() > 1 else torch.float32
        rows = value.detach().as_subclass(torch.Tensor).to("cpu", dtype, copy=copy)
    else:
        import numpy

        # torch takes neither a foreign byte order nor a long double.
        rows = torch.from_numpy(numpy.array(value, f"=f{min(value.itemsize, 8)}", order="C"))
    rows = rows.reshape(rows.shape[-2:]).contiguous()
    check_finite(rows, path)
    return rows


def check_mixed(
    given: Mapping[str, object], rows: int, path: str, limits: Limits
) -> dict[str, object]:
    """Check the ids and the mask of a prompt that mixes ids with `rows` embeddings, if it does."""
    ids, mask = given.get("prompt_token_ids"), given.get("prompt_is_token_ids")
    ids_path, mask_path = (join_path(path, f"prompt_{key}token_ids") for key in ("", "is_"))
    if mask is None:
        if ids is None:
            return {}
        raise InputError(
            f"{ids_path} cannot go with prompt_embeds alone; give one of the two, or say which "
            "positions hold ids with prompt_is_token_ids"
        )
    if ids is None:
        raise InputError(f"{ids_path} is missing; prompt_is_token_ids needs it")
    tokens = check_ids(ids, ids_path, limits, low=EMBEDDING_ID)
    if is_tensor(mask) and mask.ndim == 1 and not mask.is_meta and len(mask) == rows:
        mask = mask.tolist()
    entries = check_list(mask, mask_path, f"{rows} booleans", limits)
    for where, length in ((ids_path, len(tokens)), (mask_path, len(entries))):
        if length != rows:
            raise InputError(f"{where} has {length} entries, but prompt_embeds has {rows} rows")
    flags = [check_bool(flag, f"{mask_path}[{i}]") for i, flag in enumerate(entries)]
    for i, is_id in enumerate(flags):
        if not is_id:
            tokens[i] = EMBEDDING_ID
        elif tokens[i] < 0:
            raise InputError(f"{ids_path}[{i}] is {tokens[i]}, but must be at least 0")
    return {"prompt_token_ids": tokens, "prompt_is_token_ids": flags}


def check_finite(rows: Tensor, path: str, when: str = "") -> None:
    """Raise `InputError` for a NaN or an infinity. `when` adds context, such as " in float16"."""
    finite = rows.isfinite()
    if not finite.all():
        row, column = (~finite).nonzero()[0].tolist()
        raise InputError(
            f"{path}[{row}, {column}] is {rows[row, column].item()}{when}, but must be finite"
        )


def _check_shape(shape: tuple[int, ...], path: str, limits: Limits) -> None:
    if len(shape) < 2 or shape[:-2] not in ((), (1,)):
        raise InputError(
            f"{path} has shape {shape}, but must be (length, hidden size) "
            "or (1, length, hidden size)"
        )
    if 0 in shape:
        raise InputError(f"{path} has shape {shape}, which is empty; a prompt needs a row")
    if shape[-2] > limits.max_token_ids:
        raise over_limit(f"{path} has {shape[-2]:,} rows", limits, "max_token_ids")
