"""Parsing a sampled reply into content, reasoning and tool calls."""

from promptwire.preprocess._chat.replies.parser import ParsedMessage, ReplyParser

__all__ = ["ParsedMessage", "ReplyParser"]
