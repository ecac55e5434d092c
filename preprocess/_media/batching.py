"""The tensors of several items, put together as the processor itself would have.

Processors differ: most stack items along the first axis, some along the second, and some pad
them to one shape. A trial on two made-up items shows which, and a processor that does anything
else is simply run on all the items together.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image

from promptwire.inputs import InputError
from promptwire.inputs._values import copy_tree
from promptwire.preprocess._media.cache import ByteCache
from promptwire.preprocess._media.identity import Scope
from promptwire.preprocess._media.processor import ItemProcessor


class _Rule(NamedTuple):
    axis: int
    pads: bool
    """The trial showed that smaller items get zeros at their ends."""


_Layout: TypeAlias = Mapping[str, _Rule]


class Batcher:
    def __init__(self, processor: ItemProcessor) -> None:
        self._processor = processor
        self._layouts: ByteCache[_Layout] = ByteCache(2**20)

    def batch(
        self,
        modality: str,
        media: Sequence[Any],
        parts: Sequence[Mapping[str, Any]],
        scope: Scope,
        path: str,
    ) -> dict[str, Any]:
        """New tensors for the items, each of which has its own in `parts`."""
        if len(parts) == 1:
            return dict(copy_tree(parts[0], path))
        layout = self._layout(modality, media[0], scope)
        if all(part.keys() == layout.keys() for part in parts):
            joined = {name: _join([part[name] for part in parts], *layout[name]) for name in layout}
            if all(tensor is not None for tensor in joined.values()):
                return joined
        return dict(self._processor.process(modality, media, scope.options, path).tensors or {})

    def _layout(self, modality: str, example: Any, scope: Scope) -> _Layout:
        key = modality + scope.options_text
        layout = self._layouts.get(key)
        if layout is None:
            layout = {}
            with suppress(InputError):
                layout = self._try_out(modality, _made_up(modality, example), scope.options)
            self._layouts.put(key, layout, len(key) + 1024)
        return layout

    def _try_out(self, modality: str, items: list[Any], options: Mapping[str, Any]) -> _Layout:
        first, second, both = (
            self._processor.process(modality, some, options, "").tensors or {}
            for some in (items[:1], items[1:], items)
        )
        layout = {}
        for name, expected in both.items():
            parts = [first.get(name), second.get(name)]
            for axis in (0, 1):
                joined = _join(parts, axis, pads=True)
                if joined is not None and torch.is_tensor(expected) and joined.equal(expected):
                    layout[name] = _Rule(axis, pads=_join(parts, axis, pads=False) is None)
                    break
            else:
                return {}
        return layout


def _join(parts: Sequence[Any], axis: int, pads: bool) -> torch.Tensor | None:
    if not all(torch.is_tensor(part) and part.ndim == parts[0].ndim > axis for part in parts):
        return None
    if len({(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) == 1:
        return torch.cat(list(parts), axis)
    if not pads:
        return None
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    joined: torch.Tensor = parts[0].new_zeros(shape)
    start = 0
    for part in parts:
        corner = [slice(size) for size in part.shape]
        corner[axis] = slice(start, start + part.shape[axis])
        joined[tuple(corner)] = part
        start += part.shape[axis]
    return joined


def _made_up(modality: str, example: Any) -> list[Any]:
    """Two items that differ in every dimension that a processor may pad."""
    random = np.random.default_rng(0)
    if modality == "audio":
        rate = example[1]
        return [(random.uniform(-0.5, 0.5, n).astype("f4"), rate) for n in (rate // 2, 2 * rate)]
    if modality == "image":
        shapes = ((40, 150, 3), (700, 520, 3))
        return [Image.fromarray(random.integers(256, size=shape, dtype="u1")) for shape in shapes]
    return [
        (
            random.integers(256, size=(count, *size, 3), dtype="u1"),
            {"fps": 2.0, "total_num_frames": count, "frames_indices": list(range(count))},
        )
        for count, size in ((4, (64, 160)), (6, (128, 96)))
    ]
