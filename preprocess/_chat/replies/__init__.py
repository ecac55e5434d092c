"""Parsing a sampled reply into content, reasoning and tool calls."""

from promptwire.preprocess._chat.replies.model_parser import ReplyParser
from promptwire.preprocess._chat.replies.parser import PromptReplyParser, ReplyStream
from promptwire.preprocess._parsed import (
    ParsedMessage,
    ParsedReply,
    ParseError,
    ReplyParts,
)

__all__ = [
    "ParseError",
    "ParsedMessage",
    "ParsedReply",
    "PromptReplyParser",
    "ReplyParser",
    "ReplyParts",
    "ReplyStream",
]
