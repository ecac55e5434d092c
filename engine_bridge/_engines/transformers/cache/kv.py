"""The KV cache of a batch. Rows are padded on the left, and can be added and removed."""

from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor
from transformers import Cache, DynamicLayer

States: TypeAlias = dict[int, tuple[Tensor, Tensor]]
"""Each layer's keys and values, as `(rows, heads, positions, width)`."""

_SPARE_POSITIONS = 64


class _GrowingLayer(DynamicLayer):
    """A cache layer that writes into preallocated buffers.

    The layer of transformers copies itself at every step. This one also keeps every position of a
    sliding-window layer, so that any prefix can be reused. The model's mask applies the window.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]  # transformers gives it no types
        self.buffers: tuple[Tensor, ...] = ()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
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
        return self.view(end)

    def allocate(self, like: Sequence[Tensor], rows: int, length: int) -> None:
        room = length + max(_SPARE_POSITIONS, length // 8)
        self.buffers = tuple(t.new_empty(rows, t.shape[1], room, t.shape[3]) for t in like)
        self.dtype, self.device, self.is_initialized = like[0].dtype, like[0].device, True

    def view(self, length: int) -> tuple[Tensor, Tensor]:
        """Set the layer's keys and values to the first `length` positions of its buffers."""
        self.keys, self.values = states = tuple(b[:, :, :length] for b in self.buffers)
        return states[0], states[1]


class BatchCache:
    """A wrapper that replaces the layers of an empty transformers cache with growing ones.

    The model is still given `cache`, the original object.
    """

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
        """The states of all rows, as views."""
        return {
            index: layer.view(layer.get_seq_length())
            for index, layer in self._layers.items()
            if layer.buffers
        }

    def fill(self, parts: Sequence[tuple[int, States]]) -> None:
        """Replace the contents with `parts`, stacked in order and padded on the left.

        Each part is a number of rows and their states, which may be empty.
        """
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
                    if padding:  # A NaN would spread even from a masked position.
                        buffer[top : top + rows, :, :padding] = 0
                    if pair:
                        buffer[top : top + rows, :, padding:length] = pair[side]
                top += rows
            layer.view(length)

    def keep(self, rows: Sequence[int], first_position: int) -> None:
        """Keep only `rows`, in that order, and the positions from `first_position` on.

        Only the rows that move are copied. A row may move only to a lower index.
        """
        moves = [(target, row) for target, row in enumerate(rows) if target != row]
        for layer in self._layers.values():
            if layer.buffers:
                length = layer.get_seq_length()
                for buffer in layer.buffers:
                    for target, row in moves:
                        buffer[target] = buffer[row]
                layer.buffers = tuple(b[: len(rows), :, first_position:] for b in layer.buffers)
                layer.view(length - first_position)


def slice_row(states: States, row: int, start: int, stop: int) -> States:
    """A view of one row's positions from `start` to `stop`. Empty if there are none."""
    span = (slice(row, row + 1), slice(None), slice(start, stop))
    return {i: (keys[span], values[span]) for i, (keys, values) in states.items() if stop > start}
