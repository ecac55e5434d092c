"""A session's options, and the seeds that follow from its own."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Literal, TypeAlias

from promptwire.inputs import MAX_SEED
from promptwire.inputs._values import check_bool, check_int, check_keys

OnOverflow: TypeAlias = Literal["error", "drop_oldest_turns"]


@dataclass(frozen=True)
class SessionOptions:
    """The options of `bridge.session`, checked."""

    pin: bool = False
    seed: int | None = None
    on_overflow: OnOverflow = "error"
    forks: int = 0
    """How many forks the session has made. Each gets another seed."""

    def __post_init__(self) -> None:
        check_bool(self.pin, "pin")
        if self.seed is not None:
            vars(self)["seed"] = check_int(self.seed, "seed", -(2**63), MAX_SEED)
        check_keys([self.on_overflow], ("error", "drop_oldest_turns"), noun="on_overflow")
        check_int(self.forks, "forks")

    def split(self) -> "tuple[SessionOptions, SessionOptions]":
        """The options of the session after one more fork, and those of that fork."""
        seed = None if self.seed is None else _derive(self.seed, "fork", self.forks)
        own = dataclasses.replace(self, forks=self.forks + 1)
        return own, dataclasses.replace(self, seed=seed, forks=0)

    def turn_seed(self, given: int | None, turn: int, position: int) -> int | None:
        """The seed of a request. `given` is that of its `SamplingParams`."""
        return given if self.seed is None else _derive(self.seed, given, turn, position)


def _derive(*parts: int | str | None) -> int:
    """A 63-bit seed that is the same in every process, and unrelated to that of other parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1
