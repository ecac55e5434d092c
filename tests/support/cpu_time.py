"""Timing for the tests that check how a cost grows."""

import gc
import time
from contextlib import contextmanager


@contextmanager
def cpu_time(samples):
    """Append to `samples` the seconds of CPU that this thread spends in the block.

    The garbage collector is off meanwhile: a full collection can take a second, and its cost
    depends on what earlier tests have left in the process.
    """
    gc.disable()
    try:
        start = time.thread_time()
        yield
        samples.append(time.thread_time() - start)
    finally:
        gc.enable()
