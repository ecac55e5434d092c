"""The protocol that each kind of server implements, and finding out which kind is at a URL."""

import asyncio
from collections.abc import AsyncGenerator
from typing import ClassVar, Protocol, Self

from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import (
    MalformedReplyError,
    MissingRouteError,
    RetryableError,
)
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.servers import llama_cpp, vllm
from promptwire.engine_bridge._engines.http.servers.identity import find_card
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, InputError


class Server(Protocol):
    """One running server, which has been checked to serve our model."""

    label: ClassVar[str]
    """The name of this kind of server in error messages."""
    owned_by: ClassVar[str]
    """The `owned_by` in /v1/models that identifies this kind."""
    capabilities: Capabilities
    concurrency: int
    """How many requests it should be given at once."""

    @classmethod
    async def connect(
        cls, client: Client, card: Json, model: LocalModel, options: ServerOptions
    ) -> Self:
        """Check the tokenizer, and find the capabilities. `card` is our entry in /v1/models."""

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        """Make one attempt, without retries. Each output has ids or a finish reason."""


KINDS: tuple[type[Server], ...] = (vllm.VllmServer, llama_cpp.LlamaCppServer)


async def connect(client: Client, model: LocalModel, options: ServerOptions) -> Server:
    """Identify the server at a URL, and check that it runs our model.

    Raises:
        RetryableError: The server is down or still starting.
        EngineError: It is of an unknown kind, or runs another model.
    """
    try:
        async with asyncio.timeout(options.timeout + options.connect_timeout):
            card = await find_card(client, model, options.served_model_name)
            for kind in KINDS:
                if card.get("owned_by") == kind.owned_by:
                    return await kind.connect(client, card, model, options)
            reason = "/v1/models names another owner"
    except TimeoutError:
        raise RetryableError(f"{client.url} did not finish a trial request (timeout)") from None
    except InputError as error:
        raise EngineError(f"a trial request for {model.name!r} was refused: {error}") from None
    except MalformedReplyError as error:
        reason = f"a reply is malformed: {error}"
    except MissingRouteError as error:
        reason = str(error)
    except EngineError:
        raise
    except Exception as error:
        # The pool also checks servers in the background, and reports only an EngineError.
        raise EngineError(f"checking {client.url} failed: {client.sanitize(repr(error))}") from None
    labels = " or ".join(kind.label for kind in KINDS)
    raise EngineError(f"{client.url} is not the root of a {labels} server ({reason})")
