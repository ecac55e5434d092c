"""Chats to ids, by the model's own template: whole, or turn by turn in a session."""

from promptwire.preprocess._chat.renderer import ChatRenderer
from promptwire.preprocess._chat.state import ChatState
from promptwire.preprocess._chat.template import (
    arguments_as_dict,
    arguments_as_text,
    with_arguments,
)

__all__ = ["ChatRenderer", "ChatState", "arguments_as_dict", "arguments_as_text", "with_arguments"]
