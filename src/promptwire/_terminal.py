"""Makes text from a user or a model safe to write to a terminal."""

import re

# Control characters but tab and newline, bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape each character that a terminal would interpret instead of displaying.

    >>> print(printable("\\x1b[2Jhello"))
    \\x1b[2Jhello
    """
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
