"""The control-token guard: untrusted text is always tokenized as ordinary text."""

from promptwire.preprocess._chat.guard.control_tokens import ControlTokens
from promptwire.preprocess._chat.guard.embedding_marks import new_embedding_mark
from promptwire.preprocess._chat.guard.encoder import ChatEncoder

__all__ = ["ChatEncoder", "ControlTokens", "new_embedding_mark"]
