"""The `promptwire` command: loads a subcommand, and reports a failure as one line."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from promptwire._cli.streams import report
from promptwire.inputs import PromptwireError
from promptwire.inputs._values import suggestion

__all__ = ["main"]

_COMMANDS = ("generate", "chat", "inspect", "batch", "eval", "serve")

# The exit statuses that a shell reports after SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _LazyGroup(click.Group):
    """A command group that imports only the subcommand that is run, to start quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            raise click.UsageError(
                f"unknown command {cmd_name!r}; {suggestion(cmd_name, _COMMANDS)}"
            )
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="promptwire")
def cli() -> None:
    """Check prompts, and run them on transformers, vLLM or a server."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit."""
    # Keep other libraries' logs off standard error, unless the user has set these variables.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(_run(list(sys.argv[1:] if arguments is None else arguments) or ["--help"]))


def _run(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A reply may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), cli.make_context("promptwire", arguments) as context:
            warnings.showwarning = lambda message, *_, **__: report(f"note: {message}")
            cli.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as end:
        return end.exit_code
    except (KeyboardInterrupt, click.Abort):
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output again at exit, which would fail and print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except click.ClickException as error:
        report(f"error: {error.format_message()}")
        return error.exit_code
    except (PromptwireError, OSError) as error:
        report(f"error: {error}")
        return 1
    return 0
