"""Joins the tensors of several items as the processor would have batched them.

Most processors stack items along the first axis, some along the second, and some pad them to one
shape. A trial on two synthetic items shows which. A processor that does anything else is run again
on all the items together.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from promptwire.inputs import InputError, Limits
from promptwire.inputs._values import copy_tree
from promptwire.preprocess._media.cache import ByteCache
from promptwire.preprocess._media.expand.items import Item, byte_size, check_bytes
from promptwire.preprocess._media.processor import ItemProcessor

# From this size on NumPy asks Linux for huge pages, so its copy is much faster than torch's.
_HUGE_PAGES_FROM = 2**22


class _Rule(NamedTuple):
    """How a processor batches one of its tensors."""

    axis: int
    pads: bool
    """Whether smaller items are padded with zeros at their ends."""


class Batcher:
    """The batching rules of one processor, found once for each modality and set of options."""

    def __init__(self, processor: ItemProcessor, limits: Limits) -> None:
        self._processor, self._limits = processor, limits
        self._known_rules: ByteCache[dict[str, _Rule]] = ByteCache(2**20)

    def batch(
        self, items: Sequence[Item], parts: Sequence[Mapping[str, object]], path: str
    ) -> Mapping[str, object]:
        """New tensors for a prompt's items of one modality. `parts` has each item's own."""
        if len(parts) == 1:
            return {name: _copy(value, path) for name, value in parts[0].items()}
        rules = self._rules(items[0])
        if any(rule.pads for rule in rules.values()):
            check_bytes(len(parts) * max(map(byte_size, parts)), f"{path} padded", self._limits)
        if all(part.keys() == rules.keys() for part in parts):
            joined = {name: _join([part[name] for part in parts], *rules[name]) for name in rules}
            if all(tensor is not None for tensor in joined.values()):
                return joined
        return self._tensors(items[0], [item.media for item in items], path)

    def _tensors(self, like: Item, media: Sequence[object], path: str) -> Mapping[str, object]:
        return self._processor.process(like.modality, media, like.scope.options, path).tensors or {}

    def _rules(self, example: Item) -> dict[str, _Rule]:
        key = example.modality + example.scope.options_text
        rules = self._known_rules.get(key)
        if rules is None:
            rules = {}
            with suppress(InputError):
                rules = self._run_trial(example)
            self._known_rules.put(key, rules, len(key) + 1024)
        return rules

    def _run_trial(self, example: Item) -> dict[str, _Rule]:
        """The rule of each tensor, or no rules if any tensor is batched in an unknown way."""
        pair = _synthetic_pair(example)
        first, second, both = (self._tensors(example, x, "") for x in (pair[:1], pair[1:], pair))
        rules = {}
        for name, expected in both.items():
            parts = [first.get(name), second.get(name)]
            for axis in (0, 1):
                joined = _join(parts, axis, pads=True)
                if joined is not None and torch.is_tensor(expected) and joined.equal(expected):
                    rules[name] = _Rule(axis, pads=_join(parts, axis, pads=False) is None)
                    break
            else:
                return {}
        return rules


def _copy(value: object, path: str) -> object:
    if isinstance(value, torch.Tensor) and value.is_cpu and value.nbytes >= _HUGE_PAGES_FROM:
        data = value.contiguous().view(torch.uint8).numpy().copy()
        return torch.from_numpy(data).view(value.dtype)
    return copy_tree(value, path)


def _join(values: Sequence[object], axis: int, pads: bool) -> torch.Tensor | None:
    parts = [value for value in values if isinstance(value, torch.Tensor)]
    if len(parts) < len(values) or not all(part.ndim == parts[0].ndim > axis for part in parts):
        return None
    if len({(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) == 1:
        return torch.cat(parts, axis)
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


def _synthetic_pair(example: Item) -> Sequence[object]:
    """Two items that differ in every dimension that a processor may pad."""
    random = np.random.default_rng(0)
    if example.modality == "audio":
        rate = cast(tuple[object, int], example.media)[1]
        return [(random.uniform(-0.5, 0.5, n).astype("f4"), rate) for n in (rate // 2, 2 * rate)]
    if example.modality == "image":
        shapes = ((40, 150, 3), (700, 520, 3))
        return [Image.fromarray(random.integers(256, size=shape, dtype="u1")) for shape in shapes]
    return [
        (
            random.integers(256, size=(count, *size, 3), dtype="u1"),
            {"fps": 2.0, "total_num_frames": count, "frames_indices": list(range(count))},
        )
        for count, size in ((4, (64, 160)), (6, (128, 96)))
    ]
