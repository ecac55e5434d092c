"""Temperature, `min_p`, `top_k` and `top_p` for many rows at once, each with its own values.

They keep exactly the ids that the warpers of transformers keep, and read nothing from the device.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from promptwire.engine_bridge._engines.shared import MIN_TEMPERATURE
from promptwire.inputs import SamplingParams

_MAX_TEMPERATURE = torch.finfo(torch.float32).max


def apply_filters(scores: Tensor, params: Sequence[SamplingParams | None], keep: int = 1) -> None:
    """Change `(rows, vocabulary)` scores in place. Each row keeps at least `keep` ids.

    A row is left alone if its `params` are `None` or greedy.
    """
    sampled = {row: p for row, p in enumerate(params) if p is not None and p.temperature}
    temperatures = [1.0] * len(params)
    for row, p in sampled.items():
        temperatures[row] = min(max(p.temperature, MIN_TEMPERATURE), _MAX_TEMPERATURE)
    if any(temperature != 1 for temperature in temperatures):
        scores /= _column(scores, temperatures)
    keep = min(keep, scores.shape[1])
    for find_removed, values in (
        (_below_min_p, {row: p.min_p for row, p in sampled.items() if p.min_p}),
        (_outside_top_k, {row: p.top_k for row, p in sampled.items() if p.top_k}),
        (_outside_top_p, {row: p.top_p for row, p in sampled.items() if p.top_p < 1}),
    ):
        if len(values) == len(scores):
            scores.masked_fill_(find_removed(scores, list(values.values()), keep), -math.inf)
        elif values:
            part = scores[list(values)]
            removed = find_removed(part, list(values.values()), keep)
            scores[list(values)] = part.masked_fill_(removed, -math.inf)


def _column(like: Tensor, values: Sequence[float]) -> Tensor:
    return like.new_tensor(values)[:, None]


def _below_min_p(scores: Tensor, shares: Sequence[float], keep: int) -> Tensor:
    probabilities = scores.softmax(-1)
    best = probabilities.topk(keep)
    removed = probabilities < _column(scores, shares) * best.values[:, :1]
    return removed.scatter_(1, best.indices, False)


def _outside_top_k(scores: Tensor, counts: Sequence[float], keep: int) -> Tensor:
    last = [min(max(int(count), keep), scores.shape[1]) - 1 for count in counts]
    best = scores.topk(max(last) + 1).values
    return scores < best.gather(1, torch.tensor(last, device=scores.device)[:, None])


def _outside_top_p(scores: Tensor, shares: Sequence[float], keep: int) -> Tensor:
    limits = _column(scores, [1 - share for share in shares])
    if not scores.is_cpu:
        return _tail_by_sorted_ids(scores, limits, keep)
    # NumPy sorts the values alone over ten times as fast as torch sorts them with their ids.
    ascending = torch.from_numpy(np.sort(scores.numpy()))
    count = _is_in_tail(ascending, limits, keep).sum(-1, keepdim=True)
    lowest_kept = ascending.gather(1, count)
    removed = scores < lowest_kept
    # Where the cut falls between equal scores, only torch's order says which of them stay.
    split = (torch.searchsorted(ascending, lowest_kept) < count)[:, 0]
    removed[split] = _tail_by_sorted_ids(scores[split], limits[split], keep)
    return removed


def _tail_by_sorted_ids(scores: Tensor, limits: Tensor, keep: int) -> Tensor:
    ascending, ids = scores.sort()
    in_tail = _is_in_tail(ascending, limits, keep)
    return in_tail.scatter(1, ids, in_tail)


def _is_in_tail(ascending: Tensor, limits: Tensor, keep: int) -> Tensor:
    in_tail = ascending.softmax(-1).cumsum_(-1) <= limits
    in_tail[:, -keep:] = False
    return in_tail
