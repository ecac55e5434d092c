"""Decides which sequences run, and in which batches."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from promptwire.engine_bridge._engines.transformers.cache import (
    PrefixCache,
    States,
    shared_positions,
)
from promptwire.engine_bridge._engines.transformers.model import (
    BorrowedModel,
    Network,
    Options,
    TooLargeError,
    is_out_of_memory,
)
from promptwire.engine_bridge._engines.transformers.sampling import Sequence
from promptwire.engine_bridge._engines.transformers.scheduling.batch import (
    PREFILL_TOKENS,
    Batch,
    can_batch,
    prefill_batches,
)
from promptwire.engine_bridge._engines.transformers.scheduling.budget import Budget
from promptwire.engine_bridge._engines.transformers.scheduling.likelihood import Scoring
from promptwire.engine_bridge._engines.transformers.scheduling.solo import Solo
from promptwire.engine_bridge._engines.transformers.scheduling.unbatched import Unbatched
from promptwire.inputs import EngineError

Run: TypeAlias = Batch | Solo

_WORTH_WAITING = 32
"""A sequence waits for another one's prefill if it can then reuse this many more positions."""


class Scheduler:
    """The waiting and running sequences, and the prefix cache. Only the worker thread uses it.

    A running sequence can be paused: it loses its KV states, keeps everything else, and waits to
    start again. That is how the engine frees memory, retries a failed call and changes weights.
    """

    def __init__(self, options: Options, network: Network, borrowed: BorrowedModel) -> None:
        self._budget = Budget(options, network)
        self._borrowed = borrowed
        self._cached_version = 0
        self.prefixes = PrefixCache(options.prefix_cache_bytes)
        self._waiting: list[Sequence] = []
        self._running: list[Run] = []
        self._stale: set[Sequence] = set()
        """Sequences that started before the model changed. Their KV states are not cached."""
        self._policy_version: str | None = None
        self._has_mixed_weights = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, sequence: Sequence) -> None:
        if not self.busy:
            self._budget.reset()
        self._waiting.append(sequence)

    def round(self) -> Iterator[Run]:
        """Yield the batches that run in this round. The caller passes each to `step`.

        A round admits waiting sequences, prefills a limited number of prompt tokens, merges the
        batches that are decoding, and gives every reply one more token.
        """
        self._remove_ended()
        self._pause(self._budget.excess(self._counted()))
        self._admit()
        prefilling = [run for run in self._running if isinstance(run, Batch) and not run.decoding]
        # Short prompts go first. The oldest batch always runs, so that it cannot starve.
        budget = 2 * PREFILL_TOKENS
        for batch in sorted(prefilling, key=lambda batch: batch.unread):
            if budget > 0 or batch is prefilling[0]:
                budget -= min(PREFILL_TOKENS, batch.unread * len(batch.sequences))
                yield batch
        self._remove_ended()
        self._merge_batches()
        for run in list(self._running):
            if isinstance(run, Solo) or run.decoding:
                yield run

    def step(self, run: Run) -> None:
        """Make one model call."""
        with self._retry_on_error(run.sequences):
            run.step()
            for sequence in run.sequences:
                if sequence.prompt_awaited and sequence.started:
                    sequence.prompt_awaited = False
                    self._cache_states(run, sequence)

    def drop_states(self) -> None:
        """Forget all KV states. The running sequences compute theirs again."""
        self._pause([sequence for run in self._running for sequence in run.sequences])
        self.prefixes.clear()

    def load_weights(self, load: Callable[[], None], version: str) -> None:
        """Call `load`. If it fails, so does every sequence until a later one succeeds."""
        self.drop_states()
        self._has_mixed_weights = True
        load()
        self._has_mixed_weights, self._policy_version = False, version

    def clear(self) -> None:
        self.drop_states()
        self._waiting = []

    def _counted(self) -> list[Sequence]:
        """The running sequences. Those that share a beam search count as one."""
        return [
            s
            for run in self._running
            for s in run.sequences[: 1 if isinstance(run, Solo) else None]
        ]

    def _remove(self, sequences: Collection[Sequence]) -> None:
        for run in list(self._running) if sequences else ():
            with self._retry_on_error(run.sequences):
                run.remove(sequences)
        self._running = [run for run in self._running if run.sequences]
        self._stale.difference_update(sequences)

    def _pause(self, sequences: Collection[Sequence]) -> None:
        paused = set(sequences)
        for run in self._running:
            if isinstance(run, Solo) and not paused.isdisjoint(run.sequences):
                paused.update(run.sequences)
        self._remove(paused)
        if paused:
            self._waiting = sorted(paused.union(self._waiting), key=lambda s: s.arrival)

    @contextmanager
    def _retry_on_error(self, sequences: list[Sequence]) -> Iterator[None]:
        """If the block fails, start the sequences again so that only the one at fault fails."""
        try:
            yield
        except Exception as error:
            failure = self._prepare_retry(sequences, error)
            for sequence in sequences if failure else ():
                sequence.fail(failure or error)
            self._pause(sequences)

    def _prepare_retry(self, sequences: list[Sequence], error: Exception) -> Exception | None:
        """Arrange for the next try to share less. If it shared nothing, return the final error."""
        if not is_out_of_memory(error):
            for sequence in sequences:
                sequence.isolated = True
            return error if len(sequences) == 1 or not can_batch(sequences[0]) else None
        own = len(sequences) if can_batch(sequences[0]) else 1
        running = own + len(set(self._counted()).difference(sequences))
        if running == self._budget.max_sequences == 1 and not self.prefixes.size:
            failure = TooLargeError(
                "the request does not fit in the device's memory even alone; shorten it, "
                f"or free some memory: {error}"
            )
            failure.__cause__ = error
            return failure
        self.prefixes.clear()
        self._budget.shrink(running)
        return None

    def _remove_ended(self) -> None:
        ended = [(run, s) for run in self._running for s in run.sequences if s.ended]
        for run, sequence in ended:
            self._cache_states(run, sequence)
        self._remove({sequence for _, sequence in ended})
        self._budget.grow(len(ended))

    def _cache_states(self, run: Run, sequence: Sequence) -> None:
        if sequence in self._stale or not self._can_cache(sequence):
            return
        try:
            if states := run.states_of(sequence):
                self.prefixes.add(sequence.key, states, sequence.request.session_id)
        except (RuntimeError, MemoryError):  # There is no room for the copy.
            self.prefixes.clear()

    def _can_cache(self, sequence: Sequence) -> bool:
        reusable = can_batch(sequence) and not sequence.network.is_encoder_decoder
        return reusable and bool(self.prefixes.max_bytes)

    def _merge_batches(self) -> None:
        batches = [run for run in self._running if isinstance(run, Batch) and run.decoding]
        kept: list[Batch] = []
        for batch in sorted(batches, key=lambda batch: batch.width):
            host = next((k for k in kept if k.sequences and k.can_join(batch)), None)
            if host is None:
                kept.append(batch)
                continue
            with self._retry_on_error(host.sequences + batch.sequences):
                host.join(batch)
                self._running.remove(batch)

    def _admit(self) -> None:
        """Start the waiting sequences that fit, each from its longest cached prefix."""
        running = self._counted()
        if not self._waiting or len(running) >= self._budget.max_sequences:
            return
        self._notice_changed_model(running)
        known: dict[Sequence, tuple[int, States]] = {}
        candidates, self._waiting = self._waiting, []
        full = False
        for sequence in candidates:
            if self._has_mixed_weights:
                sequence.fail(EngineError("an update of the weights failed midway"))
            if sequence.ended or self._join_search(sequence):
                continue
            if not self._budget.has_room(sequence, running, overtakes=full):
                full = True
                self._waiting.append(sequence)
                continue
            with self._retry_on_error([sequence]):
                if (found := self._lookup(sequence, running)) is None:
                    self._waiting.append(sequence)
                    continue
                sequence.version = self._policy_version
                if sequence.continuations:
                    self._running.append(Scoring(sequence, found, self._budget.max_sequences))
                elif can_batch(sequence):
                    known[sequence] = found
                else:
                    self._running.append(Unbatched(sequence))
                running.append(sequence)
        for group in prefill_batches(known):
            with self._retry_on_error(group):
                self._running.append(Batch(group, [known[sequence] for sequence in group]))

    def _notice_changed_model(self, running: list[Sequence]) -> None:
        if (version := self._borrowed.version()) != self._cached_version:
            self._cached_version = version
            self.prefixes.clear()
            self._stale.update(running)

    def _join_search(self, sequence: Sequence) -> bool:
        """Add the sequence to a running beam search that it can share, if there is one."""
        searches = (run for run in self._running if isinstance(run, Unbatched))
        return sequence.num_beams > 1 and any(run.join(sequence) for run in searches)

    def _lookup(self, sequence: Sequence, running: list[Sequence]) -> tuple[int, States] | None:
        """The length and states of the sequence's longest cached prefix.

        Returns `None` if the sequence should wait, because another one is prefilling a much longer
        shared prefix.
        """
        if not self._can_cache(sequence) or sequence.needs_prompt_logits:
            return 0, {}
        key = sequence.key
        length, states = self.prefixes.find(key)
        length = sequence.media.usable_prefix(
            min(length, len(sequence.ids) - 1),  # The last position must run, for its logits.
            has_custom_positions=sequence.custom_positions is not None,
        )
        for other in running if len(sequence.ids) > length + _WORTH_WAITING else ():
            if not other.started and not other.ended and can_batch(other):
                shared = min(shared_positions(key, other.key), len(sequence.ids) - 1)
                if shared >= max(length + _WORTH_WAITING, len(other.ids) // 2, sequence.media.end):
                    other.prompt_awaited = True
                    return None
        if not sequence.started:
            sequence.cached_tokens = length
        return length, states
