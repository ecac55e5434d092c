"""Deriving a template's reply format from its renderings of made-up replies."""

from promptwire.preprocess._chat.replies.derive.format import derive_format, fingerprint
from promptwire.preprocess._chat.replies.derive.gaps import ID, NAME

__all__ = ["ID", "NAME", "derive_format", "fingerprint"]
