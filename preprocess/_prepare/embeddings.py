"""Embedding prompts: their width, and their values in the model's dtype."""

from promptwire.inputs import EMBEDDING_ID, EmbedsInputs, InputError, TokenInputs
from promptwire.inputs._checks import CheckedEmbeds
from promptwire.inputs._system import Tensor
from promptwire.inputs._values import check_vocabulary, join_path
from promptwire.preprocess._model import ModelInfo
from promptwire.preprocess._prepare.salt import with_salt


def prepare_embeddings(model: ModelInfo, prompt: CheckedEmbeds, path: str) -> EmbedsInputs:
    """The inputs of a prompt of rows, or of one that mixes rows with ids."""
    rows, ids = prompt["prompt_embeds"], prompt.get("prompt_token_ids", [])
    is_mixed = any(token != EMBEDDING_ID for token in ids)
    if is_mixed:
        import torch

        check_vocabulary(ids, join_path(path, "prompt_token_ids"), model.vocab_size)
        rows = rows.masked_fill((torch.tensor(ids) != EMBEDDING_ID)[:, None], 0)
    inputs = EmbedsInputs(type="embeds", prompt_embeds=model_embeddings(rows, model, path))
    if is_mixed:
        inputs["prompt_token_ids"] = ids
    return with_salt(inputs, prompt.get("cache_salt"))


def without_unused_rows(inputs: EmbedsInputs) -> EmbedsInputs | TokenInputs:
    """Return token inputs if every position holds a token id, or else the same inputs."""
    ids = inputs.get("prompt_token_ids")
    if ids is None or EMBEDDING_ID in ids:
        return inputs
    tokens = with_salt(TokenInputs(type="token", prompt_token_ids=ids), inputs.get("cache_salt"))
    if "truncated_tokens" in inputs:
        tokens["truncated_tokens"] = inputs["truncated_tokens"]
    return tokens


def model_embeddings(rows: Tensor, model: ModelInfo, path: str) -> Tensor:
    """Check rows against the model, and cast them to its dtype if that is known."""
    import torch

    path = join_path(path, "prompt_embeds")
    if rows.shape[1] != model.hidden_size:
        raise InputError(
            f"{path} has rows of width {rows.shape[1]}, "
            f"but this model's embeddings have width {model.hidden_size}"
        )
    if rows.element_size() == 1:
        # torch supports few operations on 8-bit floats.
        rows = rows.float()
    # If the engine chooses the dtype, it is likely to choose the checkpoint's.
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
