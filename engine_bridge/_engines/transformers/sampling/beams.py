"""Beam search that gives the same sequences as `generate`, but can pause after each token.

The search in transformers runs to its end in one call, and draws from the global random state.
"""

import math
import time

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.transformers.sampling.filters import apply_filters
from promptwire.engine_bridge._engines.transformers.sampling.sequence import Sequence
from promptwire.engine_bridge._engines.transformers.sampling.tokens import Beam, Token, top_logprobs
from promptwire.inputs import InputError

_DEAD = -1e9  # the score of an empty or finished beam


class BeamSearch:
    """The steps of one request's search. It continues from the sequence's `beams`."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._params = sequence.request.params
        self._width = sequence.num_beams
        self._length_penalty = sequence.extra.get("length_penalty", 1.0)
        self._beams = beams = sequence.beams
        beams.running = beams.running or [Beam(0.0, [])] + [Beam(_DEAD, [])] * (self._width - 1)

    @property
    def replies(self) -> list[list[int]]:
        return [[token.id for token in beam.tokens] for beam in self._beams.running]

    @property
    def last_tokens(self) -> list[int]:
        return [beam.tokens[-1].id for beam in self._beams.running]

    @property
    def parents(self) -> list[int]:
        return [beam.parent for beam in self._beams.running]

    def extend(self, logits: Tensor) -> bool:
        """Grow the beams by one token, and return whether the search continues."""
        self._sequence.check_beam_tokens(1)
        candidates = self._candidates(logits.log_softmax(-1))
        length = len(candidates[0].tokens)
        timed_out = time.monotonic() > self._sequence.deadline
        last = timed_out or length >= self._sequence.request.max_tokens
        running = self._beams.running = []
        for rank, beam in enumerate(candidates):
            if not last and beam.tokens[-1].id not in self._params.stop_token_ids:
                running.append(beam)
                continue
            running.append(beam._replace(score=beam.score + _DEAD))
            if rank < self._width and beam.score > _DEAD / 2:
                score = beam.score / length**self._length_penalty
                self._beams.finished.append(beam._replace(score=score))
        for beams in (running, self._beams.finished):
            beams.sort(key=lambda beam: -beam.score)
            del beams[self._width :]
        return running[0].score > _DEAD / 2 and self._can_improve(length)

    def _candidates(self, logprobs: Tensor) -> list[Beam]:
        sequence, running, replies = self._sequence, self._beams.running, self.replies
        scores = sequence.before_filters(logprobs.clone(), replies)
        apply_filters(scores, [self._params] * len(scores), sequence.processors.keep)
        scores = sequence.after_filters(scores, replies)
        if sequence.logprobs_mode == "processed":
            logprobs = scores.nan_to_num(nan=-math.inf, neginf=-math.inf).log_softmax(-1)
        tops = top_logprobs(logprobs, self._params.logprobs)
        scores = (scores + scores.new_tensor([[beam.score] for beam in running])).flatten()
        scores = scores.nan_to_num(nan=-math.inf, neginf=-math.inf)
        picks = self._pick(scores, logprobs.shape[1])
        candidates = []
        for pick, score, logprob in zip(
            picks.tolist(), scores[picks].tolist(), logprobs.flatten()[picks].tolist(), strict=True
        ):
            row, token = divmod(pick, logprobs.shape[1])
            new = Token(token, logprob, tops[row], sequence.version)
            candidates.append(Beam(score, [*running[row].tokens, new], row))
        return candidates

    def _pick(self, scores: Tensor, vocab_size: int) -> Tensor:
        """The best continuations: enough to fill every beam even if all stop ids are there."""
        stops = self._params.stop_token_ids
        count = min(max(2, 1 + len(stops)) * self._width, len(scores))
        order = scores
        if self._params.temperature:
            noise = torch.empty_like(scores).exponential_(generator=self._sequence.generator)
            order = scores.softmax(-1) / noise
        picks = order.topk(count).indices
        picks = picks[scores[picks].argsort(descending=True, stable=True)]
        # Many stop ids give many picks. Only the first can finish, and as many others continue.
        goes_on = ~torch.isin(picks % vocab_size, picks.new_tensor(stops))
        needed = goes_on & (goes_on.cumsum(0) <= self._width)
        needed[: self._width] = True
        return picks[needed]

    def _can_improve(self, length: int) -> bool:
        """Whether a running beam could still beat the worst finished one."""
        if len(self._beams.finished) < self._width:
            return True
        early_stopping = self._sequence.extra.get("early_stopping", False)
        if early_stopping is True:
            return False
        if early_stopping == "never" and self._length_penalty > 0:
            length = self._sequence.request.max_tokens
        best = self._beams.running[0].score / math.pow(length, self._length_penalty)
        return best > self._beams.finished[-1].score

    def answer(self, sequence: Sequence) -> None:
        """Send the reply whose rank is the sequence's index."""
        finished = self._beams.finished
        if sequence.request.index >= len(finished):
            found = f"only {len(finished)} of {sequence.request.count} replies"
            sequence.fail(InputError(f"the request's bans and constraints leave {found}"))
            return
        tokens = finished[sequence.request.index].tokens
        sequence.extend(
            tokens, "stop" if tokens[-1].id in self._params.stop_token_ids else "length"
        )
