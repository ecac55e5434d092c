"""A start-up hook for vLLM's engine process, which redirects its output and ends it with ours.

vLLM's only hook there needs an installed plugin. But it pickles its executor class into that
process, and a class can choose the function that unpickles it.
"""

import abc
import copyreg
import multiprocessing
import os
import signal
import threading
import time
from typing import TypeVar

from promptwire.engine_bridge._engines.vllm.environment import logs_to_stderr

_Executor = TypeVar("_Executor", bound=type)


class _Hooked(abc.ABCMeta):
    """The metaclass of an executor class that unpickles as its base, through `_on_unpickle`."""


def hooked(executor: type) -> type:
    """A subclass of `executor` that runs the hook in the process that unpickles it."""
    return _Hooked(executor.__name__, (executor,), {})


def _on_unpickle(executor: _Executor) -> _Executor:
    if is_being_spawned():
        if logs_to_stderr():
            # This also covers native libraries, and the workers that this process starts.
            os.dup2(2, 1)
        threading.Thread(target=_end_with_parent, name="promptwire-parent", daemon=True).start()
        _report_failed_grammars()
    return executor


copyreg.pickle(_Hooked, lambda subclass: (_on_unpickle, (subclass.__base__,)))


def is_being_spawned() -> bool:
    """Whether this is a new process that is still importing its parent's main module."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def _report_failed_grammars() -> None:
    """llguidance allows only the end token after an error. vLLM 0.32 takes that for a good end."""
    from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

    accept = GuidanceGrammar.accept_tokens

    def accept_unless_failed(grammar: GuidanceGrammar, request_id: str, tokens: list[int]) -> bool:
        return not grammar.ll_matcher.is_error() and accept(grammar, request_id, tokens)

    GuidanceGrammar.accept_tokens = accept_unless_failed


def _end_with_parent() -> None:
    """Exit when the parent does. If it was killed, this process would otherwise keep the GPU."""
    while (parent := multiprocessing.parent_process()) is None:
        time.sleep(0.1)
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
