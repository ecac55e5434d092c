"""An exclusive lock on an open file. The system releases it even if the process is killed."""

import errno
import io
import logging
import os
import sys
import weakref

_log = logging.getLogger("promptwire")
_held: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def try_lock(file: io.FileIO) -> bool:
    """Lock the file until it is closed. Returns False if it is already locked."""
    try:
        if sys.platform == "win32":
            import msvcrt

            # Windows blocks reads of a locked byte, so lock one far beyond the end of the file.
            file.seek(2**62)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        # Some cluster file systems are mounted without locks.
        _log.warning("%s cannot be locked (%s): start one run at a time", file.name, error.strerror)
    _held.add(file)
    return True


def _close_in_child() -> None:
    # An engine's forked worker can outlive a killed run, and its lock would block the next run.
    for file in list(_held):
        file.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)
