"""One request: check, preprocess, plan, stream, result."""

from promptwire.engine_bridge._request.call import (
    Awaited,
    Call,
    CallChecker,
    PromptOrInputs,
    raises_when_awaited,
)
from promptwire.engine_bridge._request.capability_check import require
from promptwire.engine_bridge._request.control import EngineControl
from promptwire.engine_bridge._request.likelihood import check_continuations, loglikelihood
from promptwire.engine_bridge._request.plan import Plan, least_room, new_id, params_for
from promptwire.engine_bridge._request.reply import interrupted_delta
from promptwire.engine_bridge._request.result import join_deltas
from promptwire.engine_bridge._request.runner import Runner
from promptwire.engine_bridge._request.stream import Stream

__all__ = [
    "Awaited",
    "Call",
    "CallChecker",
    "EngineControl",
    "Plan",
    "PromptOrInputs",
    "Runner",
    "Stream",
    "check_continuations",
    "interrupted_delta",
    "join_deltas",
    "least_room",
    "loglikelihood",
    "new_id",
    "params_for",
    "raises_when_awaited",
    "require",
]
