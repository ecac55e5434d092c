"""OpenAI's request and response bodies, independently of HTTP and of any bridge."""

from promptwire.server._openai.chunks import ChunkWriter
from promptwire.server._openai.request import (
    OpenAIRequest,
    read_chat_request,
    read_completion_request,
)
from promptwire.server._openai.response import chat_message, error_body, response_body

__all__ = [
    "ChunkWriter",
    "OpenAIRequest",
    "chat_message",
    "error_body",
    "read_chat_request",
    "read_completion_request",
    "response_body",
]
