"""The checks of embeddings that need the model: their width, and their values in its dtype."""

from promptwire.inputs import InputError
from promptwire.inputs._system import Tensor
from promptwire.inputs._values import join_path
from promptwire.preprocess._model import ModelInfo


def model_embeddings(rows: Tensor, model: ModelInfo, path: str) -> Tensor:
    """Checked rows in the model's dtype, where that is known, or else in their own."""
    import torch

    path = join_path(path, "prompt_embeds")
    if rows.shape[1] != model.hidden_size:
        raise InputError(
            f"{path} has rows of width {rows.shape[1]}, "
            f"but this model's embeddings have width {model.hidden_size}"
        )
    if rows.element_size() == 1:
        # torch has hardly any operation for 8-bit floats.
        rows = rows.float()
    # Where the engine chooses the dtype, it may well choose the checkpoint's.
    dtype = model.dtype or getattr(model.config, "dtype", None) or "float32"
    name = str(dtype).removeprefix("torch.")
    target = getattr(torch, name, torch.float32)
    if not torch.stack(torch.aminmax(rows)).to(target).isfinite().all():
        row, column = (~rows.to(target).isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"{path}[{row}, {column}] is {rows[row, column].item():g}, "
            f"which is not finite in the model's dtype, {name}"
        )
    return rows.to(target) if model.dtype else rows
