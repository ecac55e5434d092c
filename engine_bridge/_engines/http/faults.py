"""The failures that another try, or another server, may not meet, and how long to wait."""

import random
from typing import Literal

from promptwire.inputs import EngineError

MAX_DELAY = 60.0


class ServerFault(EngineError):
    """`busy`: it asks for patience. `failed`: it failed this request. `gone`: it looks dead."""

    def __init__(
        self,
        message: str,
        kind: Literal["busy", "failed", "gone"] = "gone",
        retry_after: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after


class MalformedReplyError(Exception):
    """A reply breaks the server's own protocol. The message quotes none of it."""


def back_off(first_delay: float, retries: int, fault: ServerFault) -> float:
    """Seconds to wait after `retries` earlier retries. Jitter spreads a batch's return."""
    delay = first_delay * 2.0 ** min(retries, 32) * random.uniform(1.0, 1.5)
    return min(max(delay, fault.retry_after), MAX_DELAY)
