"""The text that stands for embeddings in a chat until it is tokenized.

A mark is random digits, which pass through any template and which no content can guess.
"""

import re
import secrets

_PREFIX = f"7{secrets.randbelow(10**15):015}"
_MARK = re.compile(_PREFIX + "[0-9]{12}")


def new_embedding_mark() -> str:
    return f"{_PREFIX}{secrets.randbelow(10**12):012}"


def split_at_marks(text: str) -> list[str]:
    """The texts before, between and after the marks."""
    return _MARK.split(text) if _PREFIX in text else [text]
