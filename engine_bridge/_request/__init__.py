"""One request: check, preprocess, plan, stream, result."""

from promptwire.engine_bridge._request.arguments import (
    Call,
    CallReader,
    Chunks,
    Request,
    defer_error,
)
from promptwire.engine_bridge._request.capability_check import require
from promptwire.engine_bridge._request.language_detection import with_language
from promptwire.engine_bridge._request.plan import Plan, Planner, new_id
from promptwire.engine_bridge._request.reply import join_deltas
from promptwire.engine_bridge._request.runner import CLOSED, Runtime
from promptwire.engine_bridge._request.stream import Stream

__all__ = [
    "CLOSED",
    "Call",
    "CallReader",
    "Chunks",
    "Plan",
    "Planner",
    "Request",
    "Runtime",
    "Stream",
    "defer_error",
    "join_deltas",
    "new_id",
    "require",
    "with_language",
]
