"""The check that every engine makes before it uses a grammar."""

import importlib.util

from promptwire.engine_bridge._engines.shared.grammar.lark import grammar_error
from promptwire.engine_bridge._engines.shared.grammar.trials import TrialQueue
from promptwire.inputs import StructuredOutputs
from promptwire.inputs._system import needs_extra

# Every grammar gets a short trial first, so that ordinary ones never wait for a long trial.
_SHORT_TRIALS = TrialQueue(cpu_seconds=0.05)
_LONG_TRIALS = TrialQueue(cpu_seconds=2)


async def check_grammar(spec: StructuredOutputs, *, strict: bool = True) -> bool:
    """Refuse a constraint that cannot be compiled safely. Cancelling the call ends the work.

    Args:
        spec: The constraint.
        strict: False if the engine may compile it with another library than llguidance. Then
            only a constraint that exceeds a limit is refused, and none if llguidance is missing.

    Returns:
        Whether it is slow to compile, and so should not share a queue with ordinary ones.

    Raises:
        InputError: The constraint is invalid, or needs too much time, memory or stack.
        UnsupportedError: llguidance is not installed.
        EngineError: The child process could not start, or something else ended it.
    """
    if not strict and importlib.util.find_spec("llguidance") is None:
        return False
    with needs_extra("structured", "Structured output"):
        importlib.import_module("llguidance")
    verdict = await _SHORT_TRIALS.verdict(spec)
    if is_slow := verdict.outcome == "out_of_time":
        verdict = await _LONG_TRIALS.verdict(spec)
    if verdict.outcome == "compiled" or (verdict.outcome == "invalid" and not strict):
        return is_slow
    raise grammar_error(spec, verdict.problem)
