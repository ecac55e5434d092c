"""Decides which sequences run, and in which batches."""

from collections.abc import Iterator
from contextlib import contextmanager

from promptwire.engine_bridge._engines.transformers.cache import (
    PrefixCache,
    States,
    shared_positions,
)
from promptwire.engine_bridge._engines.transformers.model import BorrowedModel, Options
from promptwire.engine_bridge._engines.transformers.sampling import Sequence
from promptwire.engine_bridge._engines.transformers.scheduling.batch import (
    PREFILL_TOKENS,
    Batch,
    can_batch,
    prefill_batches,
)
from promptwire.engine_bridge._engines.transformers.scheduling.unbatched import Unbatched

_WORTH_WAITING = 32
"""A sequence waits for another one's prefill if it can then reuse this many more positions."""


class Scheduler:
    """The waiting and running sequences, and the prefix cache. Only the worker thread uses it."""

    def __init__(self, options: Options, borrowed: BorrowedModel) -> None:
        self._options = options
        self._borrowed = borrowed
        self._cached_version = 0
        self.prefixes = PrefixCache(options.prefix_cache_bytes)
        self._waiting: list[Sequence] = []
        self._running: list[Batch | Unbatched] = []
        self._stale: set[Sequence] = set()
        """Sequences that started before the model changed. Their KV states are not cached."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def round(self) -> Iterator[Batch | Unbatched]:
        """Yield the batches that run in this round. The caller passes each to `step`.

        A round admits waiting sequences, prefills a limited number of prompt tokens, merges the
        batches that are decoding, and gives every reply one more token.
        """
        self._remove_ended()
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
            if isinstance(run, Unbatched) or run.decoding:
                yield run

    def clear(self) -> None:
        self._waiting, self._running = [], []
        self._stale.clear()
        self.prefixes.clear()

    def step(self, run: Batch | Unbatched) -> None:
        """Make one model call for a batch or an unbatched request."""
        with self._retry_on_error(run):
            run.step()
            if isinstance(run, Batch):
                for sequence in run.sequences:
                    if sequence.prompt_awaited and sequence.started:
                        sequence.prompt_awaited = False
                        self._cache_states(run, sequence)

    @contextmanager
    def _retry_on_error(self, *runs: Batch | Unbatched) -> Iterator[None]:
        """If the block fails, restart each sequence alone, so that only the one at fault fails."""
        sequences = [sequence for run in runs for sequence in run.sequences]
        try:
            yield
        except Exception as error:
            self._running = [run for run in self._running if run not in runs]
            self._stale.difference_update(sequences)
            self._retry(sequences, error)

    def _retry(self, sequences: list[Sequence], error: Exception) -> None:
        # If memory ran out, free the prefix cache before the retry.
        if isinstance(error, MemoryError) or "memory" in str(error):
            self.prefixes.clear()
        for sequence in sequences:
            if len(sequences) == 1 or not can_batch(sequence):
                sequence.fail(error)
            else:
                sequence.isolated = True
                self._waiting.insert(0, sequence)

    def _remove_ended(self) -> None:
        for run in list(self._running):
            with self._retry_on_error(run):
                ended = [sequence for sequence in run.sequences if sequence.ended]
                if isinstance(run, Batch):
                    for sequence in ended:
                        self._cache_states(run, sequence)
                self._stale.difference_update(ended)
                run.drop_ended()
        self._running = [run for run in self._running if run.sequences]

    def _cache_states(self, batch: Batch, sequence: Sequence) -> None:
        # A sampled token proves that the states hold no NaN, which would spread to others.
        valid = sequence.started and sequence not in self._stale
        if valid and self._can_cache(sequence) and (states := batch.states_of(sequence)):
            self.prefixes.add(sequence.key, states, sequence.request.session_id)

    def _can_cache(self, sequence: Sequence) -> bool:
        return bool(self.prefixes.max_bytes) and not sequence.network.is_encoder_decoder

    def _merge_batches(self) -> None:
        batches = [run for run in self._running if isinstance(run, Batch) and run.decoding]
        kept: list[Batch] = []
        for batch in sorted(batches, key=lambda batch: batch.width):
            host = next((k for k in kept if k in self._running and k.can_join(batch)), None)
            if host is None:
                kept.append(batch)
                continue
            with self._retry_on_error(host, batch):
                host.join(batch)
                self._running.remove(batch)

    def _admit(self) -> None:
        """Start the waiting sequences that fit, each from its longest cached prefix."""
        running = [sequence for run in self._running for sequence in run.sequences]
        if not self._waiting or len(running) >= self._options.max_num_seqs:
            return
        if (version := self._borrowed.version()) != self._cached_version:
            self._cached_version = version
            self.prefixes.clear()
            self._stale.update(running)
        known: dict[Sequence, tuple[int, States]] = {}
        candidates, self._waiting = self._waiting, []
        full = False
        for sequence in candidates:
            if sequence.ended:
                continue
            if not self._has_room(sequence, running, full):
                full = True
                self._waiting.append(sequence)
                continue
            try:
                if not can_batch(sequence):
                    self._run_unbatched(sequence)
                elif (found := self._lookup(sequence, running)) is None:
                    self._waiting.append(sequence)
                    continue
                else:
                    known[sequence] = found
                running.append(sequence)
            except Exception as error:
                sequence.fail(error)
        for group in prefill_batches(known):
            try:
                self._running.append(Batch(group, [known[sequence] for sequence in group]))
            except Exception as error:
                self._retry(group, error)

    def _has_room(self, sequence: Sequence, running: list[Sequence], full: bool) -> bool:
        """Whether a sequence may start. `full` means that an earlier one is still waiting.

        Long prompts start in order. A short one may overtake them, since it needs little memory.
        """
        options = self._options
        if len(running) >= options.max_num_seqs:
            return False
        short = options.max_running_tokens // options.max_num_seqs
        if len(sequence.ids) <= short:
            return True
        used = sum(len(other.ids) for other in running if other.prompt_length > short)
        return not full and (not used or used + len(sequence.ids) <= options.max_running_tokens)

    def _run_unbatched(self, sequence: Sequence) -> None:
        for run in self._running:
            if isinstance(run, Unbatched) and run.serves(sequence):
                run.sequences.append(sequence)
                return
        self._running.append(Unbatched(sequence))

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
        sequence.cached_tokens = length
        return length, states
