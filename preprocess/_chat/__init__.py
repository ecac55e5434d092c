"""Chats to token ids by the model's own template, and replies back to messages.

Each folder imports only the ones before it:

- `guard`: keeps untrusted text from becoming control tokens, and tokenizes rendered text.
- `render`: turns messages into text.
- `replies`: turns sampled ids into an assistant's message.
- `turns`: continues a chat in a session, and drops old turns.
"""

from promptwire.preprocess._chat.render import arguments_as_dict, arguments_as_text, with_arguments
from promptwire.preprocess._chat.renderer import ChatRenderer
from promptwire.preprocess._chat.replies import (
    ParsedReply,
    ParseError,
    PromptReplyParser,
    ReplyParts,
    ReplyStream,
)
from promptwire.preprocess._chat.turns import ChatState, Entry, Reply, SessionItems, TemplateStatus

__all__ = [
    "ChatRenderer",
    "ChatState",
    "Entry",
    "ParseError",
    "ParsedReply",
    "PromptReplyParser",
    "Reply",
    "ReplyParts",
    "ReplyStream",
    "SessionItems",
    "TemplateStatus",
    "arguments_as_dict",
    "arguments_as_text",
    "with_arguments",
]
