"""How many sequences and tokens may run at once."""

from promptwire.engine_bridge._engines.transformers.model import Network, Options, free_bytes
from promptwire.engine_bridge._engines.transformers.sampling import Sequence

_MEMORY_SHARE = 0.5  # The rest is for activations, padding, copies and the prefix cache.
_REPLY_RESERVE = 256
"""A sequence starts only if this many more tokens of each reply fit. Few reach `max_tokens`."""


class Budget:
    """The limits on the running sequences. Only the worker thread uses it.

    A sequence is short if `max_num_seqs` of its size fit together. Short ones never wait for
    tokens, and neither does one long one, so that no request can keep all others from running.
    """

    def __init__(self, options: Options, network: Network) -> None:
        self._options = options
        self._devices = network.devices
        self._token_bytes = network.kv_bytes_per_token
        self.max_sequences = options.max_num_seqs
        self._max_tokens = 0

    def reset(self) -> None:
        """Start from the memory that is free now. Nothing may be running."""
        self.max_sequences = self._options.max_num_seqs
        self._max_tokens = self._options.max_running_tokens or int(
            _MEMORY_SHARE * sum(map(free_bytes, self._devices)) / self._token_bytes
        )

    def shrink(self, running: int) -> None:
        """Memory ran out with this many sequences, so run half as many."""
        self.max_sequences = max(1, min(self.max_sequences, running) // 2)

    def grow(self, finished: int) -> None:
        self.max_sequences = min(self._options.max_num_seqs, self.max_sequences + finished)

    def has_room(self, sequence: Sequence, running: list[Sequence], overtakes: bool) -> bool:
        """Whether a sequence may start. Only a short one may overtake one that is waiting."""
        if len(running) >= self.max_sequences:
            return False
        if not self._is_long(sequence):
            return True
        if overtakes:
            return False
        needed = sum(other.kv_tokens(_REPLY_RESERVE) for other in (sequence, *running))
        return needed <= self._max_tokens or not any(map(self._is_long, running))

    def excess(self, running: list[Sequence]) -> list[Sequence]:
        """The long sequences to pause, newest first, because the replies outgrew the budget."""
        over = sum(sequence.kv_tokens(1) for sequence in running) - self._max_tokens
        if over <= 0:
            return []
        candidates = sorted(filter(self._is_long, running), key=lambda sequence: sequence.arrival)
        paused: list[Sequence] = []
        while over > 0 and len(candidates) > 1:
            paused.append(candidates.pop())
            over -= paused[-1].kv_tokens(1)
        return paused

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.kv_tokens(_REPLY_RESERVE) * self._options.max_num_seqs > self._max_tokens
