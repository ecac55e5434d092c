"""Pads examples into one batch of tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from promptwire.inputs import EMBEDDING_ID, InputError
from promptwire.inputs._system import Tensor
from promptwire.inputs._values import check_ids, check_int, describe
from promptwire.preprocess._training.example import TrainingExample, check_length, read_tensors

_IGNORED_LABEL = -100


class _Row(NamedTuple):
    ids: Tensor
    loss_mask: Tensor
    logprobs: Tensor
    media: dict[str, Tensor]


def collate(
    examples: Iterable[TrainingExample | Mapping[str, object]], *, pad_token_id: int
) -> dict[str, Tensor]:
    """Pad examples on the right into a batch that a transformers model takes as `model(**batch)`.

    Args:
        examples: Examples from chats or sessions, or rows of a dataset. A row needs `token_ids`
            and `loss_mask`, and may have `logprobs` and `mm_kwargs`. Other keys are not read.
        pad_token_id: The id that pads `input_ids`. It is never attended to or trained on.

    Returns:
        `input_ids`, `attention_mask`, `labels`, `loss_mask` and `logprobs`, each of shape
        `(examples, longest)`, and the media's tensors as the model's processor batches them.
        `labels` is -100 off the mask. Nothing is shifted, since the model does that.

    Raises:
        InputError: There are no examples, one is malformed or has embedding rows, or their media
            cannot share a batch.
    """
    pad_token_id = check_int(pad_token_id, "pad_token_id")
    if isinstance(examples, Mapping | str) or not isinstance(examples, Iterable):
        raise InputError(f"examples must be a list of examples, not {describe(examples)}")
    rows = [_read_row(example, f"examples[{i}]") for i, example in enumerate(examples)]
    if not rows:
        raise InputError("examples is empty; a batch needs at least one")

    input_ids = _concatenate([row.ids for row in rows], pad_token_id)
    loss_mask = _concatenate([row.loss_mask for row in rows])
    batch = {
        "input_ids": input_ids,
        "attention_mask": _concatenate([row.ids.new_ones(row.ids.shape) for row in rows]),
        "labels": input_ids.masked_fill(~loss_mask, _IGNORED_LABEL),
        "loss_mask": loss_mask,
        "logprobs": _concatenate([row.logprobs for row in rows]),
    }
    names = dict.fromkeys(name for row in rows for name in row.media)
    return {name: _media_tensor(name, rows) for name in names} | batch


def _read_row(example: object, path: str) -> _Row:
    """An example's tensors, each for a batch of one."""
    import torch

    fields = vars(example) if isinstance(example, TrainingExample) else example
    if not isinstance(fields, Mapping):
        raise InputError(f"{path} must be a TrainingExample or a dict, not {describe(example)}")
    for key in ("token_ids", "loss_mask"):
        if fields.get(key) is None:
            raise InputError(f"{path} has no {key}; make rows with TrainingExample.to_dict")
    ids = check_ids(fields["token_ids"], f"{path}.token_ids", low=EMBEDDING_ID)
    if not ids:
        raise InputError(f"{path} has no tokens")
    if EMBEDDING_ID in ids:
        raise InputError(
            f"{path}.token_ids[{ids.index(EMBEDDING_ID)}] stands for an embedding row, which "
            "input_ids cannot hold; build inputs_embeds for this example yourself"
        )

    mask = _per_token(fields["loss_mask"], len(ids), f"{path}.loss_mask")
    if ((mask != 0) & (mask != 1)).any():
        raise InputError(f"{path}.loss_mask must hold only True and False, and no weights")
    logprobs = torch.zeros_like(mask)
    if fields.get("logprobs") is not None:
        logprobs = _per_token(fields["logprobs"], len(ids), f"{path}.logprobs")
    media = read_tensors(fields.get("mm_kwargs"), f"{path}.mm_kwargs")
    return _Row(torch.tensor([ids]), mask.bool(), logprobs, media)


def _per_token(values: object, length: int, path: str) -> Tensor:
    import torch

    try:
        row = torch.as_tensor(values, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} must be a list of numbers: {error}") from error
    if row.ndim != 1:
        raise InputError(f"{path} must have one dimension, not shape {tuple(row.shape)}")
    check_length(len(row), length, path)
    return row[None]


def _media_tensor(name: str, rows: Sequence[_Row]) -> Tensor:
    """One of the media's tensors for the whole batch."""
    having = [row for row in rows if name in row.media]
    first = having[0].media[name]
    if any(not 0 < row.media[name].ndim == first.ndim for row in having):
        shapes = sorted({tuple(row.media[name].shape) for row in having})
        raise InputError(
            f"the examples' {name} have the shapes {shapes}, which cannot share a batch; make "
            "every example with one model's preprocessor"
        )
    if name.endswith("token_type_ids"):
        return _concatenate([row.media.get(name, first.new_zeros(row.ids.shape)) for row in rows])
    if name.startswith("pixel_") and _groups_images_by_row(having[0].media):
        blank = first.new_zeros(1, 0, *first.shape[2:])
        return _concatenate([row.media.get(name, blank) for row in rows])
    return _concatenate([row.media[name] for row in having])


def _groups_images_by_row(media: Mapping[str, Tensor]) -> bool:
    """Whether pixels have the axes (row, image, ...), so that a row without images has an entry.

    Most processors list the images of all rows along one axis instead.
    """
    return "pixel_attention_mask" in media and media["pixel_attention_mask"].ndim == 4


def _concatenate(parts: Sequence[Tensor], fill: int = 0) -> Tensor:
    """Join tensors along the first axis, after padding the end of each other axis."""
    widest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    joined = parts[0].new_full((sum(map(len, parts)), *widest), fill)
    for target, part in zip(joined.split([len(part) for part in parts]), parts, strict=True):
        target[tuple(map(slice, part.shape))] = part
    return joined
