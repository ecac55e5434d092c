"""Sessions: a context that only grows, its turns, and its saved form."""

import sys

from promptwire.engine_bridge._session import transcript
from promptwire.engine_bridge._session.chunks import Chunks, TurnCalls, check_chunk, is_chunks
from promptwire.engine_bridge._session.file import load_session
from promptwire.engine_bridge._session.options import OnOverflow, SessionOptions
from promptwire.engine_bridge._session.record import SessionRecord
from promptwire.engine_bridge._session.session import (
    AsyncSession,
    check_session,
    warn_if_no_logprobs,
)
from promptwire.engine_bridge._session.transcript import Transcript, Turn

__all__ = [
    "AsyncSession",
    "Chunks",
    "OnOverflow",
    "SessionOptions",
    "SessionRecord",
    "Transcript",
    "Turn",
    "TurnCalls",
    "check_chunk",
    "check_session",
    "is_chunks",
    "load_session",
    "warn_if_no_logprobs",
]

# Released pickles of a `Turn` name this module.
sys.modules["promptwire.engine_bridge._transcript"] = transcript
