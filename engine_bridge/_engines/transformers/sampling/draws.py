"""Picks an id from each row of scores. It reads nothing from the device.

`torch.multinomial` is not used, because its assertion on a row of NaNs can disable a GPU.
"""

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.transformers.sampling.sequence import Sequence

# Probabilities are summed as whole multiples of 1 / _SCALE. A parallel sum of floats rounds
# differently at each position, which could give a removed id a chance.
_SCALE = 2**40


def choose(sequences: list[Sequence], scores: Tensor) -> Tensor:
    """The best id of each greedy row, and a random one of each other row."""
    tokens = scores.argmax(-1)
    drawing = [row for row, sequence in enumerate(sequences) if sequence.draws]
    if rows := [row for row in drawing if sequences[row].seed is None]:
        tokens[rows] = _draw(scores[rows].softmax(-1), sequences[rows[0]].generator)
    if rows := [row for row in drawing if sequences[row].seed is not None]:
        generators = [sequences[row].generator for row in rows]
        tokens[rows] = _draw_like_multinomial(scores[rows].softmax(-1), generators)
    return tokens


def _draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Inverse transform sampling, which takes one random number for a row."""
    sums = probabilities.nan_to_num_().mul_(_SCALE).long().cumsum_(-1)
    numbers = torch.randint(2**62, (len(sums), 1), generator=generator, device=sums.device)
    points = numbers % sums[:, -1:].clamp(min=1)
    # A row of NaNs sums to 0. Its sequence fails later, but until then its id must be in range.
    return torch.searchsorted(sums, points, right=True)[:, 0].clamp_(max=sums.shape[1] - 1)


def _draw_like_multinomial(probabilities: Tensor, generators: list[torch.Generator]) -> Tensor:
    """The ids that `model.generate` draws from these seeds. It takes a number for every id."""
    noise = torch.empty_like(probabilities)
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    return probabilities.div_(noise.clamp_(min=torch.finfo(noise.dtype).tiny)).argmax(-1)
