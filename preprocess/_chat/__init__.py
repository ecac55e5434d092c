"""Chats to ids, by the model's own template: whole, or turn by turn in a session."""

from promptwire.preprocess._chat.renderer import ChatRenderer
from promptwire.preprocess._chat.state import ChatState

__all__ = ["ChatRenderer", "ChatState"]
