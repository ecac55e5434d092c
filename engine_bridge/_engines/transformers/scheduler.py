"""Which sequences run, and in which batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from promptwire.engine_bridge._engines.transformers.batch import (
    PREFILL_TOKENS,
    Batch,
    can_batch,
    prefill_batches,
)
from promptwire.engine_bridge._engines.transformers.kv import States
from promptwire.engine_bridge._engines.transformers.loading import Options
from promptwire.engine_bridge._engines.transformers.prefix_cache import (
    PrefixCache,
    shared_positions,
)
from promptwire.engine_bridge._engines.transformers.sequence import Sequence
from promptwire.engine_bridge._engines.transformers.unbatched import Unbatched

_WORTH_WAITING = 32  # positions saved by reusing a prompt that is still being read


class Scheduler:
    """Used by the worker's thread alone."""

    def __init__(self, options: Options, model_version: Callable[[], int]) -> None:
        self._options = options
        self._model_version = model_version
        self._cached_version = 0
        self.prefixes = PrefixCache(options.prefix_cache_bytes)
        self.waiting: list[Sequence] = []
        self._running: list[Batch | Unbatched] = []
        self._stale: set[Sequence] = set()
        """Those that began before the model changed, whose states are not kept."""

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._running)

    def round(self) -> Iterator[Callable[[], None]]:
        """The model calls that read some prompts and give every reply one more token."""
        self._retire()
        self._admit()
        reading = [run for run in self._running if isinstance(run, Batch) and not run.decoding]
        # The shortest prompts go first, and the oldest always goes, so that none starves.
        budget = 2 * PREFILL_TOKENS
        for batch in sorted(reading, key=lambda batch: batch.unread):
            if budget > 0 or batch is reading[0]:
                budget -= min(PREFILL_TOKENS, batch.unread * len(batch.sequences))
                yield partial(self._step, batch)
        self._retire()
        self._join()
        for run in list(self._running):
            if isinstance(run, Unbatched) or run.decoding:
                yield partial(self._step, run)

    def clear(self) -> None:
        self.waiting, self._running = [], []
        self._stale.clear()
        self.prefixes.clear()

    def _step(self, run: Batch | Unbatched) -> None:
        with self._isolated(run):
            run.step()
            if isinstance(run, Batch):
                for sequence in run.sequences:
                    if sequence.awaited and sequence.started:
                        sequence.awaited = False
                        self._remember(run, sequence)

    @contextmanager
    def _isolated(self, *runs: Batch | Unbatched) -> Iterator[None]:
        """If a batch fails, its sequences start again one by one, so only the guilty one fails."""
        sequences = [sequence for run in runs for sequence in run.sequences]
        try:
            yield
        except Exception as error:
            self._running = [run for run in self._running if run not in runs]
            self._stale.difference_update(sequences)
            self._retry(sequences, error)

    def _retry(self, sequences: list[Sequence], error: Exception) -> None:
        # Memory may be what ran out.
        if isinstance(error, MemoryError) or "memory" in str(error):
            self.prefixes.clear()
        for sequence in sequences:
            if len(sequences) == 1 or not can_batch(sequence):
                sequence.fail(error)
            else:
                sequence.suspect = True
                self.waiting.insert(0, sequence)

    def _retire(self) -> None:
        for run in list(self._running):
            with self._isolated(run):
                ended = [sequence for sequence in run.sequences if sequence.ended]
                if isinstance(run, Batch):
                    for sequence in ended:
                        self._remember(run, sequence)
                self._stale.difference_update(ended)
                run.drop_ended()
        self._running = [run for run in self._running if run.sequences]

    def _remember(self, batch: Batch, sequence: Sequence) -> None:
        # Only a sampled token shows that the states hold no NaN, which would spread to others.
        sound = sequence.started and sequence not in self._stale
        if sound and self._caches(sequence) and (states := batch.states_of(sequence)):
            self.prefixes.add(sequence.key, states, sequence.request.session_id)

    def _caches(self, sequence: Sequence) -> bool:
        return bool(self.prefixes.max_bytes) and not sequence.network.side

    def _join(self) -> None:
        batches = [run for run in self._running if isinstance(run, Batch) and run.decoding]
        kept: list[Batch] = []
        for batch in sorted(batches, key=lambda batch: batch.width):
            host = next((k for k in kept if k in self._running and k.can_join(batch)), None)
            if host is None:
                kept.append(batch)
                continue
            with self._isolated(host, batch):
                host.join(batch)
                self._running.remove(batch)

    def _admit(self) -> None:
        running = [sequence for run in self._running for sequence in run.sequences]
        if not self.waiting or len(running) >= self._options.max_num_seqs:
            return
        if (version := self._model_version()) != self._cached_version:
            self._cached_version = version
            self.prefixes.clear()
            self._stale.update(running)
        known: dict[Sequence, tuple[int, States]] = {}
        candidates, self.waiting = self.waiting, []
        full = False
        for sequence in candidates:
            if sequence.ended:
                continue
            if not self._has_room(sequence, running, full):
                full = True
                self.waiting.append(sequence)
                continue
            try:
                if not can_batch(sequence):
                    self._run_alone(sequence)
                elif (found := self._find(sequence, running)) is None:
                    self.waiting.append(sequence)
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
        """Long prompts keep their order. A short one passes them, since it needs little memory."""
        options = self._options
        if len(running) >= options.max_num_seqs:
            return False
        short = options.max_running_tokens // options.max_num_seqs
        if len(sequence.ids) <= short:
            return True
        used = sum(len(other.ids) for other in running if other.prompt_length > short)
        return not full and (not used or used + len(sequence.ids) <= options.max_running_tokens)

    def _run_alone(self, sequence: Sequence) -> None:
        for run in self._running:
            if isinstance(run, Unbatched) and run.serves(sequence):
                run.sequences.append(sequence)
                return
        self._running.append(Unbatched(sequence))

    def _find(self, sequence: Sequence, running: list[Sequence]) -> tuple[int, States] | None:
        """What the cache has of a sequence, or `None` if it is about to have much more."""
        if not self._caches(sequence) or sequence.needs_prompt_logits:
            return 0, {}
        key = sequence.key
        length, states = self.prefixes.find(key)
        length = sequence.media.usable(
            min(length, len(sequence.ids) - 1),  # The last position is read for its logits.
            has_own_positions=sequence.own_positions is not None,
        )
        for other in running if len(sequence.ids) > length + _WORTH_WAITING else ():
            if not other.started and not other.ended and can_batch(other):
                shared = min(shared_positions(key, other.key), len(sequence.ids) - 1)
                if shared >= max(length + _WORTH_WAITING, len(other.ids) // 2, sequence.media.end):
                    other.awaited = True
                    return None
        sequence.cached_tokens = length
        return length, states
