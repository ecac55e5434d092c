"""`promptwire serve`: a model behind OpenAI's routes and TGI's."""

import asyncio
import dataclasses
import ipaddress
import os
from collections.abc import Sequence
from contextlib import nullcontext

import click

from promptwire._cli.options import ModelOptions, model_options
from promptwire._config import Callback, add_group
from promptwire._terminal import printable
from promptwire.inputs._system import needs_extra
from promptwire.server import DEFAULT_RECORD_MEMORY, Recorder, RequestLimits, add_openai_routes
from promptwire.tgi import add_routes

_KEY_VARIABLE = "PROMPTWIRE_SERVE_API_KEY"
_LIMIT_HELP = {
    "max_concurrent_requests": "Requests past this many get a 429.",
    "payload_limit": "The most bytes in a body.",
    "max_best_of": "The largest best_of.",
    "max_stop_sequences": "The most stop sequences.",
    "max_top_n_tokens": "The largest top_n_tokens or top_logprobs.",
    "max_input_tokens": "The most tokens in a prompt.",
    "max_total_tokens": "The most tokens in prompt and reply together.",
    "max_choices": "The most choices in a response: n for each prompt.",
}


def _limit_options(command: Callback) -> Callback:
    options = [
        click.Option(
            [f"--{name.replace('_', '-')}"],
            type=int,
            metavar="N",
            default=default,
            show_default=True,
            help=_LIMIT_HELP[name],
        )
        for name, default in dataclasses.asdict(RequestLimits()).items()
    ]
    return add_group(command, "limits", options, RequestLimits)


@click.command("serve")
@model_options
@click.option("--host", "--hostname", default="127.0.0.1", show_default=True, help="The address.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=3000, show_default=True, help="0 picks one."
)
@click.option("--api-key", metavar="KEY", help=f"Ask clients for it. Or set {_KEY_VARIABLE}.")
@click.option(
    "--lora-adapter",
    "adapters",
    multiple=True,
    metavar="NAME=ADAPTER",
    help="Let requests choose this adapter with model or adapter_id NAME. Repeatable.",
)
@click.option(
    "--drain-timeout",
    type=click.IntRange(0),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long requests may go on after SIGTERM.",
)
@click.option(
    "--record", metavar="FILE", help="Append each chat turn to this file, with its exact ids."
)
@click.option(
    "--record-memory",
    type=click.IntRange(1),
    default=DEFAULT_RECORD_MEMORY,
    show_default=True,
    metavar="BYTES",
    help="The memory for recorded conversations that may still go on.",
)
@_limit_options
def command(
    model: ModelOptions,
    host: str,
    port: int,
    api_key: str | None,
    adapters: Sequence[str],
    drain_timeout: int,
    record: str | None,
    record_memory: int,
    limits: RequestLimits,
) -> None:
    """Answer OpenAI and Text Generation Inference (TGI) clients."""
    with needs_extra("serve", "promptwire serve"):
        from promptwire.server._http import Server, bound_socket, serve_until_signal, url_of

    # click's `envvar` treats an empty variable as unset, which would leave the server open.
    api_key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if not host:
        raise click.UsageError("--host is empty; 0.0.0.0 stands for every address")
    server = Server(model.async_bridge(), limits, api_key)
    recorder = None if record is None else Recorder(server.bridge, record, record_memory)
    named = _adapters_by_name(adapters)
    add_routes(server, named)
    add_openai_routes(server, named, recorder)

    with bound_socket(host, port) as listener, recorder.opened() if recorder else nullcontext():
        address, url = listener.getsockname()[0], url_of(listener)
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            click.echo(
                "note: other machines can reach this server, and it has no API key", err=True
            )

        def announce() -> None:
            engine = server.bridge.capabilities.name
            click.echo(f"Serving {printable(model.name)} on {engine} at {url}", err=True)

        asyncio.run(serve_until_signal(server, listener, drain_timeout, announce))


def _adapters_by_name(adapters: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for text in adapters:
        name, equals, adapter = text.partition("=")
        adapter = adapter if equals else name
        if not (name and adapter):
            raise click.UsageError(f"--lora-adapter takes NAME=ADAPTER, not {text!r}")
        if named.setdefault(name, adapter) != adapter:
            raise click.UsageError(f"--lora-adapter gives the name {name!r} to two adapters")
    return named
