"""Rendering messages as text by a chat template, and finding out how a template behaves."""

from promptwire.preprocess._chat.render.chat_template import ChatTemplate
from promptwire.preprocess._chat.render.chunk import Chunk, read_chunk
from promptwire.preprocess._chat.render.end_tokens import TurnEnd
from promptwire.preprocess._chat.render.forms import PROBE_CALL, PROBE_OPTIONS
from promptwire.preprocess._chat.render.jinja_template import Options
from promptwire.preprocess._chat.render.media_parts import MODALITIES
from promptwire.preprocess._chat.render.messages import (
    SENTINEL,
    Message,
    after_sentinel,
    append_text,
    arguments_as_dict,
    arguments_as_text,
    text_of,
    with_arguments,
)
from promptwire.preprocess._chat.render.model_templates import ModelTemplates

__all__ = [
    "MODALITIES",
    "PROBE_CALL",
    "PROBE_OPTIONS",
    "SENTINEL",
    "ChatTemplate",
    "Chunk",
    "Message",
    "ModelTemplates",
    "Options",
    "TurnEnd",
    "after_sentinel",
    "append_text",
    "arguments_as_dict",
    "arguments_as_text",
    "read_chunk",
    "text_of",
    "with_arguments",
]
