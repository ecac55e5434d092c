"""Reading files and standard input, and writing messages to standard error."""

import sys
from typing import BinaryIO

import click

from promptwire._terminal import printable
from promptwire.inputs import DEFAULT_LIMITS, InputError
from promptwire.inputs._json import decode_text

EXISTING_FILE = click.Path(exists=True, dir_okay=False)


def read_limited(file: BinaryIO, name: str, max_bytes: int) -> str:
    """Read a whole file as text, and refuse one that is larger than `max_bytes`."""
    data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputError(f"{name} has more than {max_bytes:,} bytes")
    return decode_text(data, name)


def read_standard_input() -> str:
    """Read a prompt, with LF line ends and without the final newline that `echo` adds."""
    # A character has at most four bytes.
    text = read_limited(sys.stdin.buffer, "standard input", 4 * DEFAULT_LIMITS.max_text_chars)
    return text.replace("\r\n", "\n").removesuffix("\n")


def report(message: str) -> None:
    """Write a message to standard error as one line, with control characters escaped."""
    line = " ".join(part.strip() for part in message.splitlines() if part.strip())
    print(printable(line), file=sys.stderr)
