"""Scores the continuations of one context, which is computed once."""

import math
from collections.abc import Collection, Generator, Iterator

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.transformers.cache import States
from promptwire.engine_bridge._engines.transformers.sampling import Sequence
from promptwire.engine_bridge._engines.transformers.scheduling.batch import Batch, can_batch
from promptwire.engine_bridge._engines.transformers.scheduling.solo import Solo
from promptwire.engine_bridge._engines.transformers.scheduling.unbatched import start_loop
from promptwire.engine_bridge._protocol import Likelihood
from promptwire.inputs import prompt_side

_MAX_POSITIONS = 16_384  # in the rows of one call, each of which has a copy of the context
_MAX_STEPS = 32
"""Without batching, a longer continuation is cheaper in one call with its context."""


class Scoring(Solo):
    """A sequence that has `continuations`. It sends their likelihoods, and samples nothing."""

    def __init__(self, sequence: Sequence, known: tuple[int, States], max_rows: int) -> None:
        super().__init__(sequence)
        self._context = Batch([sequence], [known]) if can_batch(sequence) else None
        self._max_rows = max_rows
        self._continuations = sequence.continuations
        self._logprobs = [0.0] * len(self._continuations)
        self._is_greedy = [True] * len(self._continuations)
        self._is_done = False

    def states_of(self, sequence: Sequence) -> States:
        # Only a result proves that the states hold no NaN, which would spread to others.
        return self._context.row_states(0) if self._context and self._is_done else {}

    def remove(self, sequences: Collection[Sequence]) -> None:
        super().remove(sequences)
        if not self.sequences:
            self._context = None

    def _run(self) -> Generator[None, None, None]:
        yield from self._in_batches(self._context) if self._context else self._one_by_one()
        if any(map(math.isnan, self._logprobs)):
            self._first.fail(self._first.invalid_logits())
            return
        self._is_done = True
        pairs = zip(self._logprobs, self._is_greedy, strict=True)
        self._first.finish([Likelihood(logprob=value, is_greedy=top) for value, top in pairs])

    def _in_batches(self, context: Batch) -> Iterator[None]:
        while context.unread:
            last = context.forward(all_logits=False)[0, -1].clone()
            yield
        self._add_first_ids(last)
        for group in self._groups():
            # Padding on the right changes nothing before it.
            width = len(self._continuations[group[-1]]) - 1
            tails = [self._continuations[index][:-1] for index in group]
            batch = context.branch([tail + tail[-1:] * (width - len(tail)) for tail in tails])
            while batch.unread:
                start = 1 + width - batch.unread
                for index, logits in zip(group, batch.forward(all_logits=True), strict=True):
                    self._add(index, start, logits)
                yield

    def _groups(self) -> Iterator[list[int]]:
        """The continuations of more than one id, by rising length, in groups for one batch."""
        lengths = {i: len(ids) for i, ids in enumerate(self._continuations) if len(ids) > 1}
        group: list[int] = []
        for index in sorted(lengths, key=lengths.__getitem__):
            positions = (len(group) + 1) * self._first.kv_tokens(lengths[index])
            if group and (len(group) == self._max_rows or positions > _MAX_POSITIONS):
                yield group
                group = []
            group.append(index)
        if group:
            yield group

    def _one_by_one(self) -> Iterator[None]:
        """For a model whose state cannot be sliced. Each continuation starts from a copy of it."""
        context = None
        for index, ids in enumerate(self._continuations):
            if self._needs_one_call(ids):
                logits = start_loop(self._first, ids[:-1]).prefill(len(ids))
                self._add(index, 0, logits[0, -len(ids) :])
                yield
                continue
            if context is None:
                context = start_loop(self._first)
                last = context.prefill(1)[0, -1:].clone()
            self._add(index, 0, last)
            loop = context.fork() if len(ids) > 1 else context
            for position, token in enumerate(ids[:-1], 1):
                yield
                self._add(index, position, loop.advance([token])[0, -1:])

    def _needs_one_call(self, ids: list[int]) -> bool:
        sequence = self._first
        # Media and token types come with masks of the context's length, which only steps extend.
        if sequence.media or "token_type_ids" in prompt_side(sequence.request.inputs):
            return False
        changes_rope = sequence.prompt_length + len(ids) > sequence.network.fixed_rope_length
        return changes_rope or len(ids) > _MAX_STEPS

    def _add_first_ids(self, logits: Tensor) -> None:
        """Score the first id of every continuation, by the context's last logits."""
        ids = torch.tensor([ids[0] for ids in self._continuations], device=logits.device)
        self._logprobs = logits.float().log_softmax(-1)[ids].tolist()
        self._is_greedy = (ids == logits.argmax()).tolist()

    def _add(self, index: int, start: int, logits: Tensor) -> None:
        """Score a continuation's ids from `start` on, given the logits that predict them."""
        if tokens := self._continuations[index][start : start + len(logits)]:
            logits = logits[: len(tokens)].float()
            ids = torch.tensor(tokens, device=logits.device)
            self._logprobs[index] += sum(
                logits.log_softmax(-1).gather(1, ids[:, None])[:, 0].tolist()
            )
            self._is_greedy[index] &= torch.equal(logits.argmax(-1), ids)
