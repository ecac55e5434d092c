"""What has been sampled: ids with their logprobs, and the beams of a search."""

import dataclasses
from typing import NamedTuple

from torch import Tensor


class Token(NamedTuple):
    """A sampled id. Its logprobs mean nothing unless the request asked for them."""

    id: int
    logprob: float
    top: dict[int, float]
    version: str | None


class Beam(NamedTuple):
    score: float
    tokens: list[Token]
    parent: int = 0
    """The row of the last step that it continues."""


@dataclasses.dataclass
class Beams:
    """The state of a beam search, which outlasts a pause. Each list has the best beam first."""

    running: list[Beam] = dataclasses.field(default_factory=list)
    finished: list[Beam] = dataclasses.field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.running[0].tokens) if self.running else 0


def top_logprobs(logprobs: Tensor, count: int | None) -> list[dict[int, float]]:
    if not count:
        return [{} for _ in range(len(logprobs))]
    values, tokens = logprobs.topk(min(count, logprobs.shape[1]))
    rows = zip(tokens.tolist(), values.tolist(), strict=True)
    return [dict(zip(*row, strict=True)) for row in rows]
