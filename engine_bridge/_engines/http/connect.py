"""Finding out what is at a URL."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Protocol

from promptwire.engine_bridge._engines.http.client import Client, MissingRouteError
from promptwire.engine_bridge._engines.http.faults import MalformedReplyError, ServerFault
from promptwire.engine_bridge._engines.http.identity import find_card
from promptwire.engine_bridge._engines.http.llama_cpp import LlamaCppServer
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.replies import required
from promptwire.engine_bridge._engines.http.vllm import VllmServer
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, InputError


class Server(Protocol):
    """A checked server, spoken to in its own protocol."""

    capabilities: Capabilities
    concurrency: int
    """How many requests it should be given at once."""

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        """One try. Each output has ids or a finish reason."""
        ...


async def connect(client: Client, model: LocalModel, options: ServerOptions) -> Server:
    """Tell the kind of server, and check its model. Only a `ServerFault` is worth a retry."""
    try:
        async with asyncio.timeout(options.timeout + options.connect_timeout):
            cards = required(await client.ask("/v1/models"), "data", list)
            card = find_card(client, cards, model, options.served_model_name)
            if card.get("owned_by") == "vllm":
                return await VllmServer.connect(client, card, model, options)
            if card.get("owned_by") == "llamacpp":
                return await LlamaCppServer.connect(client, card, model)
            reason = "/v1/models names another owner"
    except TimeoutError:
        raise ServerFault(f"{client.url} did not finish a trial request (timeout)") from None
    except InputError as error:
        raise EngineError(f"a trial request for {model.name!r} was refused: {error}") from None
    except MalformedReplyError as error:
        reason = f"a reply is malformed: {error}"
    except MissingRouteError as error:
        reason = str(error)
    except EngineError:
        raise
    except Exception as error:
        # This may run in the background, where nobody would see it.
        raise EngineError(f"checking {client.url} failed: {client.quote(repr(error))}") from None
    raise EngineError(f"{client.url} is not the root of a vLLM or llama.cpp server ({reason})")
