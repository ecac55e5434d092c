"""Moving work between the event loop and threads."""

from promptwire.inputs._system.concurrency.loop_thread import CLOSED, LoopThread
from promptwire.inputs._system.concurrency.tasks import all_or_none, cancel_all, cancel_and_wait
from promptwire.inputs._system.concurrency.threads import off_loop

__all__ = ["CLOSED", "LoopThread", "all_or_none", "cancel_all", "cancel_and_wait", "off_loop"]
