"""What a kind of server implements. Every kind is a `Server`, and the rest is opt-in.

A method raises the errors of its `Client`, or `MalformedReplyError`.
"""

from collections.abc import AsyncGenerator
from pathlib import Path
from typing import ClassVar, Protocol, Self

from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest


class Server(Protocol):
    """One running server, which has been checked to serve our model.

    A kind whose /v1/models may not name the model also has a class method `correct_cards(client,
    cards)`, which returns the entries to search. It gets those of every kind of server.
    """

    label: ClassVar[str]
    """The name of this kind of server in error messages."""
    owned_by: ClassVar[str]
    """The `owned_by` in /v1/models that identifies this kind."""
    capabilities: Capabilities
    """What this server was found to do, with the `logprobs_mode` that it has."""
    concurrency: int
    """How many requests it should be given at once."""

    @classmethod
    async def connect(
        cls, client: Client, card: Json, model: LocalModel, options: ServerOptions
    ) -> Self:
        """Check the tokenizer, and find the capabilities. `card` is our entry in /v1/models."""

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        """Make one attempt, without retries. Each output has ids or a finish reason.

        Ids are yielded as they arrive, because the engine gives them the version of that moment.
        """


class WeightsServer(Server, Protocol):
    """A server with the `update_weights` feature. An update pauses it, loads, and resumes it."""

    async def weights_label(self) -> str | None:
        """Ask for the label of its weights. It is `None` for those that it started with."""

    async def pause(self) -> None:
        """Stop sampling, but keep the running requests. It may be paused already."""

    async def load_weights(self, folder: Path, label: str) -> None:
        """Load a whole checkpoint that has been checked, and give it the label. No cached state
        is left afterwards, and that includes the KV cache of the paused requests."""

    async def resume(self) -> None:
        """Go on sampling."""


class SleepingServer(Server, Protocol):
    """A server with the `sleep` feature. It is woken for an update, and then sleeps again."""

    async def sleep(self) -> None:
        """Free the device's memory and the caches, but keep the weights."""

    async def wake(self) -> None:
        """Get ready for requests. It may be awake already."""


class CachingServer(Server, Protocol):
    """A server with the `reset_cache` feature."""

    async def reset_cache(self) -> None:
        """Forget every cached prefix and encoder output."""
