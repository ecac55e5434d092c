"""What runs in vLLM's engine process before vLLM does.

vLLM has no hook there that needs no installed plugin. But it pickles its executor class into that
process, and a class can choose the function that unpickles it.
"""

import abc
import copyreg
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from promptwire.engine_bridge._engines.vllm.environment import logs_to_stderr


class _Hooked(abc.ABCMeta):
    """The type of an executor class that unpickles as its base, through `_on_arrival`."""


def hooked(executor: type) -> type:
    """A stand-in for `executor`, to start vLLM with."""
    return _Hooked(executor.__name__, (executor,), {})


def _reduce(stand_in: _Hooked) -> tuple[Callable[..., Any], tuple[type]]:
    return _on_arrival, (stand_in.__bases__[0],)


copyreg.pickle(_Hooked, _reduce)


def _on_arrival(executor: type) -> type:
    if is_being_spawned():
        if logs_to_stderr():
            # Native libraries print too. The workers inherit this.
            os.dup2(2, 1)
        threading.Thread(target=_end_with_parent, name="promptwire-parent", daemon=True).start()
    return executor


def is_being_spawned() -> bool:
    """Whether this is a new process that is still importing its parent's main module."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def _end_with_parent() -> None:
    """A killed parent shuts nothing down, and its engine would hold the GPU for ever."""
    pause = threading.Event()
    parent: BaseProcess | None
    while (parent := multiprocessing.parent_process()) is None:
        pause.wait(0.1)
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
