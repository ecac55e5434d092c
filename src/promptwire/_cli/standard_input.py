"""Text from standard input."""

import sys

from promptwire.inputs import DEFAULT_LIMITS, InputError
from promptwire.inputs._json import decode_text

# A character has at most four bytes.
_MAX_BYTES = 4 * DEFAULT_LIMITS.max_text_chars


def read_standard_input() -> str:
    """All of it as a prompt: with LF line ends, and without the newline that `echo` adds."""
    data = sys.stdin.buffer.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise InputError(f"standard input has more than {_MAX_BYTES:,} bytes")
    return decode_text(data, "standard input").replace("\r\n", "\n").removesuffix("\n")
