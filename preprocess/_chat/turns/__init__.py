"""A chat over several turns: its state in a session, its continuation, and its truncation."""

from promptwire.preprocess._chat.turns.checks import check_chat_can_begin
from promptwire.preprocess._chat.turns.comparison import (
    TemplateStatus,
    matches_template,
    template_status,
)
from promptwire.preprocess._chat.turns.conversation import reply_message
from promptwire.preprocess._chat.turns.entry import Entry, Reply
from promptwire.preprocess._chat.turns.extension import extend_chat
from promptwire.preprocess._chat.turns.items import SessionItems
from promptwire.preprocess._chat.turns.state import ChatState
from promptwire.preprocess._chat.turns.truncation import count_droppable_turns, drop_oldest_turns

__all__ = [
    "ChatState",
    "Entry",
    "Reply",
    "SessionItems",
    "TemplateStatus",
    "check_chat_can_begin",
    "count_droppable_turns",
    "drop_oldest_turns",
    "extend_chat",
    "matches_template",
    "reply_message",
    "template_status",
]
