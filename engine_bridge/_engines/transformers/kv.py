"""The KV cache of a batch, whose rows are right-aligned and come and go."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor
from transformers import Cache, DynamicLayer

States: TypeAlias = dict[int, tuple[Tensor, Tensor]]
"""Each layer's keys and values, as `(rows, heads, positions, width)`."""

_SPARE_POSITIONS = 64


class _GrowingLayer(DynamicLayer):
    """Writes into spare room, where transformers' own layer copies itself at every step.

    It keeps every position in a sliding-window layer too, so that any prefix can be reused.
    The model's mask applies the window.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]  # transformers gives it no types
        self.buffers: tuple[Tensor, ...] = ()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        new = (key_states, value_states)
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not self.buffers or end > self.buffers[0].shape[2]:
            old = self.buffers
            self.allocate(new, len(key_states), end)
            for buffer, kept in zip(self.buffers, old, strict=False):
                buffer[:, :, :start] = kept[:, :, :start]
        for buffer, states in zip(self.buffers, new, strict=True):
            buffer[:, :, start:end] = states
        return self.expose(end)

    def allocate(self, like: Sequence[Tensor], rows: int, length: int) -> None:
        room = length + max(_SPARE_POSITIONS, length // 8)
        self.buffers = tuple(t.new_empty(rows, t.shape[1], room, t.shape[3]) for t in like)
        self.dtype, self.device, self.is_initialized = like[0].dtype, like[0].device, True

    def expose(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = states = tuple(b[:, :, :length] for b in self.buffers)
        return states[0], states[1]


class BatchCache:
    """Takes over an empty transformers cache, which stays the object that the model is given."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._layers = {
            index: _GrowingLayer()
            for index, layer in enumerate(cache.layers)
            if isinstance(layer, DynamicLayer)
        }
        for index, layer in self._layers.items():
            cache.layers[index] = layer

    def states(self) -> States:
        """Views, not copies."""
        return {
            index: layer.expose(layer.get_seq_length())
            for index, layer in self._layers.items()
            if layer.buffers
        }

    def fill(self, parts: Sequence[tuple[int, States]]) -> None:
        """Hold these parts one below another. Each is a count of rows and their states, if any."""
        total = sum(rows for rows, _ in parts)
        for index, layer in self._layers.items():
            present = [states[index] for _, states in parts if index in states]
            if not present:
                continue
            length = max(keys.shape[2] for keys, _ in present)
            layer.allocate(present[0], total, length)
            top = 0
            for rows, states in parts:
                pair = states.get(index)
                padding = length - (pair[0].shape[2] if pair else 0)
                for side, buffer in enumerate(layer.buffers):
                    if padding:  # A masked position still spreads a NaN, so it must hold a number.
                        buffer[top : top + rows, :, :padding] = 0
                    if pair:
                        buffer[top : top + rows, :, padding:length] = pair[side]
                top += rows
            layer.expose(length)

    def keep(self, rows: Sequence[int], first_position: int) -> None:
        """Keep `rows` in that order, copying only those that move, each up from a lower place."""
        moves = [(path, row) for path, row in enumerate(rows) if path != row]
        for layer in self._layers.values():
            if layer.buffers:
                length = layer.get_seq_length()
                for buffer in layer.buffers:
                    for path, row in moves:
                        buffer[path] = buffer[row]
                layer.buffers = tuple(b[: len(rows), :, first_position:] for b in layer.buffers)
                layer.expose(length - first_position)


def cut(states: States, row: int, start: int, stop: int) -> States:
    """A view of some positions of one row."""
    span = (slice(row, row + 1), slice(None), slice(start, stop))
    return {index: (keys[span], values[span]) for index, (keys, values) in states.items()}
