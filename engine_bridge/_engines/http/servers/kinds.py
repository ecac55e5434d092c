"""The kinds of server, and finding out which one is at a URL."""

import asyncio

from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import (
    MalformedReplyError,
    MissingRouteError,
    RetryableError,
)
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.servers import llama_cpp, sglang, vllm
from promptwire.engine_bridge._engines.http.servers.identity import find_card, list_cards
from promptwire.engine_bridge._engines.http.servers.protocol import Server
from promptwire.inputs import EngineError, InputError

KINDS: tuple[type[Server], ...] = (vllm.VllmServer, llama_cpp.LlamaCppServer, sglang.SglangServer)


async def connect(client: Client, model: LocalModel, options: ServerOptions) -> Server:
    """Identify the server at a URL, and check that it runs our model.

    Raises:
        RetryableError: The server is down or still starting.
        EngineError: It is of an unknown kind, or runs another model.
    """
    try:
        async with asyncio.timeout(options.timeout + options.connect_timeout):
            cards = await list_cards(client)
            for kind in KINDS:
                if hasattr(kind, "correct_cards"):
                    cards = await kind.correct_cards(client, cards)
            card = find_card(client, cards, model, options.served_model_name)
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
