"""`promptwire chat`: a conversation in the terminal, held in one session."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from promptwire._cli.options import ModelOptions, SamplingOptions, model_options, sampling_options
from promptwire._cli.streams import EXISTING_FILE
from promptwire._terminal import printable
from promptwire.inputs import ContextLengthError, InputError, SamplingParams, UnsupportedError
from promptwire.inputs._values import check_text, suggestion

if TYPE_CHECKING:
    from promptwire.engine_bridge import Bridge, Session

_HELP = """\
/image PATH  attach an image to your next message
/undo        take back the last turn
/retry       sample the last reply again
/reset       start again
/tokens      show the length of the context
/save PATH   save the session; go on from it with --load PATH
/quit        leave, as Ctrl-D does
Ctrl-C drops the turn that is running. End a line with \\ to go on in the next.
Start a message with // for a leading slash."""
_COMMANDS = ("/help", "/image", "/undo", "/retry", "/reset", "/tokens", "/save", "/quit")
_INTERRUPTED = "[interrupted: that turn is not part of the conversation]"


@click.command("chat")
@click.option("-s", "--system", metavar="TEXT", help="A system message.")
@click.option("--load", type=EXISTING_FILE, help="Go on with a session that /save wrote.")
@model_options
@sampling_options(max_tokens=512, temperature=0.8)
def command(
    system: str | None, load: str | None, model: ModelOptions, sampling: SamplingOptions
) -> None:
    """Talk with a model. From a pipe, each line is a message."""
    if system is not None and load is not None:
        raise click.UsageError("--system cannot go with --load: a saved session has begun already")
    interactive = sys.stdin.isatty()
    with model.bridge() as bridge:
        params = sampling.params(bridge.capabilities, model.profile)
        conversation = Conversation(bridge, params, system, load)
        if interactive:
            _note(f"{model.name} on {bridge.capabilities.name}. /help lists the commands.")
        for entry in _entries(interactive):
            if entry.strip() in ("/quit", "/exit"):
                return
            try:
                conversation.enter(entry)
            except (KeyboardInterrupt, InputError, UnsupportedError, OSError) as error:
                # At a terminal, a mistake or Ctrl-C ends the turn but not the conversation.
                if not interactive or isinstance(error, BrokenPipeError):
                    raise
                _note(_INTERRUPTED if isinstance(error, KeyboardInterrupt) else f"error: {error}")


class Conversation:
    """The state of a chat, and the slash commands that act on it.

    Each turn runs in a fork of the session, so /undo and /retry can return to an earlier one.
    """

    def __init__(
        self, bridge: Bridge, params: SamplingParams, system: str | None, load: str | None
    ) -> None:
        self._params = params
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._bridge = bridge
        self._start = bridge.session() if load is None else bridge.load_session(load)
        self._turns: list[tuple[object, Session]] = []
        self._images: list[Path] = []
        if load is None:
            # Report a missing chat template before the user has typed anything.
            bridge.check({"messages": [*self._system, {"role": "user", "content": "a"}]}, params)

    @property
    def _session(self) -> Session:
        return self._turns[-1][1] if self._turns else self._start

    def enter(self, entry: str) -> None:
        """Act on what the user typed: a command, or a message."""
        if entry.startswith("//") or not entry.startswith("/"):
            images, self._images = self._images, []
            parts = [{"type": "image", "path": path} for path in images]
            text = check_text(entry.removeprefix("/"), "the message")
            self._send([*parts, {"type": "text", "text": text}] if parts else text)
            return
        match entry.strip().split(maxsplit=1):
            case ["/help"]:
                _note(_HELP)
            case ["/image", path]:
                if not _path(path).is_file():
                    raise InputError(f"there is no file {str(_path(path))!r}")
                self._images.append(_path(path))
            case ["/undo"]:
                if not self._turns:
                    raise InputError("there is no turn to take back")
                self._turns.pop()
            case ["/retry"]:
                self._retry()
            case ["/reset"]:
                self._start, self._turns, self._images = self._bridge.session(), [], []
            case ["/tokens"]:
                mask, limit = self._session.sampled_mask, self._bridge.max_model_len
                _note(f"{len(mask):,} of {limit:,} tokens, {sum(mask):,} of them sampled")
            case ["/save", path]:
                self._session.save(_path(path))
                _note(f"saved to {_path(path)}")
            case [name, *rest] if name in _COMMANDS:
                raise InputError(f"{name} {'takes nothing after it' if rest else 'needs a path'}")
            case [name, *_]:
                raise InputError(f"unknown command {name!r}; {suggestion(name, _COMMANDS)}")

    def _send(self, content: object) -> None:
        system = [] if self._session.turns else self._system
        messages: list[Any] = [*system, {"role": "user", "content": content}]
        session, last = self._session.fork(), ""
        on_terminal = sys.stdout.isatty()
        try:
            with closing(session.generate({"messages": messages}, self._params)) as deltas:
                for last in filter(None, (delta.text for delta in deltas)):
                    print(printable(last) if on_terminal else last, end="", flush=True)
        except ContextLengthError as error:
            raise InputError(
                f"the conversation would have {error.length} tokens, but the limit is "
                f"{error.limit}; send less, /undo or /reset"
            ) from error
        finally:
            if last or session.turns != self._session.turns:
                print(flush=True)
            session.close()
        self._turns.append((content, session))
        if session.turns[-1].finish_reason == "length":
            _note("[the reply reached the token limit]")

    def _retry(self) -> None:
        if not self._turns:
            raise InputError("there is no reply to sample again")
        earlier = self._turns.pop()
        try:
            self._send(earlier[0])
        except BaseException:
            self._turns.append(earlier)
            raise


def _path(typed: str) -> Path:
    return Path(os.path.expanduser(typed.strip("'\"")))


def _entries(interactive: bool) -> Iterator[str]:
    """Each message or command. A line that ends in a backslash continues on the next."""
    piped = None if interactive else _piped_lines()
    entry = ""
    while (line := next(piped, None) if piped else _ask("... " if entry else "> ")) is not None:
        if line.endswith("\\"):
            entry += line.removesuffix("\\") + "\n"
            continue
        if (entry + line).strip():
            yield entry + line
        entry = ""
    if entry.strip() and not interactive:
        yield entry.removesuffix("\n")


def _ask(prompt: str) -> str | None:
    """Read a line from the terminal. `None` means that the user pressed Ctrl-D."""
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing it gives input() editing and history.
    try:
        if sys.stdout.isatty():
            return input(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    except EOFError:
        _note("")
        return None


def _piped_lines() -> Iterator[str]:
    # The writer may wait for each reply, so decode_text, which needs all the bytes, cannot be used.
    buffer = cast(io.BufferedReader, sys.stdin.buffer)
    try:
        for line in io.TextIOWrapper(buffer, encoding=json.detect_encoding(buffer.peek(4))):
            yield line.removesuffix("\n")
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None


def _note(text: str) -> None:
    click.echo(printable(text), err=True)
