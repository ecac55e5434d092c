"""`TrainingExample`, and its form as a row of a dataset."""

import dataclasses
from collections.abc import Mapping

from promptwire.inputs import InputError
from promptwire.inputs._system import Tensor
from promptwire.inputs._values import check_mapping

NO_MESSAGE = -1
_LISTS = ("token_ids", "loss_mask", "message_index", "logprobs", "policy_versions")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainingExample:
    """One sequence to train on. Its lists have an entry for each token, and it can be pickled.

    Attributes:
        token_ids: The ids, with media placeholders expanded. An embedding row has -1.
        loss_mask: Whether each token is trained on.
        message_index: The index of the message that each token comes from, or -1 where the
            template wrote on its own, as in a role's header.
        mm_kwargs: The media's tensors, for a batch of this one sequence. Empty without media.
        logprobs: The logprob with which each token was sampled, or 0.0 if it was not sampled.
        policy_versions: The version of the weights that sampled each token, or `None`.

    Raises:
        InputError: The lists differ in length.
    """

    token_ids: list[int]
    loss_mask: list[bool]
    message_index: list[int]
    mm_kwargs: dict[str, Tensor]
    logprobs: list[float]
    policy_versions: list[str | None]

    def __post_init__(self) -> None:
        for name in _LISTS:
            check_length(len(getattr(self, name)), len(self.token_ids), name)

    def to_dict(self) -> dict[str, object]:
        """Return the example as a row for `datasets.map`, which `collate` also takes.

        Returns:
            A dict with a key for each attribute. `mm_kwargs` is bytes in the safetensors format,
            and empty without media. So the tensors keep their shapes and dtypes, and the column
            has one type in a dataset where only some rows have media.
        """
        packed = b""
        if self.mm_kwargs:
            from safetensors.torch import save

            tensors = read_tensors(self.mm_kwargs, "mm_kwargs")
            packed = save({name: tensor.contiguous() for name, tensor in tensors.items()})
        return {name: list(getattr(self, name)) for name in _LISTS} | {"mm_kwargs": packed}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TrainingExample):
            return NotImplemented
        # `==` works neither on tensors nor on NaN, but it does on their bytes and their text.
        return repr(self.to_dict()) == repr(other.to_dict())

    def __repr__(self) -> str:
        return f"<TrainingExample of {len(self.token_ids)} tokens, {sum(self.loss_mask)} trained>"


def check_length(length: int, token_count: int, path: str) -> None:
    if length != token_count:
        raise InputError(f"{path} has {length} entries, but token_ids has {token_count}")


def read_tensors(mm_kwargs: object, path: str) -> dict[str, Tensor]:
    """Tensors from the bytes of `to_dict`, or from a dict of tensors, arrays or nested lists."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        if isinstance(mm_kwargs, bytes):
            return load(mm_kwargs) if mm_kwargs else {}
        values: Mapping[str, object] = {} if mm_kwargs is None else check_mapping(mm_kwargs, path)
        # A dataset gives each row every key of its column, with `None` for those that it lacks.
        return {name: torch.as_tensor(value) for name, value in values.items() if value is not None}
    except InputError:
        raise
    except (SafetensorError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} cannot be read as tensors: {error}") from error
