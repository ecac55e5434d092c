"""The encoder's part of a batch, for encoder-decoder models."""

import copy
from typing import Self, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from promptwire.engine_bridge._engines.transformers.cache import BatchCache
from promptwire.engine_bridge._engines.transformers.sampling import Sequence
from promptwire.inputs import ids_of, prompt_side


class EncoderBatch:
    """The encoder's output for each row and the cross-attention cache, padded on the left."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self._network = network = sequences[0].network
        self._cross = BatchCache(network.new_cache())
        self.cache = self._cross.cache
        encoder = network.model.get_encoder()
        if sequences[0].media:
            output = encoder(**network.to_device(sequences[0].media.tensors), return_dict=True)
            self._set(list(output.last_hidden_state))
            return
        rows = [network.tensor(ids_of(prompt_side(s.request.inputs))) for s in sequences]
        output = encoder(
            input_ids=pad_sequence(rows, batch_first=True),
            attention_mask=pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
            return_dict=True,
        )
        self._set([output.last_hidden_state[i, : len(row)] for i, row in enumerate(rows)])

    def _set(self, rows: list[Tensor]) -> None:
        self._states = pad_sequence(rows, batch_first=True, padding_side="left")
        width = self._states.shape[1]
        self._rows = [self._states[i, width - len(row) :] for i, row in enumerate(rows)]
        padding = self._network.tensor([[width - len(row)] for row in rows])
        self._mask = (torch.arange(width, device=padding.device) >= padding).long()

    def arguments(self) -> dict[str, object]:
        states = cast("torch.FloatTensor", self._states)
        return {"encoder_outputs": BaseModelOutput(states), "attention_mask": self._mask}

    def repeated(self, count: int) -> Self:
        """A copy that has its single row `count` times."""
        other = copy.copy(self)
        other._cross = BatchCache(self._network.new_cache())
        other._cross.fill([(count, self._cross.states())])
        other.cache = other._cross.cache
        other._set(self._rows * count)
        return other

    def keep(self, rows: list[int]) -> None:
        width = self._states.shape[1]
        self._set([self._rows[row] for row in rows])
        self._cross.keep(rows, width - self._states.shape[1])

    def join(self, other: "EncoderBatch") -> None:
        self._cross.fill([(len(side._rows), side._cross.states()) for side in (self, other)])
        self._set(self._rows + other._rows)
