"""Lets only as many threads process media as there are cores.

More would finish no sooner, and one that waits for a core while it holds the GIL stalls the rest,
an event loop among them.
"""

import os
import threading
from functools import cache


def cpu_slot() -> threading.Semaphore:
    """A context manager that waits until a core is free."""
    # A forked child starts afresh, since the threads that held cores do not exist in it.
    return _cores_of(os.getpid())


@cache
def _cores_of(process: int) -> threading.Semaphore:
    usable = getattr(os, "sched_getaffinity", None)
    return threading.Semaphore(len(usable(0)) if usable else os.cpu_count() or 1)
