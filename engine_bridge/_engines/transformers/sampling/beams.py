"""Beam search that gives the same sequences as `generate`, but can pause after each token.

The search in transformers runs to its end in one call, and draws from the global random state.
"""

import dataclasses
import math
import time

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.transformers.sampling.sequence import Sequence, top_logprobs
from promptwire.inputs import InputError

_DEAD = -1e9  # the score of an empty or finished beam


@dataclasses.dataclass(frozen=True)
class _Beam:
    score: float
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top: list[dict[int, float]] = dataclasses.field(default_factory=list)
    parent: int = 0


class BeamSearch:
    """The running and finished beams of one request."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._params = sequence.request.params
        self._width = sequence.num_beams
        self._length_penalty = sequence.extra.get("length_penalty", 1.0)
        self._running = [_Beam(0.0)] + [_Beam(_DEAD)] * (self._width - 1)
        self._finished: list[_Beam] = []

    @property
    def last_tokens(self) -> list[int]:
        return [beam.tokens[-1] for beam in self._running]

    @property
    def parents(self) -> list[int]:
        """For each beam, the row of the last step that it continues."""
        return [beam.parent for beam in self._running]

    def extend(self, logits: Tensor) -> bool:
        """Grow the beams by one token, and return whether the search continues."""
        candidates = self._candidates(logits.log_softmax(-1))
        length = len(candidates[0].tokens)
        timed_out = time.monotonic() > self._sequence.deadline
        last = timed_out or length >= self._sequence.request.max_tokens
        self._running = []
        for rank, beam in enumerate(candidates):
            if not last and beam.tokens[-1] not in self._params.stop_token_ids:
                self._running.append(beam)
                continue
            self._running.append(dataclasses.replace(beam, score=beam.score + _DEAD))
            if rank < self._width and beam.score > _DEAD / 2:
                score = beam.score / length**self._length_penalty
                self._finished.append(dataclasses.replace(beam, score=score))
        for beams in (self._running, self._finished):
            beams.sort(key=lambda beam: -beam.score)
            del beams[self._width :]
        return self._running[0].score > _DEAD / 2 and self._can_improve(length)

    def _candidates(self, logprobs: Tensor) -> list[_Beam]:
        """The best continuations: enough to fill every beam even if all stop ids are there."""
        running = self._running
        scores = self._sequence.apply_processors([beam.tokens for beam in running], logprobs)
        scores = (scores + scores.new_tensor([[beam.score] for beam in running])).flatten()
        scores = scores.nan_to_num(nan=-math.inf, neginf=-math.inf)
        count = min(max(2, 1 + len(self._params.stop_token_ids)) * self._width, len(scores))
        order = scores
        if self._params.temperature:
            noise = torch.empty_like(scores).exponential_(generator=self._sequence.generator)
            order = scores.softmax(-1) / noise
        picks = order.topk(count).indices
        picks = picks[scores[picks].argsort(descending=True, stable=True)]
        tops = top_logprobs(logprobs, self._params.logprobs)
        candidates = []
        for pick, score, logprob in zip(
            picks.tolist(), scores[picks].tolist(), logprobs.flatten()[picks].tolist(), strict=True
        ):
            row, token = divmod(pick, logprobs.shape[1])
            old = running[row]
            tokens, top = [*old.tokens, token], [*old.top, tops[row]]
            candidates.append(_Beam(score, tokens, [*old.logprobs, logprob], top, row))
        return candidates

    def _can_improve(self, length: int) -> bool:
        """Whether a running beam could still beat the worst finished one."""
        if len(self._finished) < self._width:
            return True
        early_stopping = self._sequence.extra.get("early_stopping", False)
        if early_stopping is True:
            return False
        if early_stopping == "never" and self._length_penalty > 0:
            length = self._sequence.request.max_tokens
        best = self._running[0].score / math.pow(length, self._length_penalty)
        return best > self._finished[-1].score

    def answer(self, sequence: Sequence) -> None:
        """Send the reply whose rank is the sequence's index."""
        if sequence.request.index >= len(self._finished):
            found = f"only {len(self._finished)} of {sequence.request.count} replies"
            sequence.fail(InputError(f"the request's bans and constraints leave {found}"))
            return
        beam = self._finished[sequence.request.index]
        stopped = beam.tokens[-1] in self._params.stop_token_ids
        sequence.extend(beam.tokens, beam.logprobs, beam.top, "stop" if stopped else "length")
