"""Errors inside the server engine. A caller sees them as a plain `EngineError`."""

from typing import Literal

from promptwire.inputs import EngineError


class RetryableError(EngineError):
    """A failure that a retry, or another server, may avoid.

    Attributes:
        kind: "busy" if the server asked us to slow down, "failed" if it failed only this request,
            and "down" if it seems to have stopped.
        retry_after: The seconds that the server asked us to wait.
    """

    def __init__(
        self,
        message: str,
        kind: Literal["busy", "failed", "down"] = "down",
        retry_after: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after


class MalformedReplyError(Exception):
    """A reply that breaks the server's protocol. The message never quotes the reply."""


class MissingRouteError(RetryableError):
    """The server has no such route, or no such model."""
