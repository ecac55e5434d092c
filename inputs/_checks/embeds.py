"""The checks of `prompt_embeds` that need no model."""

from __future__ import annotations

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import describe
from promptwire.inputs._limits import Limits, over_limit
from promptwire.inputs._system import Tensor, is_array, is_tensor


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
