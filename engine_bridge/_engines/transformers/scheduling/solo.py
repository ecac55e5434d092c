"""The base of the work that shares no model call with other requests."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator

from promptwire.engine_bridge._engines.transformers.cache import States
from promptwire.engine_bridge._engines.transformers.sampling import Sequence


class Solo(ABC):
    """Work that is written as a generator, which yields after each model call."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequences = [sequence]
        self._first = sequence
        self._steps = self._run()

    @abstractmethod
    def _run(self) -> Generator[None, None, None]: ...

    def step(self) -> None:
        with self._first.network.original_rope():
            next(self._steps, None)

    def states_of(self, sequence: Sequence) -> States:
        """The KV states that are worth caching."""
        return {}

    def remove(self, sequences: Collection[Sequence]) -> None:
        self.sequences = [sequence for sequence in self.sequences if sequence not in sequences]
        if not self.sequences:
            self._steps.close()  # This frees its tensors now, and not at a garbage collection.
